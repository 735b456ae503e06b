"""A model of four layers, as a pipeline over two ranks and as one plain process."""

import copy

import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.pipelining.schedules import PipelineScheduleSingle
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardwise
from tests.model_parallel.models import ADAM, WIDTH, Block, assert_same_weights

V_SHAPED = (pipelining.ScheduleZBVZeroBubble, pipelining.ScheduleDualPipeV)


class Layers(nn.ModuleDict):
    """Some of the layers, under the names that they have in the whole model."""

    def forward(self, x):
        for layer in self.values():
            x = layer(x)
        return x


def all_layers(seed=0):
    torch.manual_seed(seed)
    return Layers({str(number): Block(8) for number in range(4)}).double()


def batch(step, replica):
    seed = torch.Generator().manual_seed(100 * step + replica)
    return torch.randn(2, 8, WIDTH, generator=seed, dtype=torch.float64)


def grouped(model):
    named = list(model.named_parameters())
    return [
        {"params": [pair for pair in named if pair[1].dim() > 1]},
        {"params": [pair for pair in named if pair[1].dim() == 1], "weight_decay": 0.0},
    ]


def train_plain(model, optimizer, steps, replicas):
    norms = []
    for step in steps:
        for x, y in (batch(step, each) for each in range(replicas)):
            (nn.functional.mse_loss(model(x), y) / replicas).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()
        optimizer.zero_grad()
    return norms


class Pipelined:
    """This rank's stages. The optimizer is built before them."""

    def __init__(self, mesh, schedule=pipelining.Schedule1F1B, seed=0, **options):
        self.mesh, place = mesh, mesh["pp"].get_local_rank()
        if issubclass(schedule, PipelineScheduleSingle):
            count, own = 2, {place: (2 * place, 2 * place + 1)}
        else:
            count, own = (
                4,
                {n: (n,) for n in (place, 3 - place if schedule in V_SHAPED else place + 2)},
            )
        layers = all_layers(seed)
        self.model = Layers({str(n): layers[str(n)] for numbers in own.values() for n in numbers})
        if "tp" in mesh.mesh_dim_names:
            plan = {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
            parallelize_module(self.model, mesh["tp"], plan)
        options = {"module": self.model, "max_grad_norm": 0.1, **options, **ADAM}
        self.optimizer = shardwise.ShardedOptimizer(
            grouped(self.model), torch.optim.AdamW, process_group=mesh["dp"], **options
        )
        self.stages = [
            pipelining.PipelineStage(
                Layers({str(n): layers[str(n)] for n in numbers}),
                index,
                count,
                torch.device("cpu"),
                group=mesh["pp"].get_group(),
            )
            for index, numbers in own.items()
        ]
        given = self.stages[0] if count == 2 else self.stages
        self.schedule = schedule(given, 4, loss_fn=nn.functional.mse_loss)

    def backward(self, step):
        x, y = batch(step, self.mesh["dp"].get_local_rank())
        inputs = [x] if any(stage.is_first for stage in self.stages) else []
        self.schedule.step(*inputs, target=y if any(s.is_last for s in self.stages) else None)

    def train(self, steps):
        norms = []
        for step in steps:
            self.backward(step)
            self.optimizer.step()
            self.optimizer.zero_grad()
            norms.append(copy.copy(self.optimizer.grad_norm))
        return norms

    def assert_equals(self, reference):
        assert_same_weights(self.model, reference)


def plain():
    model = all_layers()
    return model, torch.optim.AdamW(grouped(model), **ADAM)
