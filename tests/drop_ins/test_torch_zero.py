import copy
import functools
import inspect
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP

from shardwise.adapters import torch_zero
from shardwise.adapters.torch_zero import ZeroRedundancyOptimizer
from tests.drop_ins.common import (
    ADAM,
    CLASSES,
    SGD,
    SMALL_BUCKETS,
    Reference,
    among,
    assert_same_weights,
    from_first_rank,
    own_group,
    train,
    two_groups,
)
from tests.support.reference import (
    assert_close,
    assert_matches,
    make_model,
    reference_backward,
    square_loss,
    this_rank,
    world_size,
)


def real_class():
    # Imported late because it takes seconds.
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer


def _signature():
    ours, theirs = (
        [(p.name, p.default, p.kind) for p in inspect.signature(cls).parameters.values()]
        for cls in (ZeroRedundancyOptimizer, real_class())
    )
    assert ours == theirs


def test_the_signature_is_torchs(pool2):
    pool2.run(_signature)


def script(cls, optimizer_class, hyperparameters, bucket_view):
    model = DDP(make_model())
    first, second = two_groups(model)
    optimizer = cls([first], optimizer_class, None, bucket_view, **hyperparameters)
    clip = functools.partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()), 0.5)
    norms = train(model, optimizer, range(2), clip, model.zero_grad)
    optimizer.add_param_group(second)
    optimizer.param_groups[0]["lr"] /= 2
    norms += train(model, optimizer, range(2, 5), clip)
    optimizer.consolidate_state_dict(to=1)
    attributes = ["rank", "global_rank", "world_size", "process_group", "join_process_group"]
    attributes += ["join_device", "parameters_as_bucket_view", "initialized"]
    facts = [type(optimizer.optim), *(getattr(optimizer, name) for name in attributes)]
    return model, norms, optimizer.state_dict() if this_rank() == 1 else {"state": {}}, facts


def _same_script(*arguments):
    ours, theirs = script(ZeroRedundancyOptimizer, *arguments), script(real_class(), *arguments)
    assert_matches(ours[0], theirs[0])
    assert_close(ours[1], theirs[1])
    assert_close(ours[2]["state"], theirs[2]["state"])
    if this_rank() == 1:
        # torch's class leaves the inner defaults out of a group that was added later.
        pairs = zip(ours[2]["param_groups"], theirs[2]["param_groups"], strict=True)
        assert all(their.items() <= our.items() for our, their in pairs)
    assert ours[3] == theirs[3]


@pytest.mark.parametrize(
    "arguments", [(*CLASSES[0], False), (*CLASSES[1], True), (torch.optim.Adafactor, {}, False)]
)
def test_one_script_gives_the_same_with_torchs_class(pool, arguments):
    pool.run(_same_script, *arguments)


def _state_crosses_over(ours_first):
    classes = [ZeroRedundancyOptimizer, real_class()][:: 1 if ours_first else -1]
    model = DDP(make_model())
    optimizer = classes[0](two_groups(model), torch.optim.AdamW, **ADAM)
    train(model, optimizer, range(3))
    optimizer.consolidate_state_dict()
    saved = from_first_rank(optimizer.state_dict() if this_rank() == 0 else None)
    kept = copy.deepcopy(saved)

    model = DDP(copy.deepcopy(model.module))
    optimizer = classes[1](two_groups(model), torch.optim.AdamW, lr=1.0)
    optimizer.load_state_dict(saved)
    train(model, optimizer, range(3, 6))
    assert_matches(model, Reference(torch.optim.AdamW, ADAM, two_groups).train(range(6)).model)
    if not ours_first:
        assert_close(saved["state"], kept["state"])


@pytest.mark.parametrize("ours_first", [True, False])
def test_state_dicts_go_both_ways(pool, ours_first):
    pool.run(_state_crosses_over, ours_first)


