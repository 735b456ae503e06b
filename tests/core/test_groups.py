"""Parameter groups, live hyperparameters and schedulers."""

import copy
import warnings

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

from tests.core.pair import Pair
from tests.support.reference import make_model

SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=8),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.001, 0.02, step_size_up=2),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [
            lr_scheduler.LinearLR(optimizer, total_iters=2),
            lr_scheduler.ExponentialLR(optimizer, 0.5),
        ],
        [2],
    ),
}


def run_schedulers(tensor_rate):
    warnings.simplefilter("error")
    for name, build in SCHEDULERS.items():

        def groups(model):
            return [
                {"params": model.parameters(), "lr": torch.tensor(0.01) if tensor_rate else 0.01}
            ]

        pair = Pair(optim.AdamW, groups=groups)
        schedulers = [build(optimizer) for _, optimizer in pair.sides]
        for _ in range(6):
            pair.train(1)
            for scheduler in schedulers:
                scheduler.step(*[1.0] if name == "plateau" else [])


@pytest.mark.parametrize("tensor_rate", [False, True])
def test_stock_schedulers(pool2, tensor_rate):
    pool2.run(run_schedulers, tensor_rate)


def run_empty_and_frozen():
    model = make_model()
    model[0].requires_grad_(False)

    def groups(model):
        return [
            {"params": []},
            {"params": model[2:].parameters()},
            {"params": model[0].parameters()},
        ]

    pair = Pair(optim.Adam, model=model, groups=groups)
    factors = [lambda step: 1.0, lambda step: 0.5**step, lambda step: 2.0]
    schedulers = [lr_scheduler.LambdaLR(optimizer, factors) for _, optimizer in pair.sides]
    for _ in range(3):
        pair.train(1)
        for scheduler in schedulers:
            scheduler.step()
    assert [len(group["params"]) for group in pair.optimizer.param_groups] == [0, 4, 2]
    assert pair.optimizer.param_groups[1]["params"][0] is model[2].weight
    assert pair.optimizer.defaults == pair.plain.defaults
    pair.check_state()


def test_empty_and_frozen_groups_stay(pool):
    pool.run(run_empty_and_frozen)


def run_edits():
    pair = Pair(optim.AdamW, groups=lambda model: model.named_parameters()).train(2)
    for _, optimizer in pair.sides:
        optimizer.param_groups[0].update(betas=(0.5, 0.9), weight_decay=0.3)
    pair.train(2).check_state()
    for _, optimizer in pair.sides:
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        optimizer.param_groups[0].update(betas=(0.7, 0.8), weight_decay=0.0)
    pair.train(2).check_state()


def test_hyperparameters_edited_mid_run_and_after_a_load(pool):
    pool.run(run_edits)


def run_cosine_resume():
    def advance(pair, schedulers, steps):
        for _ in range(steps):
            pair.train(1)
            for scheduler in schedulers:
                scheduler.step()

    pair = Pair(optim.Adam)
    ours, theirs = (lr_scheduler.CosineAnnealingLR(optimizer, 10) for _, optimizer in pair.sides)
    advance(pair, [ours, theirs], 4)
    pair.optimizer.consolidate_state_dict(to=-1)
    saved = pair.optimizer.state_dict(), ours.state_dict()
    pair.optimizer = Pair(optim.Adam, model=pair.model.requires_grad_()).optimizer
    ours = lr_scheduler.CosineAnnealingLR(pair.optimizer, 10)
    pair.optimizer.load_state_dict(saved[0])
    ours.load_state_dict(saved[1])
    advance(pair, [ours, theirs], 6)
    assert ours.get_last_lr() == theirs.get_last_lr()


def test_resuming_a_cosine_schedule(pool2):
    pool2.run(run_cosine_resume)


def run_state_reset():
    pair = Pair(optim.Adam).train(2)
    for model, optimizer in pair.sides:
        optimizer.state.pop(model[0].weight, None)
    pair.train(2)
    for _, optimizer in pair.sides:
        optimizer.state.clear()
    pair.train(2).check_state()


def test_state_that_the_user_clears_starts_again(pool2):
    pool2.run(run_state_reset)


def run_full_values():
    pair = Pair(optim.Adam).train(2)
    ours, theirs = pair.model[0].weight, pair.reference[0].weight
    torch.testing.assert_close(pair.optimizer.full_state(ours), pair.plain.state[theirs])
    value = torch.arange(91.0).view(13, 7) / 91
    pair.optimizer.set_full_state(ours, "exp_avg", value)
    pair.plain.state[theirs]["exp_avg"].copy_(value)
    pair.optimizer.set_full_weight(ours, value)
    theirs.data.copy_(value)
    assert torch.equal(pair.optimizer.full_weight(ours), value)

    def replace_gradient():
        pair.optimizer.set_full_grad(ours, value)
        theirs.grad = value.clone()
        pair.clip(0.1)

    pair.train(2, between=replace_gradient).check_state()


def test_reading_and_writing_whole_tensors(pool):
    run_full_values()
    pool.run(run_full_values)
