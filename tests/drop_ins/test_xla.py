import copy
import inspect
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import shardwise
from shardwise.adapters.xla import ZeroRedundancyOptimizer
from tests.drop_ins.common import (
    ADAM,
    CLASSES,
    SGD,
    SMALL_BUCKETS,
    Reference,
    among,
    assert_same_weights,
    from_first_rank,
    train,
    two_groups,
)
from tests.support import reference as support
from tests.support.reference import (
    assert_close,
    assert_matches,
    reference_backward,
    square_loss,
    this_rank,
    world_size,
)

ROWS, COLUMNS = [[0, 1], [2, 3]], [[0, 2], [1, 3]]


def make_model(seed=0):
    """Far from its target, so that the default limit of 1.0 clips."""
    model = support.make_model(seed)
    model[-1].bias.data -= 1
    return model


def build(optimizer_class=torch.optim.SGD, values=SGD, *, cls=None, model=None, **options):
    model = make_model() if model is None else model
    options.setdefault("bucket_cap_mb_all_gather", SMALL_BUCKETS)
    cls = cls or ZeroRedundancyOptimizer
    return model, cls(two_groups(model), optimizer_class, **options, **values)


def reference_for(optimizer_class=torch.optim.SGD, values=SGD, model=None):
    return Reference(optimizer_class, values, two_groups, model or make_model())


def run(pool, function, *arguments):
    """On the pool's ranks, or with no process group."""
    return pool.run(function, *arguments) if pool else function(*arguments)


@pytest.fixture(params=[1, 3], ids=["alone", "3ranks"])
def ranks(request):
    return request.getfixturevalue("pool3") if request.param > 1 else None


def test_the_signature_is_torch_xlas():
    parameters = list(inspect.signature(ZeroRedundancyOptimizer).parameters.values())
    assert [parameter.name for parameter in parameters[:2]] == ["params", "optimizer_class"]
    assert [(parameter.name, parameter.default) for parameter in parameters[2:-1]] == [
        ("optimizer_dtype", None),
        ("grad_clipping", True),
        ("max_norm", None),
        ("pin_layout", True),
        ("sharding_groups", None),
        ("grad_norm_groups", None),
        ("lazy_init", False),
        ("bucket_cap_mb_all_gather", 0),
        ("bucket_cap_mb_reduce_scatter", 0),
        ("use_grad_acc_hook", False),
        ("save_master_weights", False),
        ("higher_cc_precision", False),
    ]


def _training(options, clip):
    for optimizer_class, values in CLASSES:
        model, optimizer = build(optimizer_class, values, **options)
        reference = reference_for(optimizer_class, values)
        for step in range(4):
            train(model, optimizer, [step])
            reference.train([step], clip)
            assert_close(optimizer.grad_norm, reference.norms[-1] if clip else None)
        assert_matches(model, reference.model)
        assert not clip or reference.norms[0] > clip


@pytest.mark.parametrize(
    ("options", "clip"),
    [
        ({}, 1.0),
        ({"max_norm": 0.3, "higher_cc_precision": True}, 0.3),
        ({"grad_clipping": False, "pin_layout": False}, None),
        ({"use_grad_acc_hook": True}, 1.0),
        ({"reduce_in_step": False, "max_grad_norm": 0.3}, 0.3),
    ],
)
def test_step_averages_and_clips(ranks, options, clip):
    run(ranks, _training, options, clip)


def _local_gradients():
    model, optimizer = build()
    local = make_model()
    for each in (model, local):
        square_loss(each, 0, this_rank()).backward()
    assert type(model[0].weight.grad) is torch.Tensor
    optimizer.step()
    assert torch.equal(model[0].weight.grad, local[0].weight.grad)
    optimizer.zero_grad()
    assert not model[0].weight.grad.any()

    model = DDP(make_model())
    with pytest.raises(RuntimeError, match="stage=1"):
        train(*build(model=model), range(1))
    for cls in (ZeroRedundancyOptimizer, Logging, OwnClipping, OwnUpdate):
        model = DDP(make_model())
        train(*build(model=model, cls=cls, stage=1), range(3))
        assert_matches(model, reference_for().train(range(3), 1.0).model)


