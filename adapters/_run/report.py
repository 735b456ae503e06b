"""The line in which rank 0 says what was sharded, in a job under `shardwise run`."""

import functools
import sys

import torch.distributed as dist

from shardwise import MemoryReport, ShardedOptimizer
from shardwise.integration import format_bytes, on_sharding

from . import watcher


def start() -> None:
    on_sharding(_report)


def _report(subject: object) -> None:
    if not isinstance(subject, ShardedOptimizer):
        watcher().tell("weights")
        return
    watcher().tell("step")
    if not dist.is_initialized() or dist.get_rank() == 0:
        _say_once(_describe(subject.memory_report()))


def _describe(report: MemoryReport) -> str:
    held, unsharded = format_bytes(report.sharded.total), format_bytes(report.unsharded.total)
    offloaded = f", and {format_bytes(report.host.total)} on the host" if report.host.total else ""
    what = f"{held} of weights, gradients and optimizer state{offloaded}"
    if report.ranks == 1:
        return f"Nothing was sharded, as the optimizer has one rank. It holds {what}."
    return (
        f"Sharded at stage {report.stage} over {report.ranks} ranks. A rank holds {what}, "
        f"against {unsharded} unsharded."
    )


@functools.cache
def _say_once(line: str) -> None:
    # Not through `logging`, which programs configure or turn off for ends of their own.
    # By the first step there is often a progress bar on the line.
    print(f"\nshardwise: {line}", file=sys.stderr, flush=True)
