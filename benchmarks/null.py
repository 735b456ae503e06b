"""Host time, peak memory and traffic on the null GPU, which needs torch's CUDA build and no card.

torch's CUDA dispatch, allocator, streams and NCCL process group are real, and no kernel runs; see
tests/support/null_gpu. So a step's time is the host's alone. A GPU idles if its kernels take less.
"""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import measure
from benchmarks.jobs import Job
from benchmarks.systems import DEEPSPEED_AT_3
from tests.support import null_gpu

RANKS_TO_TIME, RANKS_TO_COUNT, RANKS_OF_MESH = 2, 8, 4
# By then every system has recorded its order of gathers, and made its optimizer's state.
_WARM_UP_STEPS = 5
_STEADY = "steady"
_PATIENCE_SECONDS = 600
# DDP's defaults: its first bucket, and the others.
_DDP_BUCKET_BYTES = [2**20, 25 * 2**20]

null_gpu.preload(__name__, "torch.distributed.fsdp", "torch.distributed.optim")


@dataclass(frozen=True)
class Counts:
    """Of a steady step, each on the rank where it is largest."""

    peak_bytes: int
    # Calls of NCCL, small ones included, and what rings would send for them.
    collectives: int
    bytes_a_parameter: float
    host_waits: int


def times(job: Job, names: Sequence[str], rounds: int) -> dict[str, measure.Timing]:
    """With the systems' steps interleaved, and ratios to the first."""
    report = _run(_time_steps, job, names, rounds, ranks=RANKS_TO_TIME)
    return measure.timings(report.results, names)


def times_on_mesh(
    job: Job, names: Sequence[str], rounds: int
) -> tuple[dict[str, measure.Timing], dict[str, measure.Timing]]:
    """As `times`, and then in CPU time, which does not grow where ranks have to share a core."""
    results = _run(_time_steps, job, names, rounds, ranks=RANKS_OF_MESH).results
    return measure.timings(results, names), measure.timings(results, names, "cpu_seconds")


def counts(job: Job, name: str, size: int = RANKS_TO_COUNT) -> Counts:
    """In `size` fresh ranks."""
    report, ranks = _run(_steady_step, job, name, ranks=size), range(size)
    callers = [call.rank for call in report.calls if call.step == _STEADY]
    waiters = [wait.rank for wait in report.host_waits_in(_STEADY)]
    return Counts(
        max(report.peak_bytes),
        max(map(callers.count, ranks)),
        max(report.bytes_sent(rank, _STEADY) for rank in ranks) / report.results[0],
        max(map(waiters.count, ranks)),
    )


def _run(function: Any, *args: Any, ranks: int) -> null_gpu.Report:
    return null_gpu.run(function, *args, ranks=ranks, locations=False, timeout=_PATIENCE_SECONDS)


def _time_steps(job: Job, names: Sequence[str], rounds: int) -> object:
    device = _prepare(names)
    steps = {name: job.build(name, device)[0] for name in names}
    batch = job.batch(device)
    return measure.interleave(steps, lambda _: batch, rounds, _WARM_UP_STEPS, awaits_device=False)


def _steady_step(job: Job, name: str) -> int:
    device = _prepare([name])
    step, parameters = job.build(name, device)
    batch = job.batch(device)
    for number in range(_WARM_UP_STEPS):
        null_gpu.begin_step(number)
        step(batch)
    null_gpu.begin_step(_STEADY)
    torch.cuda.reset_peak_memory_stats()
    step(batch)
    return parameters


def _prepare(names: Sequence[str]) -> torch.device:
    """Spare the peers what they cannot do where every value is zero. No steady step does either."""
    os.dup2(2, 1)  # peers log to standard output, which is for the tables
    os.environ["DS_ACCELERATOR"] = "cuda"
    # torch repeats these at each of DeepSpeed's collectives.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    _give_ddp_its_final_buckets()
    if DEEPSPEED_AT_3 in names:
        # After its first step it compares the ranks' orders of modules, through the device.
        coordinator = "deepspeed.runtime.zero.partitioned_param_coordinator"
        mock.patch(f"{coordinator}.assert_ints_same_as_other_ranks").start()
    return torch.device("cuda", torch.cuda.current_device())


def _give_ddp_its_final_buckets() -> None:
    """DDP starts with one bucket, and on the null GPU cannot go on to its usual ones by itself."""
    assign = dist._compute_bucket_assignment_by_size

    def in_backward_order(params: list[Tensor], *_: Any) -> tuple[list[list[int]], list[int]]:
        buckets, limits = assign(params[::-1], _DDP_BUCKET_BYTES)
        # DDP reverses both lists.
        return [[len(params) - 1 - at for at in each] for each in buckets[::-1]], limits[::-1]

    mock.patch.object(dist, "_compute_bucket_assignment_by_size", in_backward_order).start()
