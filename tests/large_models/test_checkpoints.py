"""Checkpoints move freely between stages, offload, hybrid sharding and numbers of ranks."""

from unittest import mock

import pytest
import torch

import shardwise
from shardwise._stage3.store import WeightStore
from shardwise.integration import open_checkpoint
from tests.core.pair import Pair
from tests.large_models.support import Net
from tests.support.reference import assert_close, square_loss, this_rank

OFFLOADED = {"offload_optimizer": True, "offload_parameters": True}
SETTINGS = {
    "stage 2": (2, {"stage": 2}),
    "stage 2, offloaded": (3, {"stage": 2, "offload_optimizer": True}),
    "stage 2, hybrid": (4, {"stage": 2, "shard_group_size": 2}),
    "stage 3": (3, {"stage": 3}),
    "stage 3, offloaded": (2, {"stage": 3, **OFFLOADED}),
    "stage 3, hybrid": (4, {"stage": 3, "shard_group_size": 2}),
}


def _model(seed):
    model = Net(depth=3, seed=seed)
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.blocks[1].down.requires_grad_(False)
    model.head.weight.data = model.head.weight.data.t().contiguous().t()
    return model


def _pair(name, options, seed):
    model = _model(seed)
    return Pair(getattr(torch.optim, name), model=model, options={**options, "module": model})


def _no_gather():
    return mock.patch.object(WeightStore, "gather", side_effect=AssertionError("gathered"))


def _save(folder, name, options):
    pair = _pair(name, options, 0).train(2)
    for model, _ in pair.sides:
        model.first.weight.data.mul_(2)
    with _no_gather():
        shardwise.save_checkpoint(folder, model=pair.model, optimizer=pair.optimizer)
    return pair.reference.state_dict(), pair.plain.state_dict()


def _load(folder, name, options, weights, state):
    pair = _pair(name, options, 1).train(1)
    with _no_gather():
        shardwise.load_checkpoint(folder, model=pair.model, optimizer=pair.optimizer)
    pair.reference.load_state_dict(weights), pair.plain.load_state_dict(state)
    pair.train(1).check_state()


@pytest.mark.parametrize(
    ("name", "saved"), [*(("AdamW", each) for each in SETTINGS), ("Adafactor", "stage 3, hybrid")]
)
def test_a_setting_loads_what_another_saved(request, tmp_path, name, saved):
    def run(function, setting, *args):
        ranks, options = SETTINGS[setting]
        return request.getfixturevalue(f"pool{ranks}").run(function, tmp_path, name, options, *args)

    weights, state = run(_save, saved)[0]
    checkpoint = open_checkpoint(tmp_path)
    assert_close(
        checkpoint.weights(), dict(weights)
    )  # a shard stored twice would have been refused
    # A checkpoint has one format, whatever saved it, so not every pair of settings is tried.
    for setting in SETTINGS if saved == "stage 3, hybrid" else ["stage 2, offloaded"]:
        run(_load, setting, weights, state)
    _load(tmp_path, name, {"stage": 3, **OFFLOADED}, weights, state)


def _exact_resume(folder, options):
    def run(steps, first):
        model = _model(first).bfloat16()
        optimizer = shardwise.ShardedOptimizer(
            model.parameters(), torch.optim.AdamW, module=model, **options
        )
        if first:
            shardwise.load_checkpoint(folder, model=model, optimizer=optimizer)
        for step in range(first, steps):
            square_loss(model, step, this_rank()).backward()
            optimizer.step(), optimizer.zero_grad()
            if step == 1:
                saving = shardwise.save_checkpoint(
                    folder, model=model, optimizer=optimizer, async_save=True
                )
        if not first:
            saving.result()
        return [optimizer.full_weight(param) for param in model.parameters()]

    torch.testing.assert_close(run(4, 0), run(4, 2), rtol=0, atol=0)


@pytest.mark.parametrize("setting", ["stage 3", "stage 3, offloaded", "stage 2, offloaded"])
def test_masters_resume_exactly(pool3, tmp_path, setting):
    pool3.run(_exact_resume, tmp_path / "run", SETTINGS[setting][1])


def _without_optimizer(folder):
    shardwise.save_checkpoint(folder, model=shardwise.shard_parameters(_model(0)))
    model, plain = shardwise.shard_parameters(_model(1), shard_group_size=1), _model(2)
    for each in (model, plain):
        shardwise.load_checkpoint(folder, model=each)
        assert_close(each.state_dict(), _model(0).state_dict())


def test_a_model_without_an_optimizer(pool3, tmp_path):
    pool3.run(_without_optimizer, tmp_path / "run")
