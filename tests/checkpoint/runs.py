"""Small training runs to save and load."""

import copy
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwise
from tests.support.reference import (
    make_model,
    reference_backward,
    square_loss,
    this_rank,
    world_size,
)


@dataclass
class Run:
    """`stage` is 1, 2, or None for the plain optimizer. All but stage 2 run under DDP."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: object = square_loss

    @classmethod
    def build(cls, stage=2, seed=0, dtype=torch.float32, kind=torch.optim.AdamW, **options):
        model = make_model(seed).to(dtype)
        if stage != 2 and world_size() > 1:
            model = DistributedDataParallel(model)
        return cls(model, optimizer_for(model.parameters(), stage, kind, **options))

    def train(self, steps):
        for step in steps:
            self.loss(self.model, step, this_rank()).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def follow(self, steps, ranks):
        """In one process, do what that many ranks do."""
        for step in steps:
            reference_backward(self.model, step, self.loss, ranks)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def save(self, path, **options):
        return shardwise.save_checkpoint(
            path, model=self.model, optimizer=self.optimizer, **options
        )

    def load(self, path, **options):
        return shardwise.load_checkpoint(
            path, model=self.model, optimizer=self.optimizer, **options
        )

    def weights(self):
        return [param.detach().clone() for param in self.model.parameters()]

    def snapshot(self):
        """This rank's weights, state and rates."""
        params = [param for group in self.optimizer.param_groups for param in group["params"]]
        state = [copy.deepcopy(dict(self.optimizer.state.get(param, {}))) for param in params]
        return self.weights(), state, [group["lr"] for group in self.optimizer.param_groups]


def optimizer_for(params, stage, kind=torch.optim.AdamW, lr=0.01, **options):
    if stage is None:
        return kind(params, lr=lr, **options)
    return shardwise.ShardedOptimizer(params, kind, stage=stage, lr=lr, **options)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def data_file(path, rank=0):
    [file] = path.glob(f"save-*/rank-{rank}.distcp")
    return file


def flip_byte(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)


class Tagger(nn.Module):
    """Tied weights, a frozen layer and BatchNorm."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.frozen = nn.Linear(7, 5).requires_grad_(False)
        self.first = nn.Linear(5, 5)
        self.norm = nn.BatchNorm1d(5)
        self.tied = nn.Linear(5, 5, bias=False)
        self.tied.weight = self.first.weight

    def forward(self, inputs):
        return self.tied(self.norm(self.first(self.frozen(inputs)).tanh()))
