"""Beside tensor and expert parallelism, training on a device gives one plain process's numbers."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardwise
from tests.accelerator.support import device
from tests.accelerator.test_results import races
from tests.null_gpu.models import AllToAll
from tests.support.reference import assert_close, reference_backward, square_loss


def on_the_device(function, *args):
    """A mesh puts its tensors on the current device."""
    before = races()
    torch.manual_seed(0)
    with torch.accelerator.device_index(device().index):
        function(*args)
    assert races() == before


def placed(tensor, mesh, placements):
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)


def train_and_compare(model, reference, replicas, optimizer_class, **options):
    plain = optimizer_class(reference.parameters())
    optimizer = shardwise.ShardedOptimizer(
        model.parameters(), optimizer_class, process_group=replicas, **options
    )
    for step in range(3):
        square_loss(model, step, replicas.get_local_rank()).backward()
        reference_backward(reference, step, ranks=replicas.size())
        norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, reference)]
        assert_close(norms[0].cpu(), norms[1])
        for each in optimizer, plain:
            each.step(), each.zero_grad()
    with torch.no_grad():
        for param, expected in zip(model.parameters(), reference.parameters(), strict=True):
            if isinstance(param, DTensor):  # simccl lacks the all-gather of `full_tensor`
                expected = placed(expected, param.device_mesh, param.placements).to_local()
                param = param.to_local()
            assert_close(param.cpu(), expected.cpu())


def run_tensor_parallel(optimizer_class, options):
    mesh = init_device_mesh(device().type, (1, 2), mesh_dim_names=("dp", "tp"))
    reference = nn.Sequential(nn.Linear(7, 10), nn.Tanh(), nn.Linear(10, 5), nn.Linear(5, 3))
    model, plan = copy.deepcopy(reference), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model.to(device()), mesh["tp"], plan, src_data_rank=None)
    train_and_compare(model, reference, mesh["dp"], optimizer_class, **options)


@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [(optim.AdamW, {}), (optim.AdamW, {"offload_optimizer": True}), (optim.Adafactor, {})],
    ids=["AdamW", "offloaded", "Adafactor"],
)
def test_tensor_parallelism(ranks, optimizer_class, options):
    ranks.run(on_the_device, run_tensor_parallel, optimizer_class, options)


class Experts(nn.Module):
    """Two experts, and every token goes to both."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 5, 5))

    def forward(self, x):
        if not isinstance(self.weight, DTensor):
            return (x @ self.weight).tanh().sum(0)
        tokens = AllToAll.apply(x.repeat(2, 1, 1))
        return AllToAll.apply((tokens @ self.weight.to_local()).tanh()).sum(0)


def run_experts(stage):
    mesh = init_device_mesh(device().type, (dist.get_world_size(),))
    reference = nn.Sequential(nn.Linear(7, 5), Experts(), nn.Linear(5, 3))
    model = copy.deepcopy(reference).to(device())
    model[1].weight = nn.Parameter(placed(model[1].weight, mesh, [Shard(0)]))
    train_and_compare(model, reference, mesh, optim.AdamW, stage=stage, module=model)


@pytest.mark.parametrize("stage", [2, 3], ids="stage{}".format)
def test_experts(ranks, stage):
    ranks.run(on_the_device, run_experts, stage)
