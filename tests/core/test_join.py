"""Uneven inputs inside torch's Join give what DDP and the plain optimizer give."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel

import shardwise
from tests.core.pair import SMALL_BUCKETS, Pair
from tests.support.reference import assert_matches, make_model, square_loss, this_rank


def train(model, optimizers, joinables, batches, accumulate, divide):
    schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.8) for each in optimizers]
    with Join(joinables, divide_by_initial_world_size=divide):
        for step in range(batches[this_rank()] * accumulate):
            is_last = (step + 1) % accumulate == 0
            quiet = not is_last and isinstance(model, DistributedDataParallel)
            with model.no_sync() if quiet else nullcontext():
                square_loss(model, step, this_rank()).backward()
            if is_last:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step()


def run_uneven(stage, batches, accumulate, divide):
    model, reference = make_model(), make_model()
    wrapped = DistributedDataParallel(reference)
    settings = {"lr": 0.1, "momentum": 0.5}
    plain = [optim.SGD(part.parameters(), **settings) for part in (reference[0], reference[2:])]
    train(wrapped, plain, [wrapped], batches, accumulate, divide)

    ours = [
        shardwise.ShardedOptimizer(
            part.parameters(), optim.SGD, bucket_cap_mb=SMALL_BUCKETS, **settings
        )
        for part in (model[0], model[2:])
    ]
    wrapped = DistributedDataParallel(model) if stage == 1 else model
    train(wrapped, ours, [wrapped, *ours] if stage == 1 else ours, batches, accumulate, divide)
    assert_matches(model, reference)
    assert ours[0].param_groups[0]["lr"] == pytest.approx(0.1 * 0.8**5)
    square_loss(wrapped, 9, this_rank()).backward()
    ours[0].step()


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("batches", [(3, 5, 0), (5, 3, 4)])
@pytest.mark.parametrize(("accumulate", "divide"), [(1, True), (2, True), (1, False)])
def test_uneven_inputs(pool, stage, batches, accumulate, divide):
    pool.run(run_uneven, stage, batches, accumulate, divide)


def run_throwing():
    pair = Pair()
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        Join([pair.optimizer], throw_on_early_termination=True),
    ):
        for _ in range(1 + this_rank()):
            pair.backward()
            pair.optimizer.step()


def test_throw_on_early_termination(pool2):
    pool2.run(run_throwing)


def run_written_without_a_rank(is_joined):
    model = nn.Linear(4, 1, bias=False)
    optimizer = shardwise.ShardedOptimizer(model.parameters(), optim.SGD, lr=1.0, stage=2)
    before = model.weight.detach().clone()
    with Join([optimizer]) if is_joined else nullcontext():
        if this_rank() < 2:
            model(torch.ones(4)).sum().backward()
            model.weight.grad += 10 * this_rank()
        if this_rank() < 2 or not is_joined:
            optimizer.step()
    # Two of three ranks had a gradient of 1. They then wrote 2/3 and 10 + 2/3.
    torch.testing.assert_close(before - model.weight, torch.full((1, 4), 2 / 3 + 5))


@pytest.mark.parametrize("is_joined", [True, False])
def test_a_rank_that_missed_a_write_does_not_tilt_its_average(pool3, is_joined):
    pool3.run(run_written_without_a_rank, is_joined)
