"""The control messages of a steady step grow with log(hosts), and not with the model."""

from statistics import median
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from torch.optim import AdamW

import shardwise
from tests.null_gpu.models import WIDTH, Net, train
from tests.support import null_gpu

STEADY = range(3, 8)


def messages(stage, blocks, hosts):
    """What the busiest rank writes to sockets in a steady step, each rank being a host."""
    report = null_gpu.run(
        train, {"stage": stage}, depth=blocks, steps=STEADY.stop, ranks=hosts, hosts=hosts
    )
    return max(median(report.messages[str(step)][rank] for step in STEADY) for rank in range(hosts))


def test_4_times_the_hosts_send_at_most_2_and_a_half_times_the_messages():
    few, many = (messages(stage=2, blocks=2, hosts=hosts) for hosts in (4, 16))
    assert many <= 2.5 * few


def test_4_times_the_blocks_send_at_most_a_fifth_more_messages():
    few, many = (messages(stage=3, blocks=blocks, hosts=4) for blocks in (6, 24))
    assert many <= 1.2 * few


def sockets_and_store_reads(folder):
    """What this rank has opened, and how many keys it has read, to train and to save."""
    keys, before = set(), len(psutil.Process().net_connections("all"))

    def get(store, key):
        keys.add(key)
        return original(store, key)

    original = dist.Store.get
    with mock.patch.object(dist.Store, "get", get):
        model = Net(depth=2).cuda()
        optimizer = shardwise.ShardedOptimizer(model.parameters(), AdamW, stage=3, module=model)
        model(torch.ones(2, WIDTH, device="cuda")).backward()
        optimizer.step()
        shardwise.save_checkpoint(folder, extra={"step": 1}, async_save=True).result()
    return len(psutil.Process().net_connections("all")) - before, len(keys)


def test_sockets_and_reads_from_the_store_grow_no_faster(tmp_path):
    few, many = (
        null_gpu.run(sockets_and_store_reads, tmp_path / str(n), ranks=n, hosts=n).results
        for n in (4, 16)
    )
    for kind in range(2):
        assert 0 < max(each[kind] for each in many) <= 2.5 * max(each[kind] for each in few)