def _inner_state():
    def build(model):
        model = DDP(model)
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **ADAM)

    model, optimizer = build(make_model())
    train(model, optimizer, range(3))
    own = copy.deepcopy(optimizer.optim.state_dict())
    held = sum(entry["exp_avg"].numel() for entry in optimizer.optim.state.values())
    assert 0 < held < 0.6 * sum(param.numel() for param in model.parameters())

    model, optimizer = build(copy.deepcopy(model.module))
    everyone = [None] * world_size()
    dist.all_gather_object(everyone, own)
    with pytest.raises(ValueError, match="does not fit this rank's pieces"):
        optimizer.optim.load_state_dict(everyone[this_rank() - 1])
    optimizer.optim.load_state_dict(own)
    saved = Reference(torch.optim.AdamW, ADAM).train(range(3)).optimizer.state_dict()
    assert_close(optimizer.state_dict()["state"], saved["state"])
    train(model, optimizer, range(3, 6))
    assert_matches(model, Reference(torch.optim.AdamW, ADAM).train(range(6)).model)


def test_the_inner_optimizers_state_is_saved_and_loaded_per_rank(pool):
    pool.run(_inner_state)


def _join():
    models = []
    for cls in (ZeroRedundancyOptimizer, real_class()):
        model = DDP(make_model())
        optimizer = cls(model.parameters(), torch.optim.SGD, **SGD)
        with Join([model, optimizer]):
            train(model, optimizer, range(3))
        models.append(model)
    assert_matches(*models)

    for overlap in (False, True):
        plain, model = DDP(make_model()), DDP(make_model())
        with Join([plain]):
            train(plain, torch.optim.SGD(plain.parameters(), **SGD), range(3 + 2 * this_rank()))
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, overlap_with_ddp=overlap, **SGD
        )
        if overlap:
            hook = torch_zero.hook_with_zero_step(allreduce_hook, model, optimizer)
            model.register_comm_hook(None, hook)
        with Join([model, optimizer]):
            for step in range(3 + 2 * this_rank()):
                optimizer.zero_grad()
                square_loss(model, step, this_rank()).backward()
                if not overlap:
                    optimizer.step()
        assert_matches(model, plain)


def test_uneven_inputs_under_join_give_what_ddp_gives(pool):
    pool.run(_join)


def _overlap(maker, calls_step):
    model = DDP(make_model(), bucket_cap_mb=SMALL_BUCKETS)
    optimizer = ZeroRedundancyOptimizer(
        two_groups(model), torch.optim.SGD, overlap_with_ddp=True, **SGD
    )
    if maker == "ours":
        hook = torch_zero.hook_with_zero_step_interleaved(allreduce_hook, model, optimizer)
        model.register_comm_hook(None, hook)
    elif maker is not None:
        from torch.distributed.algorithms.ddp_comm_hooks import ddp_zero_hook

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "get_backend", lambda group: "nccl")  # torch's hooks refuse gloo
            hook = getattr(ddp_zero_hook, maker)(allreduce_hook, model, optimizer, True)
        model.register_comm_hook(None, hook)
    reference = Reference(torch.optim.SGD, SGD, two_groups)
    schedulers = [
        torch.optim.lr_scheduler.StepLR(each, 2) for each in (optimizer, reference.optimizer)
    ]
    warnings.simplefilter("error")
    for step in range(5):
        optimizer.zero_grad()
        reference.optimizer.zero_grad()
        with model.no_sync():
            square_loss(model, step + 10, this_rank()).backward()
        square_loss(model, step, this_rank()).backward()
        if maker is None:
            optimizer.step()
        elif calls_step:
            with pytest.warns(UserWarning, match=r"step\(\) does nothing"):
                optimizer.step()
        reference_backward(reference.model, step + 10)
        reference_backward(reference.model, step)
        reference.step()
        assert_matches(model, reference.model)
        for scheduler in schedulers:
            scheduler.step()


@pytest.mark.parametrize(
    ("maker", "calls_step"),
    [
        (None, True),
        ("ours", False),
        ("ours", True),
        ("hook_with_zero_step", False),
        ("hook_with_zero_step_interleaved", True),
    ],
)
def test_overlap_with_ddp_trains_from_the_first_step(pool2, maker, calls_step):
    pool2.run(_overlap, maker, calls_step)