def test_gradients_stay_local_and_ddp_needs_stage_1(pool2):
    pool2.run(_local_gradients)


def _optimizer_dtype():
    for dtype, expected in (None, 1 - 20e-4), (torch.bfloat16, 1.0):
        weight = nn.Parameter(torch.ones(5, dtype=torch.bfloat16))
        optimizer = ZeroRedundancyOptimizer([weight], torch.optim.SGD, dtype, False, lr=1e-4)
        for _ in range(20):
            weight.grad = torch.ones_like(weight)
            optimizer.step()
        assert_close(optimizer.full_weight(weight).float(), torch.full((5,), expected))


def test_optimizer_dtype_decides_on_master_weights(ranks):
    run(ranks, _optimizer_dtype)


def _main_grad():
    weight = nn.Parameter(torch.zeros(5, dtype=torch.bfloat16))
    options = {"grad_clipping": False, "lr": 1.0}
    optimizer = ZeroRedundancyOptimizer(
        [weight], torch.optim.SGD, use_grad_acc_hook=True, **options
    )
    for size in (1.0, 2**-10, 2**-10):  # the sum needs more than bfloat16's 8 bits
        (weight * size).sum().backward()
    assert weight.grad is None
    assert_close(weight.main_grad, torch.full((5,), 1 + 2**-9))
    optimizer.step()
    assert weight.grad is None
    assert_close(optimizer.full_weight(weight), torch.full((5,), -1 - 2**-9))
    optimizer.zero_grad()
    assert not weight.main_grad.any()

    newer = shardwise.ShardedOptimizer([weight], torch.optim.SGD, lr=1.0)
    weight.sum().backward()
    newer.step()
    assert_close(newer.full_weight(weight), torch.full((5,), -2.0))


def test_use_grad_acc_hook_accumulates_in_float32(ranks):
    run(ranks, _main_grad)


class Logging(ZeroRedundancyOptimizer):
    calls = ()

    def _reduce_gradients(self, **kwargs):
        self.calls += ("reduce",)
        super()._reduce_gradients(**kwargs)

    def _clip_grad_norm(self, max_norm, norm_type=2.0):
        self.calls += ("clip",)
        super()._clip_grad_norm(max_norm, norm_type)

    def _update_parameters(self, **kwargs):
        self.calls += ("update",)
        super()._update_parameters(**kwargs)


def pieces(optimizer):
    groups = optimizer.base_optimizer.param_groups
    return [piece for group in groups for piece in group["params"] if piece.grad is not None]


def all_reduce(tensor):
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


class OwnReduction(ZeroRedundancyOptimizer):
    def _reduce_gradients(self, **kwargs):
        for group in self.param_groups:
            for param in group["params"]:
                all_reduce(param.grad).div_(world_size())


class OwnClipping(ZeroRedundancyOptimizer):
    def _clip_grad_norm(self, max_norm, norm_type=2.0):
        squares = sum((piece.grad.square().sum() for piece in pieces(self)), torch.zeros(()))
        self._grad_norm = all_reduce(squares).sqrt()
        for piece in pieces(self):
            piece.grad.mul_((max_norm / (self._grad_norm + 1e-6)).clamp(max=1))


class OwnUpdate(ZeroRedundancyOptimizer):
    def _update_parameters(self, **kwargs):
        scheme = self._get_sharding_scheme(kwargs)
        self.base_optimizer.step(closure=None)
        self.base_optimizer.zero_grad(set_to_none=True)
        self.allgather_weights_and_update_full_parameter(scheme)
        self._sync_param_groups(self.base_optimizer.param_groups, self.param_groups)


