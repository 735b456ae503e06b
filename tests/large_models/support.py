"""Models with blocks, and a sharded one beside the reference."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

from shardwise._stage3 import gather
from shardwise.integration import is_sharded
from tests.core.pair import Pair
from tests.support.graces import graces
from tests.support.reference import batch

# About the size of a block.
FEW_BUCKETS = 6e-4


class Block(nn.Module):
    def __init__(self, width=7):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, 11),
            nn.Linear(11, width),
        )

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self, depth=4, block=Block, seed=0):
        super().__init__()
        if seed is not None:
            torch.manual_seed(seed)
        self.first = nn.Linear(7, 7)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(7, 3)

    def forward(self, x, layers=None, call=lambda block, x: block(x)):
        x = self.first(x)
        for number in range(len(self.blocks)) if layers is None else layers:
            x = call(self.blocks[number], x)
        return self.head(x)


def loss_with(**arguments):
    """Each argument of the model is a function of the step and the rank."""

    def loss(model, step, rank):
        first = next(model.parameters())
        given = {name: choose(step, rank) for name, choose in arguments.items()}
        output = model(batch(step, rank).to(first.device, first.dtype), **given)
        return (output - 1).float().square().mean()

    return loss


def stage_3(optimizer_class=torch.optim.SGD, *, model=None, options=None, **kwargs):
    model = Net() if model is None else model
    options = {"stage": 3, "module": model, **(options or {})}
    return Pair(optimizer_class, model=model, options=options, **kwargs)


def small_stage_3(optimizer_class=torch.optim.SGD, *, model=None, **kwargs):
    """For a test with many cases: a first, a middle and a last block, in a few buckets."""
    model = Net(depth=3) if model is None else model
    return stage_3(optimizer_class, model=model, options={"bucket_cap_mb": FEW_BUCKETS}, **kwargs)


@contextmanager
def no_lone_reads():
    """Every gather inside must be served at a vote, however slow a rank is."""
    refuse = AssertionError("a rank read alone")
    with (
        graces(100),
        mock.patch.object(gather.Gatherer, "_read_remotely", side_effect=refuse),
    ):
        yield


def whole_weights(model):
    """The names of the matrices that take their full memory on this rank just now."""
    with torch._C.DisableTorchFunctionSubclass():
        return [
            name
            for name, param in model.named_parameters()
            if param.dim() > 1
            and (
                not is_sharded(param)
                or any(param.stride())
                or param.sharded_weight.full_copy is not None
            )
        ]
