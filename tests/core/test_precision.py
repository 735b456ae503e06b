"""Loss scaling, autocast and 16-bit parameters."""

import copy

import pytest
import torch
from torch import nn, optim

import shardwise
from tests.core.pair import Pair
from tests.support.reference import (
    assert_close,
    assert_same_on_all_ranks,
    batch,
    make_model,
    reference_backward,
    square_loss,
    this_rank,
    world_size,
)

BOTH_STAGES = pytest.mark.parametrize("ddp", [None, {}], ids=["2", "ddp"])


def run_scaler(ddp, unscale, poison, device="cpu"):
    pair = Pair(optim.Adam, ddp=ddp, model=make_model().to(device))
    scalers = [
        torch.amp.GradScaler(torch.device(device).type, growth_interval=2) for _ in pair.sides
    ]

    def loss(model, step, rank):
        value = square_loss(model, step, rank)
        if step == 2 and rank == world_size() - 1:
            value = value + poison * next(model.parameters())[0, 0]
        return value

    for step in range(6):
        pair.zero_grad()
        scalers[0].scale(loss(pair.wrapped, step, this_rank())).backward()
        reference_backward(pair.reference, step, lambda *args: scalers[1].scale(loss(*args)))
        for scaler, (model, optimizer) in zip(scalers, pair.sides, strict=True):
            if unscale:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scalers[0].get_scale() == scalers[1].get_scale()
    pair.check()
    assert {int(entry["step"]) for entry in pair.optimizer.state.values()} == {5}


@BOTH_STAGES
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("poison", [float("inf"), float("nan")])
def test_all_ranks_skip_an_overflow_on_one(pool, ddp, unscale, poison):
    pool.run(run_scaler, ddp, unscale, poison)


def run_fused_scaler(ddp, optimizer_class, hyperparameters, device="cpu"):
    """The scaler leaves unscaling and skipping to the step. The reference's kernel is not fused."""
    model = make_model().to(device)
    pair = Pair(optimizer_class, ddp=ddp, model=model, fused=True, **hyperparameters)
    pair.plain = optimizer_class(
        pair.reference.parameters(), pair.plain.defaults["lr"], **hyperparameters
    )
    scaler = torch.amp.GradScaler(torch.device(device).type)
    assert pair.optimizer._step_supports_amp_scaling
    for step in range(6):
        pair.zero_grad()
        poison = float("inf") if step in (0, 3) and this_rank() == 0 else 0.0
        loss = square_loss(pair.wrapped, step, this_rank()) + poison * model[0].weight[0, 0]
        scaler.scale(loss).backward()
        scaler.step(pair.optimizer)
        scaler.update()
        if step not in (0, 3):
            reference_backward(pair.reference, step)
            pair.plain.step()
    pair.check()
    assert scaler.get_scale() == 2**14


@BOTH_STAGES
@pytest.mark.parametrize("case", [(optim.Adam, {}), (optim.SGD, {"momentum": 0.9})])
def test_a_fused_optimizer_skips_an_overflow_by_itself(pool, ddp, case):
    run_fused_scaler(None, *case)
    pool.run(run_fused_scaler, ddp, *case)


def run_huge_scale():
    pair = Pair()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**100)
    scaler.scale(square_loss(pair.model, 0, this_rank())).backward()
    scaler.step(pair.optimizer)
    reference_backward(pair.reference, 0)
    pair.plain.step()
    pair.check()


def test_a_square_that_overflows_is_no_overflow(pool2):
    pool2.run(run_huge_scale)


def run_autocast():
    def loss(model, step, rank):
        with torch.autocast("cpu", torch.bfloat16):
            return square_loss(model, step, rank)

    Pair(loss=loss).train(2)


def test_autocast(pool2):
    # Two ranks, because halving the loss is exact in bfloat16 and a third of it is not.
    pool2.run(run_autocast)