class OwnEverything(OwnReduction, OwnClipping, OwnUpdate):
    pass


def _subclass_in_bfloat16(cls):
    model, optimizer = build(cls=cls, model=make_model().bfloat16())
    model.load_state_dict(make_model(seed=1).state_dict())  # wins over the masters
    reference = reference_for(model=copy.deepcopy(model).float())
    square_loss(model, 0, this_rank()).backward()
    for ours, theirs in zip(model.parameters(), reference.model.parameters(), strict=True):
        theirs.grad = all_reduce(ours.grad.float()) / world_size()
    optimizer.step()
    reference.step(1.0)
    masters = [optimizer.full_weight(param) for param in model.parameters()]
    assert_close(masters, list(reference.model.parameters()))


@pytest.mark.parametrize("cls", [Logging, OwnClipping, OwnUpdate])
def test_a_subclass_works_on_the_master_weights(ranks, cls):
    run(ranks, _subclass_in_bfloat16, cls)


def _subclass(cls):
    model, optimizer = build(cls=cls)
    steps = []
    optimizer.register_step_post_hook(lambda *_: steps.append(optimizer.grad_norm))
    train(model, optimizer, range(4))
    reference = reference_for().train(range(4), 1.0)
    assert_matches(model, reference.model)
    assert_close(steps, reference.norms)
    assert cls is not Logging or optimizer.calls == ("reduce", "clip", "update") * 4


@pytest.mark.parametrize("cls", [Logging, OwnReduction, OwnClipping, OwnUpdate, OwnEverything])
def test_a_subclass_may_override_any_phase(ranks, cls):
    run(ranks, _subclass, cls)


class Editing(ZeroRedundancyOptimizer):
    """Assigns new gradients, has the class clip them, and then updates by hand."""

    def _reduce_gradients(self, **kwargs):
        super()._reduce_gradients(**kwargs)
        for piece in pieces(self):
            piece.grad = piece.grad.clamp(-0.1, 0.1)

    def _update_parameters(self, **kwargs):
        for piece in pieces(self):
            piece.sub_(piece.grad, alpha=0.1)
        self.allgather_weights_and_update_full_parameter()


def _editing(stage):
    model, optimizer = build(cls=Editing, max_norm=0.2, stage=stage)
    reference = Reference(torch.optim.SGD, {"lr": 0.1}, model=model)
    model = DDP(model) if stage == 1 and world_size() > 1 else model
    train(model, optimizer, range(3))
    for step in range(3):
        reference.optimizer.zero_grad()
        reference_backward(reference.model, step)
        nn.utils.clip_grad_value_(reference.model.parameters(), 0.1)
        reference.step(0.2)
    assert_matches(model, reference.model)
    assert_close(optimizer.grad_norm, reference.norms[-1])
    optimizer.consolidate_state_dict(-1)
    train(model, optimizer, [3])
    assert "base_state" in optimizer.state_dict()


@pytest.mark.parametrize("stage", [1, 2])
def test_a_subclass_may_edit_the_pieces(ranks, stage):
    run(ranks, _editing, stage)


def level(groups, factor=1.0):
    return {"scale_factor": factor, "sharding_group": groups, "group_size": len(groups[0])}


def _schemes():
    everyone = [[0, 1, 2, 3]]
    cases = [
        ([level(everyone)], 1),
        ([level(everyone, 4)], 4),
        ([level(COLUMNS), level(ROWS)], 1),
        ([level(COLUMNS, 2), level(ROWS, 0.25)], 0.5),
    ]
    for scheme, factor in cases:
        for cls in (ZeroRedundancyOptimizer, Logging):
            model, optimizer = build(cls=cls)
            for step in range(3):
                optimizer.zero_grad()
                square_loss(model, step, this_rank()).backward()
                optimizer.step(sharding_scheme=scheme)
            scaled = lambda *arguments, factor=factor: factor * square_loss(*arguments)  # noqa: E731
            reference = reference_for().train(range(3), 1.0, loss=scaled)
            assert_matches(model, reference.model)
            assert_close(optimizer.grad_norm, reference.norms[-1])
    with pytest.raises(ValueError, match="does not fit the shards"):
        optimizer.step(sharding_scheme=[level(ROWS)])