def _without_ddp():
    reference = Reference(torch.optim.SGD, SGD).train(range(3))
    model = make_model()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **SGD)

    def average():
        for param in model.parameters():
            dist.all_reduce(param.grad)
            param.grad /= world_size()

    train(model, optimizer, range(3), average)
    assert_matches(model, reference.model)

    model = make_model()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **SGD)
    with pytest.raises(RuntimeError, match="stage=2"):
        train(model, optimizer, range(1))

    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, stage=2, **SGD)
    train(model, optimizer, range(3))
    assert_matches(model, reference.model)
    report = optimizer.memory_report()
    assert report.sharded.gradients < report.unsharded.gradients


def test_without_ddp_the_user_averages_or_asks_for_stage_2(pool2):
    pool2.run(_without_ddp)


def _subgroups():
    group, ranks = own_group([[0, 2], [1, 3]])
    model = DDP(make_model(), process_group=group)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, group, **SGD)
    assert (optimizer.rank, optimizer.world_size) == (ranks.index(this_rank()), 2)
    assert optimizer.global_rank == this_rank()
    train(model, optimizer, range(3))
    reference = Reference(torch.optim.SGD, SGD).train(range(3), loss=among(ranks), ranks=2)
    assert_same_weights(model, reference.model)
    optimizer.consolidate_state_dict(to=1)
    if optimizer.rank == 1:
        assert_close(optimizer.state_dict()["state"], reference.optimizer.state_dict()["state"])


def test_ranks_count_within_the_process_group(pool4):
    pool4.run(_subgroups)


def _bad_parameters():
    weight = torch.nn.Parameter(torch.ones(3))
    cases = [
        (weight, TypeError),
        ([weight, {"params": [weight]}], TypeError),
        ([{"params": [weight]}, weight], TypeError),
        ([1.0], TypeError),
        ([], ValueError),
        ([{"lr": 0.1}], ValueError),
        ([torch.ones(3).to_sparse()], ValueError),
    ]
    for params, error in cases:
        for cls in (ZeroRedundancyOptimizer, real_class()):
            with pytest.raises(error):
                cls(copy.copy(params), torch.optim.SGD, lr=0.1)


def test_bad_parameters_raise_what_torch_raises(pool2):
    pool2.run(_bad_parameters)


def test_a_hook_needs_overlap_with_ddp():
    optimizer = ZeroRedundancyOptimizer(make_model().parameters(), torch.optim.SGD, lr=0.1)
    with pytest.raises(ValueError, match="overlap_with_ddp=True"):
        torch_zero.hook_with_zero_step(allreduce_hook, None, optimizer)


def test_bfloat16_has_no_masters_unless_asked():
    for options, dtype in ({}, torch.bfloat16), ({"master_weights": True}, torch.float32):
        model = make_model().bfloat16()
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **options)
        train(model, optimizer, range(1))
        assert optimizer.state[model[0].weight]["exp_avg"].dtype == dtype


def test_a_partial_serves_as_the_class():
    model = make_model()
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), functools.partial(torch.optim.SGD, **SGD)
    )
    train(model, optimizer, range(3))
    assert_matches(model, Reference(torch.optim.SGD, SGD).train(range(3)).model)


class Staged(torch.optim.SGD):
    def __init__(self, params, lr, stage="warm"):
        super().__init__(params, lr)
        self.stage = stage


def test_the_optimizer_class_keeps_a_keyword_that_the_core_also_has():
    optimizer = ZeroRedundancyOptimizer(make_model().parameters(), Staged, lr=0.1, stage="cold")
    assert (optimizer.optim.stage, optimizer.stage) == ("cold", 1)


def test_a_built_optimizer_is_sent_to_shard_optimizer():
    built = torch.optim.SGD(make_model().parameters())
    with pytest.raises(TypeError, match="shard_optimizer"):
        ZeroRedundancyOptimizer(make_model().parameters(), built)
    with pytest.raises(TypeError, match="shard_optimizer"):
        ZeroRedundancyOptimizer.from_optimizer(built)
