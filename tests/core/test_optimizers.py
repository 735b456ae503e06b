"""Every optimizer, stage and transport gives the reference's weights and state."""

import warnings

import pytest
import torch
from torch import nn, optim

import shardwise
from tests.core.pair import Pair
from tests.support.reference import assert_close, batch, make_model, this_rank, world_size

STOCK = [
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.5, "maximize": True, "lr": 0.01}),
    (optim.Adam, {"weight_decay": 0.1, "amsgrad": True}),
    (optim.Adam, {"foreach": True}),
    (optim.AdamW, {}),
    (optim.AdamW, {"fused": True}),
    (optim.AdamW, {"fused": False}),
    (optim.Adagrad, {"initial_accumulator_value": 0.1, "lr_decay": 0.1}),
    (optim.Adadelta, {}),
    (optim.Adamax, {}),
    (optim.ASGD, {}),
    (optim.NAdam, {}),
    (optim.RAdam, {}),
    # With a small eps its buffer would magnify the rounding of gradients near zero.
    (optim.RMSprop, {"momentum": 0.5, "centered": True, "eps": 0.1}),
    (optim.Rprop, {}),
    (optim.Adafactor, {}),
]
TRANSPORTS = ["shared_memory", "point_to_point", "native"]


class Lamb(optim.Optimizer):
    """Uses each tensor's norms, so slicing would change it."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None, boost=1.0):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for param in group["params"]:
                if param.grad is not None:
                    state = self.state[param]
                    moment = state.setdefault("moment", torch.zeros_like(param))
                    state["step"] = state.get("step", 0) + 1
                    moment.lerp_(param.grad, 0.5)
                    param.sub_(moment * (boost * group["lr"] * param.norm() / moment.norm()))


def run_stock(ddp):
    for optimizer_class, hyperparameters in STOCK:
        pair = Pair(optimizer_class, ddp=ddp, **hyperparameters).train()
        pair.check_state()
    return pair.optimizer.stage


def test_stock_optimizers_at_stage_2(pool):
    assert set(pool.run(run_stock, None)) == {2}


def test_stock_optimizers_under_ddp(pool):
    assert set(pool.run(run_stock, {})) == {1}


def test_stock_optimizers_without_a_process_group():
    run_stock(None)


def run_transport(transport, optimizer_class, cap):
    pair = Pair(optimizer_class, options={"transport": transport, "bucket_cap_mb": cap})
    pair.train(between=lambda: (pair.check_gradients(), pair.clip(0.1)))
    pair.check_state()
    return [each.name for each in pair.optimizer._engine.router.transports]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("optimizer_class", [optim.SGD, Lamb])
@pytest.mark.parametrize("cap", [1e-9, None])
def test_transports(pool, transport, optimizer_class, cap):
    assert pool.run(run_transport, transport, optimizer_class, cap)[0] == [transport]


def run_large(transport):
    """Shards that take several messages, beside tensors that share one."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 1501), nn.Tanh(), nn.Linear(1501, 1999), nn.Linear(1999, 3))
    pair = Pair(model=model, lr=0.01, options={"transport": transport, "bucket_cap_mb": None})
    pair.train(2, between=pair.backward)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_tensors_larger_than_a_message(pool, transport):
    pool.run(run_large, transport)


def lopsided():
    torch.manual_seed(0)
    sizes = [(7, 5), (5, 9), (9, 31), (31, 1)]
    return nn.Sequential(*(nn.Linear(*size, bias=False) for size in sizes))


def run_whole_tensors(name):
    optimizer_class = Lamb if name == "Lamb" else getattr(optim, name)
    pair = Pair(optimizer_class, model=lopsided())
    if name == "Muon":
        # It rounds to bfloat16, which turns a last bit of a gradient into a visible difference.
        pair.train(between=lambda: share_gradients(pair))
    else:
        pair.train()
    pair.check_state()
    return {
        key: value.shape
        for entry in pair.optimizer.state.values()
        for key, value in entry.items()
        if key == "row_var"
    }


def share_gradients(pair):
    pair.check_gradients()
    for ours, theirs in zip(pair.model.parameters(), pair.reference.parameters(), strict=True):
        theirs.grad = pair.optimizer.full_grad(ours)


@pytest.mark.parametrize("name", ["Muon", "Adafactor", "Lamb"])
def test_optimizers_that_need_whole_tensors(pool, name):
    for shapes in pool.run(run_whole_tensors, name):
        assert name != "Adafactor" or shapes["row_var"][1] == 1


