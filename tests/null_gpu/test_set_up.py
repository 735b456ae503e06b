"""Communicators are made at construction and end with the job, and NCCL is all that is needed."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import AdamW

import shardwise
from shardwise._comm.group import ALL_TO_ALL_CHANNELS
from shardwise._utils import torch_private
from tests.null_gpu.models import WIDTH, Net, train
from tests.support import null_gpu


def train_and_end(options, ending):
    train(options, dtype=torch.bfloat16, depth=2, steps=2)
    null_gpu.begin_step("ending")
    if ending == "destroy":
        dist.destroy_process_group()
    else:
        dist.distributed_c10d._abort_process_group()


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"stage": 2}, "destroy"),
        ({"stage": 3}, "destroy"),
        ({"stage": 3, "shard_group_size": 2}, "destroy"),
        ({"stage": 2}, "abort"),
    ],
    ids=str,
)
def test_each_communicator_is_used_at_construction_and_in_training_and_ends(options, ending):
    report = null_gpu.run(train_and_end, options, ending, ranks=4, hosts=2)
    _, *ours = report.communicators
    assert len(ours) > 3
    for each in ours:
        assert each.step == "set-up" and sorted(each.closed_by) == sorted(each.ranks)
        at_first, later = ({c.kind for c in each.calls if c.step == s} for s in ("set-up", "1"))
        assert later <= at_first
        # At stage 3, gathers take one level. Its 16-bit gradients leave a host's to the all-to-all.
        assert later or (options == {"stage": 3} and each.size == 2)


def limits(dtype):
    with mock.patch.object(
        torch_private, "new_nccl_backend", wraps=torch_private.new_nccl_backend
    ) as made:
        train({"stage": 2}, dtype=dtype, depth=2, steps=1)
    return [call.args[-1] for call in made.call_args_list]


def test_only_a_communicator_with_few_channels_carries_an_all_to_all():
    report = null_gpu.run(limits, torch.bfloat16)
    assert report.results == [[None, ALL_TO_ALL_CHANNELS]] * 2
    _, main, bounded = ({call.kind for call in each.calls} for each in report.communicators)
    assert "all_gather" in main and main.isdisjoint(bounded)
    assert null_gpu.run(limits, torch.float32).results == [[None]] * 2


def follow_the_recipe(sets_device, options):
    if not sets_device:
        torch.cuda.set_device(0)
    with mock.patch.object(dist, "ProcessGroupGloo", side_effect=AssertionError("gloo")):
        with shardwise.init_sharded(**options):
            model = nn.Sequential(nn.Linear(WIDTH, 2048), nn.Linear(2048, WIDTH), Net(depth=2))
            model.register_buffer("mask", torch.ones(3))
        devices = {tensor.device.index for tensor in (*model.parameters(), *model.buffers())}
        optimizer = shardwise.ShardedOptimizer(model.parameters(), AdamW, stage=3, module=model)
        for step in range(2):
            null_gpu.begin_step(step)
            model(torch.ones(2, WIDTH, device=model.mask.device)).backward()
            optimizer.step()
    return devices == {int(os.environ["LOCAL_RANK"])}


@pytest.mark.parametrize(
    ("sets_device", "options"),
    [(True, {}), (False, {}), (True, {"offload_parameters": True})],
    ids=["set_device", "no set_device", "offloaded"],
)
def test_init_sharded_leaves_the_model_on_the_ranks_device(sets_device, options):
    report = null_gpu.run(follow_the_recipe, sets_device, options, races=True)
    assert report.results == [True, True] and report.races == []
    report.assert_no_deadlock()


def choose_a_device_afterwards():
    torch.cuda.set_device(0)
    del os.environ["LOCAL_RANK"]
    with shardwise.init_sharded():
        model = Net(depth=2)
    assert model.head.weight.is_cpu
    model.to(device := torch.device("cuda", 2 * dist.get_rank()))
    optimizer = shardwise.ShardedOptimizer(model.parameters(), AdamW, stage=3, module=model)
    model(torch.ones(2, WIDTH, device=device)).backward()
    optimizer.step()


def test_a_script_that_shows_no_device_may_still_choose_any():
    null_gpu.run(choose_a_device_afterwards, timeout=60).assert_no_deadlock()
