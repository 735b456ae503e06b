"""The peak of resident memory, in a fresh process."""

import sys
from pathlib import Path

import pytest
import torch

from shardwise.adapters.bagua import fuse_optimizer
from tests.support.pool import Pool

MODEL_BYTES = 96 << 20


def resident(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def rise_during(action):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    action()
    return (resident("VmHWM") - before) / MODEL_BYTES


def rises(elements, has_state):
    params = [torch.ones(elements, requires_grad=True) for _ in range(MODEL_BYTES // 4 // elements)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = torch.optim.AdamW(params) if has_state else torch.optim.SGD(params)
    optimizer.step()
    flattening = rise_during(lambda: fuse_optimizer(optimizer))
    return flattening, rise_during(lambda: [optimizer.fuse_step() for _ in range(2)])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("elements", [1 << 14, 1 << 16, 1 << 20])
@pytest.mark.parametrize("has_state", [False, True])
def test_flattening_holds_no_second_copy_of_what_it_moves(elements, has_state):
    with Pool(1) as pool:
        ((flattening, stepping),) = pool.run(rises, elements, has_state)
    print(f"{elements}, {has_state}: flattening {flattening:.2f}, stepping {stepping:.2f} models")
    moved = 3 if has_state else 1  # Adam's two moments move too
    assert flattening < 0.3 * moved
    assert stepping < 0.3
