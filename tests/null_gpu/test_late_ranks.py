"""A rank holds no more gradients because another is late, or leaves some out."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise
from shardwise._comm.rendezvous import polls
from shardwise._grads.reducer import Reducer
from shardwise._unshard import server
from shardwise._utils import timeouts
from tests.support import null_gpu

WIDTH, DEPTH = 512, 32
MATRIX = WIDTH * WIDTH * 4


class Synced(torch.autograd.Function):
    @staticmethod
    def forward(context, x, waits):
        context.waits = waits
        dist.all_reduce(x.sum(0))
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(total := gradient.sum(0))
        if context.waits:  # as a layer of experts does, to learn how many tokens come
            total[0].item()
        return gradient - total, None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH))

    def forward(self, x, skipped, waits, on_gradient):
        for number, layer in enumerate(self.layers):
            x = Synced.apply(x if number == skipped else layer(x), waits)
            if number == DEPTH - 4:
                x.register_hook(on_gradient)
        return x.sum()


def be_asked_twice():
    """Stay late until the other rank has asked what keeps this one, and has then waited on."""
    with mock.patch.object(server, "own_status", side_effect=server.own_status) as asked:
        assert any(asked.call_count >= 2 for _ in polls(60))


def peaks(stage, oddity, waits=False):
    """The peak of each step's backward pass. Rank 1 is odd in the last."""
    with torch.device("cuda"):
        model, x = Net(), torch.ones(2, WIDTH, requires_grad=True)
    options = {"stage": stage, "module": model, "bucket_cap_mb": MATRIX / 2**20}
    optimizer = shardwise.ShardedOptimizer(model.parameters(), torch.optim.SGD, lr=1, **options)
    found = []
    for step in range(4):
        odd = oddity if step == 3 and dist.get_rank() == 1 else None
        skipped = {"no last layer": DEPTH - 1, "no middle layer": DEPTH - 8}.get(odd)
        late = odd == "late in backward"
        loss = model(x, skipped, waits, lambda _, late=late: be_asked_twice() if late else None)
        torch.cuda.reset_peak_memory_stats()
        if odd == "late for backward":
            be_asked_twice()
        loss.backward()
        found.append(torch.cuda.max_memory_allocated())
        optimizer.step()
        optimizer.zero_grad()
    return found


def run(stage, oddity, **options):
    with mock.patch.object(timeouts, "ASK", 0.1):
        return peaks(stage, oddity, **options)


@pytest.mark.parametrize(
    ("stage", "oddity"),
    [
        (2, "late for backward"),
        (2, "late in backward"),
        (3, "late for backward"),
        (2, "no last layer"),
        (2, "no middle layer"),
    ],
)
def test_memory_stays_bounded(stage, oddity):
    report = null_gpu.run(run, stage, oddity)
    report.assert_no_deadlock()
    for *_, steady, odd in report.results:
        assert odd <= steady + 2 * MATRIX


def held_at_once(stage):
    """The most gradients that ever waited to be sent."""
    counts, on_gradient = [], Reducer.on_gradient

    def count(reducer, *args):
        counts.append(len(reducer.unreduced))
        on_gradient(reducer, *args)

    with mock.patch.object(Reducer, "on_gradient", count):
        run(stage, None)
    assert len(counts) == 4 * DEPTH
    return max(counts)


@pytest.mark.parametrize("stage", [2, 3])
def test_gradients_leave_during_backward_among_the_models_collectives(stage):
    assert max(null_gpu.run(held_at_once, stage).results) <= DEPTH // 8


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("oddity", ["no last layer", "no middle layer"])
def test_a_host_that_waits_in_the_models_collective_is_not_waited_for(stage, oddity):
    null_gpu.run(run, stage, oddity, waits=True).assert_no_deadlock()
