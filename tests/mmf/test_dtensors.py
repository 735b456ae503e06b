"""`build_optimizer` and `clip_gradients` for a model with tensor parallelism."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from shardwise.adapters.mmf import build_optimizer, clip_gradients
from tests.support.reference import assert_close, reference_backward, square_loss

SGD = {"lr": 0.1, "momentum": 0.9}


def config_of(**sharding):
    optimizer = {"type": "SGD", "params": SGD, "enable_state_sharding": True, "sharding": sharding}
    return {"optimizer": optimizer, "training": {"clip_gradients": True, "max_grad_l2_norm": 0.1}}


def trains_or_refuses():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    group = mesh["dp"].get_group()
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 5), nn.Linear(5, 3))

    def parallelized():
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return parallelize_module(copy.deepcopy(reference), mesh["tp"], plan)

    with pytest.raises(ValueError, match=r'process_group=mesh\["dp"\]'):
        build_optimizer(parallelized(), config_of())
    older = copy.deepcopy(reference)
    older._tp_size = 2  # as from an older transformers, whose pieces are plain tensors
    with pytest.raises(ValueError, match=r"transformers 5\.27 or later"):
        build_optimizer(older, config_of())

    model, config = parallelized(), config_of(process_group=group)
    optimizers = build_optimizer(model, config), torch.optim.SGD(reference.parameters(), **SGD)
    for step in range(2):
        square_loss(model, step, dist.get_rank(group)).backward()
        reference_backward(reference, step, ranks=2)
        norm = clip_gradients(model, optimizers[0], step, None, config)
        assert_close(norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    weights = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    assert_close(weights, list(reference.parameters()))


def test_it_needs_the_data_parallel_group(pool4):
    pool4.run(trains_or_refuses)
