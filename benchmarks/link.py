"""One rank of an 8-GPU job, on one card: real kernels and memory, and a simulated link.

The process group (wire.cpp) acts as if the other ranks were copies of this one, on the same host.
Each collective occupies a stream of its own for as long as a ring would need on the link, plus 20
microseconds. So overlap, host stalls and bytes sent all show in the step time; the SMs that NCCL
would take do not. The weights that come out mean nothing. Steps run back to back, with no wait for
the device between them. Control messages and those on gloo take no time, and are not counted.

On a CPU only the counts mean something.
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
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import AdamW

from benchmarks import scale, systems
from benchmarks.models import GPT
from benchmarks.ranks import WARM_UP_ROUNDS
from benchmarks.systems import CLIP, DDP, DEEPSPEED_AT_3, FSDP2_AT_3, LR, OURS_AT_3, SYSTEMS, Step
from shardwise._comm.group import Group

RANKS = 8
# In GB/s: NVLink's bus bandwidth, and a 400 Gb network's.
LINKS = (350, 45)
COMPUTE = "compute alone"
_PATIENCE_SECONDS = 180
# The peers' buckets and limits that a shrunk job scales down; these are their defaults.
_DDP_BUCKET_MB = 25
_DEEPSPEED_ELEMENTS = {
    "allgather_bucket_size": 5e8,
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_max_live_parameters": 1e9,
    "stage3_max_reuse_distance": 1e9,
    "sub_group_size": 1e9,
}


@dataclass(frozen=True)
class Job:
    """In bf16 all systems keep fp32 masters but DDP and torch's ZeRO, which have none."""

    name: str
    precision: Literal["bf16", "autocast"]
    blocks: int
    width: int
    tokens_a_rank: int
    is_tied: bool = False
    is_for_stage_3: bool = False
    # Every dimension is divided by this, and every bucket by its square.
    shrink: int = 1

    @property
    def baseline(self) -> str:
        return FSDP2_AT_3 if self.is_for_stage_3 else DDP

    @property
    def systems(self) -> list[str]:
        return [COMPUTE, *systems.AT_STAGE_3] if self.is_for_stage_3 else list(_BUILDERS)


GPU_JOBS = (
    Job("1.4B", "bf16", blocks=24, width=2048, tokens_a_rank=8192),
    Job("124M", "autocast", blocks=12, width=768, tokens_a_rank=16384, is_tied=True),
    Job("6.9B", "bf16", blocks=32, width=4096, tokens_a_rank=4096, is_for_stage_3=True),
)
TINY = replace(GPU_JOBS[0], name="1.4B shrunk", tokens_a_rank=4, shrink=32)


@dataclass
class Result:
    """Of a steady step. All but the first two are measured on a GPU only."""

    collectives: int
    bytes_a_parameter: float
    host_waits: int = 0
    peak_bytes: int = 0
    # By link.
    seconds: dict[int, float] = field(default_factory=dict)


class _Model(GPT):
    """Autocast is inside it, so that every system's own loop serves."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.blocks, *(n // job.shrink for n in (job.width, 50304, 1024)))
        self.autocasts = job.precision == "autocast"
        nn.init.normal_(self.tokens.weight, std=0.02)
        if job.is_tied:
            self.head.weight = self.tokens.weight

    def forward(self, tokens: Tensor | None) -> Tensor:
        assert tokens is not None
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.autocasts):
            return super().forward(tokens)

    def batch(self, count: int) -> Tensor:
        length = min(count, self.positions.num_embeddings)
        return torch.randint(self.tokens.num_embeddings, (count // length, length + 1))


def _in_precision(model: nn.Module, job: Job) -> nn.Module:
    return model.bfloat16() if job.precision == "bf16" else model


def _compute(model: nn.Module, job: Job) -> Step:
    _in_precision(model, job)

    def step(batch: Tensor | None) -> Tensor:
        loss: Tensor = model(batch)
        loss.backward()
        model.zero_grad()
        return loss.detach()

    return step


def _as_usual(name: str, model: nn.Module, job: Job) -> Step:
    return SYSTEMS[name](_in_precision(model, job))


def _fsdp2(model: nn.Module, job: Job, reshards: bool = False) -> Step:
    """Its fp32 shards are the masters, so the model is not converted."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(next(model.parameters()).device.type, (RANKS,))
    policy = MixedPrecisionPolicy(torch.bfloat16 if job.precision == "bf16" else None)
    for module in (*getattr(model, "blocks", ()), model):
        fully_shard(module, mesh=mesh, reshard_after_forward=reshards, mp_policy=policy)
    return systems._loop(model, AdamW(model.parameters(), LR, fused=True))