class Sign(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                param.sub_(param.grad.sign(), alpha=group["lr"])


def run_registered():
    class Sliced(Sign):
        pass

    class Child(Sliced):
        pass

    shardwise.register_elementwise(Sliced)
    dims = [
        {
            piece.dim()
            for piece in Pair(kind, model=lopsided())
            .train()
            .optimizer.local_optimizer.param_groups[0]["params"]
        }
        for kind in (Sliced, Child)
    ]
    assert dims == [{1}, {2}]


def test_only_the_exact_registered_class_is_sliced(pool2):
    pool2.run(run_registered)


def run_step_arguments():
    pair = Pair(Lamb)

    def closure():
        pair.backward()
        return "loss"

    with torch.no_grad():
        assert pair.optimizer.step(closure, boost=2.0) == "loss"
    pair.plain.step(boost=2.0)
    pair.check()


def test_step_takes_a_closure_and_keywords(pool2):
    pool2.run(run_step_arguments)


def run_fused_default():
    kernels = []
    for hyperparameters in ({}, {"foreach": True}, {"fused": False}):
        optimizer = Pair(optim.AdamW, **hyperparameters).train(1).optimizer
        kernels.append(optimizer.local_optimizer.param_groups[0]["fused"])
    assert kernels == [True, None, False]


def test_the_fused_kernel_is_the_default(pool2):
    pool2.run(run_fused_default)


def run_shard_built(optimizer_class):
    warnings.simplefilter("error")
    pair = Pair(optimizer_class)
    pair.optimizer.close()
    built = optimizer_class(pair.model.parameters(), lr=0.01)
    calls = []
    built.register_step_post_hook(lambda *_: calls.append("step"))
    schedulers = [optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (built, pair.plain)]
    for model, optimizer in ((pair.model, built), (pair.reference, pair.plain)):
        model(batch(0, 0)).sum().backward()
        optimizer.step()
    pair.optimizer = shardwise.shard_optimizer(built, stage=2)
    for _ in range(3):
        pair.train(1)
        for scheduler in schedulers:
            scheduler.step()
    pair.check_state()
    assert len(calls) == 4
    for method in (built.step, built.state_dict):
        with pytest.raises(RuntimeError, match="shard_optimizer returned"):
            method()
    with pytest.raises(ValueError, match="already"):
        shardwise.shard_optimizer(built)


@pytest.mark.parametrize("optimizer_class", [optim.AdamW, optim.Adagrad, Lamb])
def test_shard_optimizer_keeps_state_hooks_and_schedulers(pool2, optimizer_class):
    pool2.run(run_shard_built, optimizer_class)


def run_phases():
    calls = []

    class Traced(shardwise.ShardedOptimizer):
        def _reduce_gradients(self, **kwargs):
            calls.append(("reduce", list(kwargs)))
            super()._reduce_gradients(**kwargs)

        def _clip_grad_norm(self, max_norm):
            calls.append(("clip", max_norm))
            super()._clip_grad_norm(max_norm)

        def _update_parameters(self, **kwargs):
            calls.append(("update", list(kwargs)))
            super()._update_parameters(**kwargs)

    pair = Pair()
    pair.optimizer = Traced(pair.model.parameters(), optim.SGD, lr=0.1, max_grad_norm=0.1)
    pair.backward()
    pair.optimizer.step(sharding_scheme=[{"scale_factor": 2.0}])
    for param in pair.reference.parameters():
        param.grad *= 2
    assert_close(
        pair.optimizer.grad_norm, nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.1)
    )
    pair.plain.step()
    pair.check()
    return calls


def test_a_subclass_sees_the_three_phases(pool2):
    scheme = ["sharding_scheme"]
    assert pool2.run(run_phases)[0] == [("reduce", scheme), ("clip", 0.1), ("update", scheme)]


ROWS, COLUMNS = [[0, 1], [2, 3]], [[0, 2], [1, 3]]


def levels(*partitions):
    return [{"scale_factor": 1.0, "sharding_group": each, "group_size": 2} for each in partitions]


def run_scheme(transport):
    for scheme in (levels(ROWS, COLUMNS), levels(COLUMNS, ROWS)):
        for optimizer_class, ddp in ((optim.SGD, None), (Lamb, None), (optim.Adam, {})):
            options = {"sharding_scheme": scheme, "transport": transport}
            pair = Pair(optimizer_class, ddp=ddp, options=options)
            pair.train(2, between=pair.check_gradients).check_state()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_two_by_two_scheme(pool4, transport):
    pool4.run(run_scheme, transport)


def run_unfit_schemes():
    for scheme in (levels(ROWS), levels(ROWS, ROWS), [{"group_size": 2}]):
        with pytest.raises(ValueError, match="does not fit the shards"):
            Pair(options={"sharding_scheme": scheme})
    pair = Pair()
    pair.backward()
    with pytest.raises(ValueError, match="does not fit the shards"):
        pair.optimizer.step(sharding_scheme=levels(ROWS, COLUMNS))
    pair.optimizer.step(sharding_scheme=levels(COLUMNS, ROWS))
    pair.plain.step()
    pair.check()


def test_a_scheme_that_does_not_fit_is_refused_on_every_rank(pool4):
    pool4.run(run_unfit_schemes)


def run_subgroups():
    group, _ = torch.distributed.new_subgroups(2)
    model, reference = make_model(), make_model()
    optimizer = shardwise.ShardedOptimizer(
        model.parameters(), optim.SGD, lr=0.1, process_group=group
    )
    model(batch(0, this_rank())).sum().backward()
    optimizer.step()
    for rank in torch.distributed.get_process_group_ranks(group):
        (reference(batch(0, rank)).sum() / 2).backward()
    optim.SGD(reference.parameters(), lr=0.1).step()
    assert_close(list(model.parameters()), list(reference.parameters()))
    return world_size()


def test_separate_process_groups_train_apart(pool4):
    pool4.run(run_subgroups)
