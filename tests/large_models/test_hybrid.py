"""Sharding within groups of ranks, and replicating across them."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import shardwise
from shardwise._comm.channel import Channel
from tests.core.pair import Pair
from tests.large_models.support import Net, loss_with, no_lone_reads, stage_3
from tests.support.graces import graces
from tests.support.reference import assert_close, this_rank


def _pair(name, stage, **options):
    model = Net(depth=3)
    options = {"stage": stage, "module": model, **options}
    return Pair(
        getattr(torch.optim, name), model=model, ddp={} if stage == 1 else None, options=options
    )


def _train(name, stage, size):
    with no_lone_reads():
        pair = _pair(name, stage, shard_group_size=size)
        pair.train(2, between=lambda: pair.clip(0.5))
        pair.backward(), pair.backward()
        pair.clip(0.5, 3.0)
        pair.check_gradients()
        pair.step(), pair.check(), pair.check_state()
    pair.train(1)
    with graces(0.05):
        if this_rank() == 3:
            pair.check_gradients()
            assert_close(pair.optimizer.state_dict()["state"], pair.plain.state_dict()["state"])
            assert_close(pair.model.state_dict(), pair.reference.state_dict())
        dist.barrier()
    return pair.optimizer.memory_report().sharded.state


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_equals_the_reference(pool4, name, stage, size):
    held = pool4.run(_train, name, stage, size)
    assert held == held[:size] * (4 // size)


def _different_layers():
    with no_lone_reads():
        loss = loss_with(layers=lambda step, rank: range(rank, (step + rank) % 5))
        stage_3(loss=loss, options={"shard_group_size": 2}).train(5)


def test_groups_that_run_different_layers(pool4):
    pool4.run(_different_layers)


def _mesh(ranks, stage):
    pair = _pair("AdamW", stage, process_group=DeviceMesh("cpu", ranks)).train()
    return pair.optimizer._engine.router.holders


@pytest.mark.parametrize("stage", [2, 3])
def test_a_mesh_is_read_as_fsdp2_reads_it(pool4, stage):
    assert pool4.run(_mesh, [[0, 2], [1, 3]], stage) == [[0, 2], [1, 3], [0, 2], [1, 3]]
    assert pool4.run(_mesh, [0, 1, 2, 3], stage) == [[0, 1, 2, 3]] * 4


def _crossing(stage):
    pair = _pair("AdamW", stage, shard_group_size=2, bucket_cap_mb=1).train(1)
    across, sent = pair.optimizer._engine.router._to_replicas._channel, []
    with mock.patch.object(
        across,
        "all_reduce",
        lambda t, op: sent.append(t.numel()) or Channel.all_reduce(across, t, op),
    ):
        pair.train(1)
    return sum(sent) / sum(param.numel() for param in pair.model.parameters())


@pytest.mark.parametrize("stage", [2, 3])
def test_only_a_shard_of_the_gradients_crosses_between_groups(pool4, stage):
    assert all(0.5 <= share < 0.56 for share in pool4.run(_crossing, stage))


def _refusals():
    with pytest.raises(ValueError, match="shard_group_size=3 does not divide the 4 ranks"):
        _pair("SGD", 2, shard_group_size=3)
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]])
    with pytest.raises(ValueError, match="the mesh shards over 2 ranks"):
        _pair("SGD", 2, shard_group_size=4, process_group=mesh)
    with pytest.raises(ValueError, match="takes every rank of the job"):
        _pair("SGD", 2, shard_group_size=1, process_group=mesh.get_group(1))
    with pytest.raises(ValueError, match=r"has shape \(1, 2, 2\)"):
        shardwise.shard_parameters(Net(), process_group=DeviceMesh("cpu", [[[0, 1], [2, 3]]]))


def test_refusals(pool4):
    pool4.run(_refusals)