def _deepspeed(model: nn.Module, job: Job, stage: int) -> Step:
    import deepspeed

    sizes = {"reduce_bucket_size": 5e7, **_DEEPSPEED_ELEMENTS}
    # DeepSpeed wants its gather bucket even.
    zero = {name: 2 * int(size / job.shrink**2 / 2) for name, size in sizes.items()}
    # Vectors stay whole, and they shrink only in one dimension.
    zero["stage3_param_persistence_threshold"] = 100_000 // job.shrink
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": CLIP,
        "bf16": {"enabled": job.precision == "bf16"},
        "torch_autocast": {"enabled": job.precision == "autocast", "dtype": "bfloat16"},
        "zero_optimization": {"stage": stage, "overlap_comm": True, **zero},
    }
    optimizer = AdamW(_in_precision(model, job).parameters(), LR, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(batch: Tensor | None) -> Tensor:
        loss: Tensor = engine(batch)
        engine.backward(loss)
        engine.step()
        if engine.skipped_steps:
            raise RuntimeError("DeepSpeed skipped an update, which would flatter it.")
        return loss.detach()

    return step


def _overlapping(model: nn.Module, job: Job) -> Step:
    return systems._shardwise(_in_precision(model, job), overlap_gather=True, module=model)


# FSDP2 and DeepSpeed are told the precision, so they are built here.
_BUILDERS: dict[str, Callable[[nn.Module, Job], Step]] = {
    COMPUTE: _compute,
    **{name: partial(_as_usual, name) for name in (DDP, systems.TORCH_ZERO)},
    "DeepSpeed stage 2": partial(_deepspeed, stage=2),
    "FSDP2, not resharding after forward": _fsdp2,
    **{name: partial(_as_usual, name) for name in (systems.OURS_UNDER_DDP, systems.OURS)},
    "shardwise, gather overlapped": _overlapping,
    DEEPSPEED_AT_3: partial(_deepspeed, stage=3),
    FSDP2_AT_3: partial(_fsdp2, reshards=True),
    OURS_AT_3: partial(_as_usual, OURS_AT_3),
}


def load_wire() -> Any:
    """Compiled the first time, into torch's cache of extensions."""
    from torch.utils import cpp_extension

    gpu = torch.version.cuda is not None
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
            extra_cflags=["-O1"] + ["-DWITH_CUDA"] * gpu,
            extra_ldflags=["-ltorch_cuda"] * gpu,
        )


def measure(device_type: str, job: Job, system: str) -> Result | None:
    """In a fresh process. None if that fails, as when the system runs out of memory."""
    load_wire()  # here, as compiling may outlast the patience
    # Forked from a server that has paid for the imports, and that must not start CUDA.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", "torch.utils.cpp_extension"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_main, args=(sender, device_type, job, system))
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


def _main(sender: Connection, device_type: str, job: Job, system: str) -> None:
    os.dup2(2, 1)  # peers log to standard output, which is for the tables
    # torch repeats these at each of DeepSpeed's collectives.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(RANKS), DS_ACCELERATOR=device_type)
    try:
        wire = load_wire()
        _join(wire, device_type)
        with ExitStack() as stack:
            if device_type == "cpu":
                _imitate_a_gpu(stack, job, system)
            sender.send(_measure(wire, device_type, job, system))
    except Exception:
        sys.excepthook(*sys.exc_info())
    os._exit(0)


def _join(wire: Any, device_type: str) -> None:
    """Every group that a system opens is then a wire: the link, or one that stands for gloo."""

    def backend(is_host: bool, store: Any, rank: int, ranks: int, *_: Any, **__: Any) -> Any:
        return wire.create(rank, ranks, is_host)

    def new_group(*args: Any, backend: str | None = None, **kwargs: Any) -> Any:
        return original(*args, backend="host_wire" if backend == "gloo" else None, **kwargs)

    dist.Backend.register_backend("wire", partial(backend, False), devices=[device_type])
    dist.Backend.register_backend("host_wire", partial(backend, True), devices=["cpu"])
    original = dist.new_group
    mock.patch.object(Group, "is_fake", True).start()  # there are no other hosts to connect to
    vars(dist).update(ProcessGroupGloo=partial(backend, True), new_group=new_group)
    dist.init_process_group("wire", store=dist.HashStore(), rank=0, world_size=RANKS)


def _imitate_a_gpu(stack: ExitStack, job: Job, system: str) -> None:
    torch.set_num_threads(1)
    wrap = partial(systems.DistributedDataParallel, bucket_cap_mb=_DDP_BUCKET_MB / job.shrink**2)
    stack.enter_context(mock.patch.object(systems, "DistributedDataParallel", wrap))
    if system.startswith(systems.OURS):
        stack.enter_context(scale.as_on_a_gpu(job.shrink))


def _measure(wire: Any, device_type: str, job: Job, system: str) -> Result:
    is_gpu = device_type == "cuda"
    cycles = _cycles_a_second() if is_gpu else 0
    with torch.device(device_type):
        model = _Model(job)
        batch = model.batch(job.tokens_a_rank)
    count = sum(param.numel() for param in model.parameters())
    step = partial(_BUILDERS[system](model, job), batch)
    for _ in range(WARM_UP_ROUNDS):
        step()
    wire.take_counts()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if is_gpu:
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.set_sync_debug_mode("warn")
        step()
        if is_gpu:
            torch.cuda.set_sync_debug_mode("default")
    sent, calls = wire.take_counts()
    result = Result(int(calls), sent / count)
    if is_gpu:
        result.peak_bytes = torch.cuda.max_memory_allocated()
        result.host_waits = sum("called a synchronizing" in str(each.message) for each in caught)
        for link in LINKS:
            wire.set_link(link * 1e9, cycles)
            result.seconds[link] = _seconds(step)
    return result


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
