"""One rank of an 8-GPU job, on one card: real kernels and memory, and a simulated link.

The process group (wire.cpp) acts as if the other ranks were copies of this one, on the same host.
Each collective occupies a stream of its own for as long as a ring would need on the link, plus 20
microseconds. So overlap, host stalls and bytes sent all show in the step time; the SMs that NCCL
would take do not. The weights that come out mean nothing. Steps run back to back, with no wait for
the device between them. Control messages and those on gloo take no time, and are not counted.
"""

import multiprocessing
import os
import shutil
import statistics
import sys
import sysconfig
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.jobs import Job
from benchmarks.ranks import WARM_UP_ROUNDS
from shardwise._comm.group import Group

RANKS = 8
# In GB/s: NVLink's bus bandwidth, and a 400 Gb network's.
LINKS = (350, 45)
_PATIENCE_SECONDS = 180


@dataclass(frozen=True)
class Result:
    """Of a steady step."""

    collectives: int
    bytes_a_parameter: float
    host_waits: int
    peak_bytes: int
    # By link.
    seconds: dict[int, float]


def load_wire() -> Any:
    """Compiled the first time, into torch's cache of extensions."""
    from torch.utils import cpp_extension

    # ninja lies beside the interpreter, whose environment need not be activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    for program, remedy in (
        ("ninja", "install the dev extra, or ninja alone"),
        (cpp_extension.get_cxx_compiler(), "install a C++ compiler, or name one in CXX"),
    ):
        if shutil.which(program.split()[0], path=path) is None:
            raise SystemExit(f"The simulated link needs {program}: {remedy}.")
    with mock.patch.dict(os.environ, PATH=path):
        return cpp_extension.load(
            "shardwise_wire",
            [str(Path(__file__).with_name("wire.cpp"))],
            extra_cflags=["-O1"],
            extra_ldflags=["-ltorch_cuda"],
        )


def measure(job: Job, system: str) -> Result | None:
    """In a fresh process. None if that fails, as when the system runs out of memory."""
    load_wire()  # here, as compiling may outlast the patience
    # Forked from a server that has paid for the imports, and that must not start CUDA.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", "torch.utils.cpp_extension"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_main, args=(sender, job, system))
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        process.start()
    sender.close()
    try:
        if receiver.poll(_PATIENCE_SECONDS):
            return receiver.recv()
        print(f"{system} did not finish in {_PATIENCE_SECONDS} s.", file=sys.stderr)
    except EOFError:
        print(f"{system} failed.", file=sys.stderr)
    finally:
        process.kill()  # the thread that waits for other ranks' requests never ends
        process.join()
    return None


def _main(sender: Connection, job: Job, system: str) -> None:
    os.dup2(2, 1)  # peers log to standard output, which is for the tables
    # torch repeats these at each of DeepSpeed's collectives.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(RANKS), DS_ACCELERATOR="cuda")
    try:
        wire = load_wire()
        _join(wire)
        sender.send(_measure(wire, job, system))
    except Exception:
        sys.excepthook(*sys.exc_info())
    os._exit(0)


def _join(wire: Any) -> None:
    """Every group that a system opens is then a wire: the link, or one that stands for gloo."""

    def backend(is_host: bool, store: Any, rank: int, ranks: int, *_: Any, **__: Any) -> Any:
        return wire.create(rank, ranks, is_host)

    def new_group(*args: Any, backend: str | None = None, **kwargs: Any) -> Any:
        return original(*args, backend="host_wire" if backend == "gloo" else None, **kwargs)

    dist.Backend.register_backend("wire", partial(backend, False), devices=["cuda"])
    dist.Backend.register_backend("host_wire", partial(backend, True), devices=["cpu"])
    original = dist.new_group
    mock.patch.object(Group, "is_fake", True).start()  # there are no other hosts to connect to
    vars(dist).update(ProcessGroupGloo=partial(backend, True), new_group=new_group)
    dist.init_process_group("wire", store=dist.HashStore(), rank=0, world_size=RANKS)


def _measure(wire: Any, job: Job, system: str) -> Result:
    cycles, device = _cycles_a_second(), torch.device("cuda")
    train, count = job.build(system, device)
    step = partial(train, job.batch(device))
    for _ in range(WARM_UP_ROUNDS):
        step()
    wire.take_counts()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_sync_debug_mode("warn")
        step()
        torch.cuda.set_sync_debug_mode("default")
    sent, calls = wire.take_counts()
    peak, seconds = torch.cuda.max_memory_allocated(), {}
    waits = sum("called a synchronizing" in str(each.message) for each in caught)
    for link in LINKS:
        wire.set_link(link * 1e9, cycles)
        seconds[link] = _seconds(step)
    return Result(int(calls), sent / count, waits, peak, seconds)


def _cycles_a_second() -> float:
    """The wire waits in cycles. The first round loads the kernel."""
    for _ in range(2):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        torch.cuda._sleep(10**8)
        stop.record()
        stop.synchronize()
    return 1e11 / start.elapsed_time(stop)


def _seconds(step: Callable[[], Tensor]) -> float:
    seconds = []
    for _ in range(3):
        step()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(4):
            step()
        torch.cuda.synchronize()
        seconds.append((time.perf_counter() - start) / 4)
    return statistics.median(seconds)
