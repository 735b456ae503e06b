"""The shared-memory transport's use of the host."""

import os
import stat
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from shardwise._comm import cpu, network
from tests.core.pair import Pair
from tests.support.pool import Pool
from tests.support.reference import this_rank


def chosen(**options):
    pair = Pair(options={"process_group": dist.new_group(), **options}).train(1)
    return pair.optimizer._engine.router.transports[0].name


def run_with_free_space(megabytes):
    space = SimpleNamespace(f_bavail=megabytes, f_frsize=2**20)
    with mock.patch.object(os, "statvfs", lambda path: space):
        return chosen()


@pytest.mark.parametrize(("megabytes", "expected"), [(64, "shared_memory"), (6, "point_to_point")])
def test_it_is_chosen_where_there_is_room(pool, megabytes, expected):
    assert set(pool.run(run_with_free_space, megabytes)) == {expected}


def run_demanded():
    with mock.patch.object(network, "host_identity", lambda: 1 + this_rank()):
        with pytest.raises(RuntimeError, match="not one user's processes on one Linux host"):
            chosen(transport="shared_memory")
        return chosen()


def test_demanding_it_across_hosts_is_refused(pool2):
    assert pool2.run(run_demanded) == ["point_to_point"] * 2


def run_and_keep(directory):
    cpu.DIRECTORY = directory
    run_and_keep.pair = Pair().train(1)
    blocks = [
        descriptor.stat()
        for descriptor in Path("/proc/self/fd").iterdir()
        if descriptor.is_symlink() and os.readlink(descriptor).startswith(directory)
    ]
    return [(stat.S_IMODE(block.st_mode), block.st_nlink, block.st_size) for block in blocks]


def test_its_block_is_private_bounded_and_never_has_a_name(tmp_path):
    with Pool(2) as pool:
        for ((mode, names, size),) in pool.run(run_and_keep, str(tmp_path)):
            assert (mode, names) == (0o600, 0) and size <= 4 << 20
    # The pool ends its ranks with SIGKILL.
    assert not list(tmp_path.iterdir())