class Mixed(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.low, self.norm = nn.Linear(7, 13).to(dtype), nn.LayerNorm(13)
        self.register_buffer("shift", torch.randn(13))

    def forward(self, inputs):
        return self.norm(self.low(inputs).float() + self.shift)


def run_mixed(dtype, optimizer_class):
    """The reference keeps float32 weights, and takes its gradients from a rounded copy."""
    model = Mixed(dtype)
    rounded, exact = copy.deepcopy(model), copy.deepcopy(model).float()
    optimizer = shardwise.ShardedOptimizer(model.parameters(), optimizer_class, lr=0.01)
    plain = optimizer_class(exact.parameters(), lr=0.01)
    for step in range(4):
        optimizer.zero_grad()
        square_loss(model, step, this_rank()).backward()
        rounded.load_state_dict(model.state_dict())
        each = [
            torch.autograd.grad(square_loss(rounded, step, rank), list(rounded.parameters()))
            for rank in range(world_size())
        ]
        for param, grads in zip(exact.parameters(), zip(*each, strict=True), strict=True):
            param.grad = torch.stack(grads).float().mean(0)
        if world_size() > 1:
            assert_close(*(nn.utils.clip_grad_norm_(m.parameters(), 0.1) for m in (model, exact)))
        optimizer.step()
        plain.step()
    masters = [optimizer.full_weight(param) for param in model.parameters()]
    assert_close(masters, list(exact.parameters()))
    assert [param.dtype for param in model.parameters()] == [dtype] * 2 + [torch.float32] * 2
    assert torch.equal(model.low.weight, masters[0].to(dtype))
    assert_same_on_all_ranks(model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("optimizer_class", [optim.SGD, optim.AdamW, optim.Adafactor])
def test_sixteen_bit_and_float32_in_one_group(pool, dtype, optimizer_class):
    run_mixed(dtype, optimizer_class)
    pool.run(run_mixed, dtype, optimizer_class)


def run_small_updates(stage, master_weights):
    weight = nn.Parameter(torch.ones(11, dtype=torch.bfloat16))
    optimizer = shardwise.ShardedOptimizer(
        [weight], optim.SGD, lr=1e-4, stage=stage, master_weights=master_weights
    )
    for _ in range(100):
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()
    return weight.tolist()


@pytest.mark.parametrize("stage", [1, 2])
def test_small_updates_add_up_in_the_masters(pool2, stage):
    expected = [torch.tensor(0.99, dtype=torch.bfloat16).item()] * 11
    assert [run_small_updates(stage, True), *pool2.run(run_small_updates, stage, True)] == [
        expected
    ] * 3
    assert pool2.run(run_small_updates, stage, False) == [[1.0] * 11] * 2


def run_swapped_while_saving():
    weight = nn.Parameter(torch.ones(11, dtype=torch.bfloat16))
    optimizer = shardwise.ShardedOptimizer([weight], optim.SGD, lr=1e-4)
    weight.sum().backward()
    optimizer.step()
    weight.data.fill_(3)
    assert_close(optimizer.full_weight(weight), torch.full((11,), 3.0))
    weight.data.fill_(1)
    assert_close(optimizer.full_weight(weight), torch.full((11,), 1 - 1e-4))


def test_reading_the_state_while_weights_are_swapped_keeps_the_masters(pool2):
    pool2.run(run_swapped_while_saving)


def run_narrow_reduction():
    weight = nn.Parameter(torch.zeros(5))
    optimizer = shardwise.ShardedOptimizer([weight], optim.SGD, lr=1.0, reduce_dtype=torch.float16)
    (weight * 60001.0).sum().backward()
    optimizer.step()
    return weight.tolist()


def test_a_float16_reduction_rounds_but_does_not_overflow(pool2):
    assert pool2.run(run_narrow_reduction) == [[-60000.0] * 5] * 2


def run_narrow_gather():
    weight = nn.Parameter(torch.ones(11))
    optimizer = shardwise.ShardedOptimizer([weight], optim.SGD, lr=1e-4, gather_dtype=torch.float16)
    for _ in range(7):
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()
    exact = optimizer.full_weight(weight)
    assert_close(exact, torch.full((11,), 1 - 7e-4))
    assert torch.equal(weight, exact.half().float())


def test_a_float16_gather_keeps_exact_masters(pool):
    pool.run(run_narrow_gather)


def run_report(dtype, stage):
    weight = nn.Parameter(torch.ones(1200, dtype=dtype))
    optimizer = shardwise.ShardedOptimizer([weight], optim.Adam, stage=stage)
    (weight * batch(0, 0)[0, 0]).sum().backward()
    optimizer.step()
    return optimizer.memory_report()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stage", [1, 2])
def test_the_memory_report_agrees_with_the_estimate(pool, dtype, stage):
    estimate = shardwise.estimate_memory(1200, pool.size, dtype, stage)
    assert estimate.unsharded.total == 1200 * 16
    step_count = 4
    for report in pool.run(run_report, dtype, stage):
        assert report.sharded.total == estimate.sharded.total + step_count
        assert report.unsharded.total == estimate.unsharded.total + step_count
        assert str(report).splitlines()[-1].split()[-2:] == ["18.8", "KiB"]