def test_sharding_schemes_with_one_level_and_two(pool4):
    pool4.run(_schemes)


def _model_parallel(norm_groups):
    part = this_rank() % 2
    model, optimizer = build(
        model=make_model(part), sharding_groups=COLUMNS, grad_norm_groups=norm_groups
    )
    assert (optimizer.local_rank, optimizer.local_world_size) == (this_rank() // 2, 2)
    assert (optimizer.global_rank, optimizer.global_world_size) == (this_rank(), 4)
    train(model, optimizer, range(3))

    parts = [0, 1] if norm_groups else [part]
    reference = reference_for(model=nn.ModuleList(map(make_model, parts)))
    for step in range(3):
        reference.optimizer.zero_grad()
        for each, number in zip(reference.model, parts, strict=True):
            reference_backward(each, step, among(COLUMNS[number]), 2)
        reference.step(1.0)
    assert_same_weights(model, reference.model[parts.index(part)])
    assert_close(optimizer.grad_norm, reference.norms[-1])


@pytest.mark.parametrize("norm_groups", [None, ROWS])
def test_sharding_groups_and_grad_norm_groups(pool4, norm_groups):
    pool4.run(_model_parallel, norm_groups)


def _lazy():
    model = make_model(seed=5)
    first, second = two_groups(model)
    optimizer = ZeroRedundancyOptimizer([first], torch.optim.SGD, lazy_init=True, **SGD)
    optimizer.add_param_group(second)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    steps = []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    optimizer.zero_grad()
    assert not optimizer.inited
    with pytest.raises(RuntimeError, match="init_zero"):
        optimizer.step()

    optimizer.sharding_groups = [[0, 1], [1, 2]]
    with pytest.raises(ValueError, match="each of the 4 ranks once"):
        optimizer.init_zero()
    optimizer.sharding_groups = ROWS
    model.load_state_dict(make_model().state_dict())
    optimizer.init_zero()
    with pytest.raises(RuntimeError, match="only before init_zero"):
        optimizer.sharding_groups = COLUMNS

    reference = reference_for()
    schedulers = [scheduler, torch.optim.lr_scheduler.StepLR(reference.optimizer, 1, 0.5)]
    for step in range(3):
        train(model, optimizer, [step])
        reference.train([step], 1.0, loss=among(ROWS[this_rank() // 2]), ranks=2)
        for each in schedulers:
            each.step()
    assert_same_weights(model, reference.model)
    assert len(steps) == 3


def test_lazy_init(pool4):
    pool4.run(_lazy)


def _uneven_experts():
    def loss(model, step, rank):
        if (step, rank) == (1, 0):
            return torch.zeros(())
        return square_loss(model[(step + rank) % 2], step, rank)

    for options in ({}, {"use_grad_acc_hook": True}, {"cls": OwnClipping}, {"cls": OwnUpdate}):
        experts = nn.ModuleList(map(make_model, range(3)))
        reference = reference_for(torch.optim.AdamW, ADAM, experts)
        _, optimizer = build(torch.optim.AdamW, ADAM, model=experts, **options)
        for step in range(4):
            optimizer.zero_grad(set_to_none=True)
            if (value := loss(experts, step, this_rank())).requires_grad:
                value.backward()
            optimizer.step()
        assert_matches(experts, reference.train(range(4), 1.0, loss=loss).model)


def test_ranks_may_use_different_parameters_or_none(ranks):
    run(ranks, _uneven_experts)


def _added_group():
    model, reference = make_model(), reference_for()
    first, second = two_groups(model)
    optimizer = ZeroRedundancyOptimizer([first], torch.optim.SGD, use_grad_acc_hook=True, **SGD)
    optimizer.add_param_group({**second, "params": iter(second["params"])})
    train(model, optimizer, range(2))
    optimizer.init_zero()
    train(model, optimizer, range(2, 4))
    reference.train(range(2), 1.0).optimizer.state.clear()
    assert_matches(model, reference.train(range(2, 4), 1.0).model)


def test_groups_can_be_added_and_init_zero_starts_again(ranks):
    run(ranks, _added_group)


def through_a_file(saved):
    stream = io.BytesIO()
    torch.save(saved, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


def odd_model():
    model = make_model()
    model[0].weight.data = model[0].weight.data.t().contiguous().t()
    model[2].bias.requires_grad_(False)
    model.register_parameter("scalar", nn.Parameter(torch.tensor(0.5)))
    model.register_forward_hook(lambda module, _, output: output * module.scalar)
    return model


def _resume(optimizer_class, options):
    model, optimizer = build(optimizer_class, {"lr": 0.01}, model=odd_model())
    train(model, optimizer, range(3))
    saved = through_a_file(optimizer.state_dict())
    assert saved["state"] == {}
    assert saved["shape_info"] == optimizer.get_shape_info()
    assert saved["shape_info"][1] == (13,)
    kept = copy.deepcopy(saved["base_state"])

    resumed = odd_model()
    resumed.load_state_dict(model.state_dict())
    _, optimizer = build(optimizer_class, {"lr": 1.0}, model=resumed, **options)
    optimizer.load_state_dict(saved)
    train(resumed, optimizer, range(3, 6))
    reference = reference_for(optimizer_class, {"lr": 0.01}, odd_model()).train(range(6), 1.0)
    assert_matches(resumed, reference.model)
    assert_close(saved["base_state"], kept)


@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, torch.optim.Adafactor])
@pytest.mark.parametrize("options", [{}, {"bucket_cap_mb": 1, "lazy_init": True}])
def test_each_rank_resumes_from_its_own_state_with_any_buckets(ranks, optimizer_class, options):
    run(ranks, _resume, optimizer_class, options)


def _masters():
    def start(seed):
        model = make_model(seed).bfloat16()
        return build(torch.optim.AdamW, ADAM, model=model, save_master_weights=True)

    unbroken, optimizer = start(0)
    train(unbroken, optimizer, range(3))
    saved = through_a_file(optimizer.state_dict())
    train(unbroken, optimizer, range(3, 6))
    model, resumed = start(1)
    resumed.load_state_dict(saved)
    train(model, resumed, range(3, 6))
    for ours, theirs in zip(model.parameters(), unbroken.parameters(), strict=True):
        assert torch.equal(resumed.full_weight(ours), optimizer.full_weight(theirs))


def test_saved_master_weights_restore_the_model_to_the_bit(ranks):
    run(ranks, _masters)


def row_block(tensor):
    if not tensor.dim():
        return tensor.clone()
    padding = tensor.new_zeros(-len(tensor) % world_size(), *tensor.shape[1:])
    return torch.cat([tensor.detach(), padding]).chunk(world_size())[this_rank()]


def _torch_xlas_format():
    reference = reference_for(torch.optim.AdamW, ADAM).train(range(3), 1.0)
    plain = reference.optimizer.state_dict()
    params = [param for group in reference.optimizer.param_groups for param in group["params"]]
    saved = {
        "state": {},
        "param_groups": plain["param_groups"],
        "base_state": {
            number: {key: row_block(value) for key, value in entry.items()}
            for number, entry in plain["state"].items()
        },
        "shape_info": {number: param.shape for number, param in enumerate(params)},
        "sharded_master_weights": dict(enumerate(map(row_block, params))),
    }
    model, optimizer = build(torch.optim.AdamW, {"lr": 1.0}, model=make_model(seed=1))
    damaged = copy.deepcopy(saved)
    if this_rank() == 0:
        damaged["base_state"][0]["exp_avg"] = torch.zeros(2, 7)
    with pytest.raises(ValueError, match="as many ranks as saved it"):
        optimizer.load_state_dict(damaged)
    optimizer.load_state_dict(saved)
    train(model, optimizer, range(3, 6))
    assert_matches(model, reference.train(range(3, 6), 1.0).model)


def test_a_state_in_torch_xlas_own_format_loads(ranks):
    run(ranks, _torch_xlas_format)


def _first_release():
    start, stop = [(0, 5), (5, 6)][this_rank()]
    region = {"shape": (2, 3), "order": (1, 0), "start": start, "stop": stop, "whole": False}
    saved = {
        "state": {},
        "param_groups": [{**SGD, "params": [0]}],
        "base_state": {0: {"momentum_buffer": torch.arange(6.0)[start:stop]}},
        "shape_info": {0: torch.Size([2, 3])},
        "shard_info": {
            "rank": this_rank(),
            "ranks": 2,
            "layout": 0,
            "regions": {0: region},
            "extra": {},
        },
    }
    weight = nn.Parameter(torch.zeros(2, 3))
    optimizer = ZeroRedundancyOptimizer([weight], torch.optim.SGD)
    optimizer.load_state_dict(saved)
    assert_close(optimizer.full_state(weight)["momentum_buffer"], torch.arange(6.0).view(3, 2).T)
    optimizer.step()
    assert optimizer.state_dict()["shard_info"].keys() >= saved["shard_info"].keys()


def test_a_state_in_the_first_releases_format_loads(pool2):
    pool2.run(_first_release)


def _other_states():
    model, optimizer = build()
    train(model, optimizer, range(2))
    everyone = [None] * world_size()
    dist.all_gather_object(everyone, optimizer.state_dict())
    with pytest.raises(ValueError, match="Each rank saves and loads its own"):
        optimizer.load_state_dict(everyone[this_rank() - 1])
    wider = make_model()
    wider[4] = nn.Linear(5, 4)
    with pytest.raises(ValueError, match="another model"):
        build(model=wider)[1].load_state_dict(everyone[this_rank()])

    optimizer.consolidate_state_dict()
    assert ("base_state" in optimizer.state_dict()) == (this_rank() != 0)
    plain, reference = from_first_rank(optimizer.state_dict()), reference_for().train(range(2), 1.0)
    assert_close(plain["state"], reference.optimizer.state_dict()["state"])
    train(model, optimizer, [2])
    assert "base_state" in optimizer.state_dict()

    model, optimizer = build(model=copy.deepcopy(reference.model))
    optimizer.load_state_dict(plain)
    train(model, optimizer, [2])
    assert_matches(model, reference.train([2], 1.0).model)


def test_plain_states_load_and_other_ranks_states_do_not(pool2):
    pool2.run(_other_states)


class OnXla(nn.Parameter):
    device = torch.device("xla")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer_dtype": torch.bfloat16}, "parameters' own dtype"),
        ({"optimizer_dtype": torch.float64}, "parameters' own dtype"),
        ({"sharding_groups": [[0, 1]]}, "sharding_groups must be lists of ranks"),
        ({"grad_norm_groups": [0]}, "grad_norm_groups must be lists of ranks"),
        ({"max_norm": -1.0}, "positive number"),
        ({"max_norm": 1.0, "max_grad_norm": 2.0}, "either max_grad_norm"),
        ({"use_grad_acc_hook": True, "stage": 1}, "use_grad_acc_hook needs"),
    ],
)
def test_options_that_cannot_hold_raise(options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)


def test_xla_devices_are_refused():
    with pytest.raises(ValueError, match="XLA devices are not supported"):
        ZeroRedundancyOptimizer([OnXla(torch.ones(3))], torch.optim.SGD, lr=0.1)
