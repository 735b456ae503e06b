"""Accumulating, clearing and clipping gradients with the user's unchanged loop."""

import copy
import itertools
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn, optim

import shardwise
from tests.core.pair import SMALL_BUCKETS, Pair
from tests.core.test_optimizers import Lamb
from tests.support.reference import (
    assert_close,
    assert_matches,
    batch,
    make_model,
    this_rank,
    world_size,
)

MODES = {"stage 2": {}, "ddp": {"ddp": {}}, "reduce in step": {"options": {"reduce_in_step": True}}}
EVERY_MODE = pytest.mark.parametrize("mode", MODES)


def run_counts(mode, quiet):
    pair = Pair(momentum=0.5, **MODES[mode])
    no_sync = pair.wrapped.no_sync if mode == "ddp" else pair.optimizer.no_sync
    for count in (3, 1, 4):
        for number in range(count):
            is_quiet = quiet == "all" or (quiet == "but the last" and number < count - 1)
            with no_sync() if is_quiet else nullcontext():
                pair.backward()
        pair.step()
        pair.zero_grad()
    pair.check()


@pytest.mark.parametrize(
    ("mode", "quiet"),
    [
        each
        for each in itertools.product(MODES, ["none", "but the last", "all"])
        if each != ("ddp", "all")
    ],
)
def test_accumulation(pool, mode, quiet):
    pool.run(run_counts, mode, quiet)


def run_epochs():
    pair = Pair(optim.Adam)
    for _, number in itertools.product(range(2), range(1, 8)):
        pair.backward()
        if number % 3 == 0 or number == 7:
            pair.step()
            pair.zero_grad()
    pair.check()
    assert {int(entry["step"]) for entry in pair.optimizer.state.values()} == {6}


def test_a_short_last_accumulation(pool2):
    pool2.run(run_epochs)


def run_model_zero_grad(mode, set_to_none):
    pair = Pair(momentum=0.5, **MODES[mode])
    for _ in range(3):
        for _ in range(2):
            for model, _ in pair.sides:
                model.zero_grad(set_to_none=set_to_none)
            pair.backward()
        pair.step()
    for model, _ in pair.sides:
        model.zero_grad(set_to_none=set_to_none)
    pair.step()
    pair.check()


@EVERY_MODE
@pytest.mark.parametrize("set_to_none", [True, False])
def test_model_zero_grad(pool, mode, set_to_none):
    pool.run(run_model_zero_grad, mode, set_to_none)


def run_never_cleared():
    pair = Pair(optim.Adam)
    for _ in range(3):
        pair.backward()
        pair.clip(0.3)
        pair.step()
        pair.check_gradients()
    pair.step()
    pair.check()


def test_gradients_outlive_the_step(pool):
    pool.run(run_never_cleared)


def run_spellings():
    pair = Pair()
    for keywords in ({}, {"set_to_none": True}, {"set_grads_to_None": True}):
        pair.backward()
        pair.optimizer.zero_grad(**keywords)
        assert all(param.grad is None for param in pair.model.parameters())
    for keywords in ({"set_to_none": False}, {"set_grads_to_None": False}):
        pair.backward()
        pair.optimizer.zero_grad(**keywords)
        assert all(param.grad.norm() == 0 for param in pair.model.parameters())
    with pytest.raises(ValueError, match="two spellings"):
        pair.optimizer.zero_grad(set_to_none=True, set_grads_to_None=False)


def test_zero_grad_spellings(pool2):
    run_spellings()
    pool2.run(run_spellings)


def run_gan():
    torch.manual_seed(0)
    ours = nn.ModuleList([make_model(), nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 1))])
    theirs = copy.deepcopy(ours)
    sharded = [
        shardwise.ShardedOptimizer(net.parameters(), optim.SGD, lr=0.1, bucket_cap_mb=SMALL_BUCKETS)
        for net in ours
    ]
    plain = [optim.SGD(net.parameters(), lr=0.1) for net in theirs]

    def train(nets, optimizers, ranks):
        generator, critic = nets
        for step in range(4):
            optimizers[1].zero_grad()
            for rank in ranks:
                fake = generator(batch(step, rank)).detach()
                loss = critic(fake).exp().mean() - critic(batch(step, rank, 3)).mean()
                (loss / len(ranks)).backward()
            nn.utils.clip_grad_norm_(critic.parameters(), 0.2)
            optimizers[1].step()
            optimizers[0].zero_grad()
            for rank in ranks:
                (-critic(generator(batch(step, rank))).mean() / len(ranks)).backward()
            nn.utils.clip_grad_norm_(generator.parameters(), 0.05)
            optimizers[0].step()

    train(ours, sharded, [this_rank()])
    train(theirs, plain, range(world_size()))
    assert_matches(ours, theirs)


def test_gan(pool):
    pool.run(run_gan)


