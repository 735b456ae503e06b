"""CUDA tensors: one NCCL rank, two gloo ranks on one card, and an NCCL rank on each card."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

from shardwise._transport.base import TensorSource
from shardwise._transport.group import Group
from shardwise._transport.native import NativeTransport
from tests.core.pair import Pair
from tests.core.test_optimizers import Lamb
from tests.core.test_precision import run_scaler
from tests.support.pool import Pool
from tests.support.reference import make_model, square_loss, this_rank

pytestmark = pytest.mark.gpu


def use_own_card():
    torch.cuda.set_device(this_rank() % torch.cuda.device_count())


@pytest.fixture(scope="module", params=["nccl", "gloo"])
def cuda_pool(request):
    ranks = min(torch.cuda.device_count(), 3) if request.param == "nccl" else 2
    with Pool(ranks, request.param) as pool:
        yield pool


def run_training(optimizer_class, ddp):
    use_own_card()
    pair = Pair(optimizer_class, model=make_model().cuda(), ddp=ddp)
    pair.train(between=lambda: (pair.check_gradients(), pair.clip(0.1), pair.clip(0.01, "inf")))
    pair.check_gradients()
    pair.optimizer.consolidate_state_dict(to=-1)
    saved = copy.deepcopy(pair.optimizer.state_dict())
    torch.testing.assert_close(saved["state"], pair.plain.state_dict()["state"], check_device=False)
    pair.optimizer.load_state_dict(saved)
    pair.train()


@pytest.mark.parametrize("optimizer_class", [optim.SGD, optim.AdamW, Lamb])
@pytest.mark.parametrize("ddp", [None, {}], ids=["2", "ddp"])
def test_training(cuda_pool, optimizer_class, ddp):
    cuda_pool.run(run_training, optimizer_class, ddp)


def run_loss_scaling():
    use_own_card()
    run_scaler(None, True, float("inf"), "cuda")


def test_loss_scaling(cuda_pool):
    cuda_pool.run(run_loss_scaling)


def run_transport(equal_shards):
    """Directly, since on one rank the optimizer sends nothing."""
    use_own_card()
    size = dist.get_world_size()
    transport = NativeTransport(
        Group.resolve(None, torch.device("cuda", torch.cuda.current_device()))
    )
    bounds = range(0, 4 * size + 1, 4) if equal_shards else [0, *range(3, 3 + size)]
    whole = torch.arange(float(bounds[-1]), device="cuda")
    gathered = torch.zeros_like(whole)
    own = gathered[bounds[this_rank()] : bounds[this_rank() + 1]]
    transport.reduce_scatter(TensorSource(whole), bounds, lambda _, terms: own.copy_(*terms))
    transport.drain()
    transport.all_gather(gathered, bounds)
    transport.drain()
    assert torch.equal(gathered, whole * size)


@pytest.mark.parametrize("equal_shards", [True, False])
def test_native_transport(cuda_pool, equal_shards):
    cuda_pool.run(run_transport, equal_shards)


def run_host_syncs(layers):
    use_own_card()
    model = nn.Sequential(*(nn.Linear(7, 7) for _ in range(layers))).cuda()
    optimizer = Pair(optim.AdamW, model=model).optimizer
    for step in range(3):
        loss = square_loss(model, step, this_rank())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(warning.message) for warning in caught)


def test_host_syncs_do_not_grow_with_the_model():
    with Pool(min(torch.cuda.device_count(), 2), "nccl") as pool:
        assert pool.run(run_host_syncs, 2) == pool.run(run_host_syncs, 20)
