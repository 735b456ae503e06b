"""A device's shards of the gradients: freed once they are cleared, or kept on the host."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwise
from shardwise._grads import coordinator
from tests.accelerator.support import device
from tests.accelerator.test_large_models import _races
from tests.core.pair import Pair
from tests.large_models.support import Net, loss_with
from tests.support.graces import graces
from tests.support.reference import assert_close, this_rank

STAGES = pytest.mark.parametrize("stage", [2, 3])


def as_if_large():
    return mock.patch.object(coordinator, "_LEAST_FREED_BYTES", 0)


def build(stage, **options):
    model, loss = Net().to(device()), loss_with(layers=lambda step, rank: range(rank, 2 + step % 3))
    options = {"stage": stage, "module": model, **options}
    return Pair(torch.optim.AdamW, model=model, options=options, loss=loss)


def places(pair):
    """Whether any shard is on the device, and whether any is on the host."""
    shards = pair.optimizer._engine.reducer.shards
    return bool(shards._shards), bool(shards._host.flats)


def _cleared_by_all(stage, set_to_none):
    before, pair, seen = _races(), build(stage), set()
    with as_if_large(), graces(100):
        for _ in range(4):
            pair.backward(), pair.backward(), pair.clip(0.1), pair.step()
            pair.check_gradients()
            assert places(pair) == (True, False)
            pair.zero_grad(set_to_none=set_to_none)
            seen.add(places(pair))
        if not set_to_none:  # a step on zeros, which have no memory
            pair.step()
    pair.check()
    return seen, _races() - before


@STAGES
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_frees_them(ranks, stage, set_to_none):
    assert ranks.run(_cleared_by_all, stage, set_to_none) == [({(False, False)}, 0)] * 2


def _cleared_by_the_model():
    pair, seen = build(3), []
    pair.model.head.register_forward_hook(lambda *_: seen.append(places(pair)))
    with as_if_large(), graces(100):
        for _ in range(3):
            pair.backward(), pair.backward(), pair.step()
            pair.model.zero_grad(), pair.reference.zero_grad()
    pair.check()
    return seen


def test_at_stage_3_the_next_pass_frees_what_the_model_has_cleared(ranks):
    assert ranks.run(_cleared_by_the_model) == [[(False, False), (True, False)] * 3] * 2


def _read_after_the_other_has_cleared(stage):
    before, pair = _races(), build(stage)
    with as_if_large(), graces(0.05):
        for _ in range(3):
            pair.backward(), pair.clip(0.1), pair.step()
            if this_rank() == 1:
                pair.zero_grad()
                assert places(pair) == (False, True)
            dist.barrier()
            if this_rank() == 0:
                pair.check_gradients()
                pair.zero_grad()
        pair.train(2)
    return _races() - before


@STAGES
def test_a_rank_may_read_them_after_the_other_has_cleared_its_own(ranks, stage):
    assert ranks.run(_read_after_the_other_has_cleared, stage) == [0, 0]


def _only_one_calls_the_optimizer(stage):
    pair = build(stage)
    with as_if_large():
        for _ in range(3):
            pair.backward(), pair.step(), pair.reference.zero_grad()
            (pair.optimizer if this_rank() else pair.model).zero_grad()
    pair.check()


@STAGES
def test_zero_grad_is_not_collective(ranks, stage):
    ranks.run(_only_one_calls_the_optimizer, stage)


def _assigned_before_forward():
    pair = build(3)
    pair.train(2)
    with as_if_large():
        pair.zero_grad()
        for model, _ in pair.sides:
            model.head.bias.grad = torch.zeros_like(model.head.bias)
        pair.backward(), pair.check_gradients(), pair.step(), pair.zero_grad()
    pair.check()


def test_an_assigned_gradient_is_not_taken_for_cleared(ranks):
    ranks.run(_assigned_before_forward)


def _offloaded(stage, options):
    before, pair = _races(), build(stage, offload_gradients=True, **options)
    head = [model.head.weight for model, _ in pair.sides]
    for step in range(4):
        pair.zero_grad(set_to_none=step % 2 == 0)
        for _ in range(2):
            pair.backward()
            assert places(pair) == (False, True)
        pair.clip(0.1), pair.clip(0.01, "inf")
        for param in head:
            param.grad[0].add_(0.01)
        pair.optimizer.clip_grad_norm(None)
        assert places(pair) == (False, True)
        pair.step()
        assert places(pair) == (False, True)
        with graces(0.05):
            if this_rank() == step % 2:
                pair.check_gradients()
            dist.barrier()
    pair.check()
    assert_close(head[0].grad.clone(), head[1].grad)
    return _races() - before


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        (2, {}),
        (2, {"offload_optimizer": True, "shard_group_size": 1}),
        (3, {"offload_optimizer": True, "offload_parameters": True}),
    ],
    ids=str,
)
def test_offloaded_gradients_accumulate_and_are_clipped_written_and_read(ranks, stage, options):
    assert ranks.run(_offloaded, stage, options) == [0, 0]


def _under_ddp():
    model = torch.nn.Linear(4, 4).to(device())
    optimizer = shardwise.ShardedOptimizer(
        model.parameters(), torch.optim.SGD, lr=1, offload_gradients=True
    )
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    with pytest.raises(RuntimeError, match="offload_gradients needs stage 2"):
        optimizer.step()
    return wrapped is not None


def test_offload_gradients_is_refused_where_they_are_not_sharded(ranks):
    assert all(ranks.run(_under_ddp))
    for options in {"stage": 1}, {"reduce_in_step": True}:
        with pytest.raises(ValueError, match="offload_gradients needs stage 2 or 3"):
            shardwise.integration.Options(offload_gradients=True, **options)
