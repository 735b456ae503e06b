"""Peak resident memory, as Linux counts it, so that bytes outside tensors count too."""

import ctypes
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.checkpoint.runs import Run, optimizer_for
from tests.support.pool import Pool

_M_MMAP_THRESHOLD = -3
BUCKET_MB = 2


@pytest.fixture(scope="module")
def pool():
    """Ranks of their own, since the allocator is told to give freed memory back at once."""
    with Pool(2) as pool:
        yield pool


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_growth(action):
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    action()
    return resident("VmHWM") - before


def large_run(stage, dtype):
    """One tensor is nearly all of it, so a copy of a whole tensor or piece shows."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 64 << 10)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 2000), nn.Linear(2000, 3000)).to(dtype)
    options = {} if stage is None else {"bucket_cap_mb": BUCKET_MB}
    optimizer = optimizer_for(model.parameters(), stage, **options)
    return Run(model, optimizer, lambda model, *_: sum(p.sum() for p in model.parameters()))


def state_bytes(run):
    if not hasattr(run.optimizer, "memory_report"):
        return 2 * sum(param.nbytes for param in run.model.parameters())
    use = run.optimizer.memory_report().sharded
    return use.state + use.master_weights


def save_and_load(path, stage, dtype):
    small = Run.build(stage, dtype=dtype).train(range(1))
    small.save(path)  # imports are not what is measured
    small.load(path)
    run = large_run(stage, dtype).train(range(1))
    size = state_bytes(run)
    peaks = [peak_growth(lambda: run.save(path))]
    peaks.append(peak_growth(lambda: run.load(path)))
    fresh = large_run(stage, dtype)
    held = 0 if stage is None else state_bytes(fresh)
    peaks.append(peak_growth(lambda: fresh.load(path)) - (size - held))
    return [peak / size for peak in peaks]


@pytest.mark.parametrize(
    ("stage", "dtype"), [(2, torch.float32), (2, torch.bfloat16), (None, torch.float32)], ids=str
)
def test_a_save_or_load_needs_under_a_quarter_of_the_state(pool, tmp_path, stage, dtype):
    for shares in pool.run(save_and_load, tmp_path, stage, dtype):
        assert max(shares) < 0.25, shares


def consolidate():
    Run.build().train(range(1)).optimizer.consolidate_state_dict(to=0)
    run = large_run(2, torch.float32).train(range(1))
    return peak_growth(run.optimizer.consolidate_state_dict), state_bytes(run)


def test_consolidating_costs_other_ranks_at_most_a_bucket(pool):
    (gathered, size), (extra, _) = pool.run(consolidate)
    assert gathered > size  # the measurement sees what there is to see
    assert extra <= BUCKET_MB << 20
