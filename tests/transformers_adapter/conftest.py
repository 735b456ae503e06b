import os

import pytest
import torch.distributed as dist

from tests.support import forks
from tests.support.pool import Pool


def act_as_launched():
    """Accelerate finds the ranks in torchrun's variables, and then uses the existing group."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")


class LaunchedPool(Pool):
    """Pools of their own, since those variables and Accelerate's state outlast a test."""

    def run(self, function, *args, **kwargs):
        super().run(act_as_launched)
        return super().run(function, *args, **kwargs)


@pytest.fixture(scope="package")
def two():
    with LaunchedPool(2, server=forks.ACCELERATE) as pool:
        yield pool


@pytest.fixture(scope="package")
def three():
    with LaunchedPool(3, server=forks.ACCELERATE) as pool:
        yield pool


@pytest.fixture(scope="package")
def four():
    with LaunchedPool(4, server=forks.ACCELERATE) as pool:
        yield pool