def run_two_optimizers(foreach):
    pair = Pair(Lamb, groups=lambda model: [p for p in model.parameters() if p.dim() == 2])
    ours, theirs = ([p for p in model.parameters() if p.dim() == 1] for model, _ in pair.sides)
    others = shardwise.ShardedOptimizer(ours, optim.AdamW), optim.AdamW(theirs)
    for _ in range(3):
        pair.backward()
        norms = [
            nn.utils.clip_grad_norm_(m.parameters(), 0.1, foreach=foreach) for m, _ in pair.sides
        ]
        assert_close(*norms)
        for optimizer in (pair.optimizer, pair.plain, *others):
            optimizer.step()
            optimizer.zero_grad()
    pair.check()


@pytest.mark.parametrize("foreach", [None, True, False])
def test_one_stock_clip_over_two_optimizers(pool, foreach):
    pool.run(run_two_optimizers, foreach)


def run_stray_parameter():
    pair, stray = Pair(), nn.Parameter(torch.ones(()))
    before = copy.deepcopy(pair.model)
    (stray * pair.loss(pair.model, 0, this_rank())).backward()
    nn.utils.clip_grad_norm_([*pair.model.parameters(), stray], 0.01)
    with pytest.raises(RuntimeError, match="from outside the optimizer's model"):
        pair.optimizer.step()
    assert_matches(pair.model, before)


def test_a_clip_that_includes_a_parameter_outside_the_model_is_refused(pool):
    pool.run(run_stray_parameter)


def lopsided_loss(model, step, rank):
    return (
        model(batch(step, rank)).square().mean() + 100 * (rank + 1) * next(model.parameters())[0, 0]
    )


def run_norms(mode):
    for order in (1, 2, 3.5, "inf"):
        pair = Pair(loss=lopsided_loss, **MODES[mode])

        def built_in(pair=pair, order=order):
            expected = nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.5, order)
            assert_close(pair.optimizer.clip_grad_norm(0.5, order), expected)

        pair.train(2, between=built_in)
        if mode != "reduce in step":
            pair.train(2, between=lambda pair=pair, order=order: pair.clip(0.5, order))


@EVERY_MODE
def test_norms_with_nearly_all_of_the_gradient_in_one_shard(pool, mode):
    pool.run(run_norms, mode)


def run_by_value(foreach):
    pair = Pair(loss=lopsided_loss)

    def clip():
        for model, _ in pair.sides:
            nn.utils.clip_grad_value_(model.parameters(), 0.05, foreach=foreach)
        pair.check_gradients()
        pair.clip(0.1)
        pair.clip(0.001, "inf")

    pair.train(between=clip)


@pytest.mark.parametrize("foreach", [True, False])
def test_clip_by_value_and_then_by_norm(pool, foreach):
    pool.run(run_by_value, foreach)


def run_no_limit(limit):
    pair = Pair(loss=lopsided_loss, options={"max_grad_norm": limit}, lr=1e-3)
    pair.train(between=lambda: pair.optimizer.clip_grad_norm(limit))


@pytest.mark.parametrize("limit", [None, 0])
def test_a_limit_of_none_or_zero_clips_nothing(pool2, limit):
    pool2.run(run_no_limit, limit)


def run_logging(order, quiet):
    pair = Pair()
    for _ in range(3):
        pair.zero_grad()
        with pair.optimizer.no_sync() if quiet else nullcontext():
            pair.backward()
        params = list(pair.reference.parameters())
        own = torch.autograd.grad(pair.loss(pair.reference, pair.steps, this_rank()), params)
        if this_rank() == 0:
            expected = own if quiet else [param.grad for param in params]
            for ours, theirs in zip(pair.model.parameters(), expected, strict=True):
                assert_close(ours.grad.norm(order), theirs.norm(order))
        pair.clip(0.1)
        pair.step()
    pair.check()


@pytest.mark.parametrize("order", [2, 1, float("inf")])
@pytest.mark.parametrize("quiet", [False, True])
def test_a_norm_logged_on_rank_0_alone(pool, order, quiet):
    pool.run(run_logging, order, quiet)


def run_assigned():
    pair = Pair()

    def assign():
        for model, _ in pair.sides:
            model[2].bias.grad = None
        pair.model[0].weight.grad = torch.full((13, 7), float(this_rank()))
        pair.reference[0].weight.grad = torch.full((13, 7), (world_size() - 1) / 2)

    pair.train(between=assign)


def test_a_gradient_that_the_user_assigns_is_averaged(pool):
    pool.run(run_assigned)


def run_accelerator_branches(ddp):
    with mock.patch.object(torch.Tensor, "is_cpu", False):
        pair = Pair(optim.AdamW, ddp=ddp, options={"transport": "native"})
        pair.train(between=lambda: (pair.backward(), pair.clip(0.1), pair.clip(0.01, "inf")))
    pair.check_gradients()


@pytest.mark.parametrize("ddp", [None, {}], ids=["2", "ddp"])
def test_the_branches_for_gpu_tensors_give_the_reference(pool, ddp):
    pool.run(run_accelerator_branches, ddp)


def run_compiled():
    pair = Pair()
    pair.wrapped = torch.compile(pair.model, backend="aot_eager")
    pair.train(between=lambda: pair.clip(0.1))
    step = torch.compile(lambda: pair.optimizer.step(), backend="aot_eager")
    pair.backward()
    step()
    pair.plain.step()
    pair.check()


def test_a_compiled_model(pool2):
    pool2.run(run_compiled)
