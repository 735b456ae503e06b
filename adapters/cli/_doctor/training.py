"""The checks that train: each setting takes the same steps as DDP, and must give its result."""

import copy
import importlib
import math
import secrets
import shutil
import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import shardwise
from shardwise.integration import Ranks

from .findings import Findings, Row, listed, name_ranks
from .memory import PeakMemory

DDP, _FSDP2 = "DDP", "FSDP2"
_OFFLOAD = {"offload_optimizer": True, "offload_gradients": True}
# shardwise's options in each setting.
SETTINGS: dict[str, dict[str, Any]] = {
    "stage 1": {"stage": 1},
    "stage 2": {"stage": 2},
    "stage 2, offload": {"stage": 2, **_OFFLOAD},
    "stage 3": {"stage": 3},
    "stage 3, offload": {"stage": 3, **_OFFLOAD, "offload_parameters": True},
    _FSDP2: {},
}
_HAS_STAGE_3 = torch.__version__ >= "2.8"
_STEPS, _WARM_UP_STEPS = 8, 3
_LEARNING_RATE, _MAX_NORM = 1e-3, 0.1
# A share of the largest change that training makes to a weight, or of a gradient norm. Summing in
# another order gives about 1e-5, and one rank's lost gradient far more.
_TOLERANCE = 1e-3


class _Size(NamedTuple):
    """The model's dimensions, and the rows of a rank's batch."""

    blocks: int
    width: int
    rows: int


_SIZES = {"cpu": _Size(6, 256, 16), "cuda": _Size(6, 1024, 2048)}


class _Block(nn.Module):
    """A transformer's MLP. Attention is left out, since its CUDA kernels are not deterministic."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.down(nn.functional.gelu(self.up(self.norm(hidden))))
        return hidden + output


class _Job:
    """A copy of the model on this rank's device, with one setting's optimizer."""

    def __init__(self, setting: str, initial: nn.Module, device: torch.device) -> None:
        self.model, self._device = copy.deepcopy(initial).to(device), device
        self._forward: nn.Module = self.model
        self.norms: list[float] = []
        self.seconds: list[float] = []
        # With its usual eps, Adam would turn the rounding of a gradient near zero into a full step.
        # This one is the size of a typical element of the clipped gradient.
        eps = _MAX_NORM / math.sqrt(sum(param.numel() for param in initial.parameters()))
        adam: dict[str, Any] = {"lr": _LEARNING_RATE, "eps": eps}
        if setting in (DDP, "stage 1"):
            self._forward = DistributedDataParallel(self.model, gradient_as_bucket_view=True)
        elif setting == _FSDP2:
            _fully_shard(self.model, device)
        self.optimizer: torch.optim.Optimizer
        if setting in (DDP, _FSDP2):
            self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True, **adam)
        else:
            self.optimizer = shardwise.ShardedOptimizer(
                self.model.parameters(),
                torch.optim.AdamW,
                module=self.model,
                **SETTINGS[setting],
                **adam,
            )

    def train(self, batches: Iterable[Tensor]) -> None:
        """Take a step on each batch, and record its time and its gradient norm."""
        for batch in batches:
            inputs, targets = batch.to(self._device)
            self._synchronize()
            start = time.perf_counter()
            nn.functional.mse_loss(self._forward(inputs), targets).backward()
            norm = nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_NORM)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self._synchronize()
            self.seconds.append(time.perf_counter() - start)
            self.norms.append(float(_unsharded(norm)))

    def finish(self) -> list[Tensor]:
        """Close the optimizer, and return the full weights on the CPU. Collective."""
        with shardwise.full_parameters(self.model):
            weights = [_unsharded(p).detach().to("cpu", copy=True) for p in self.model.parameters()]
        if isinstance(self.optimizer, shardwise.ShardedOptimizer):
            self.optimizer.close()
        return weights

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def _fully_shard(model: nn.Module, device: torch.device) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)


def _unsharded(tensor: Any) -> Tensor:
    """Gather one of FSDP2's DTensors. Any other tensor is returned as it is."""
    full: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return full


def _largest_difference(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> Tensor:
    """Return the largest difference of any element, which is NaN if any element is."""
    return torch.stack([(a - b).abs().max() for a, b in zip(ours, theirs, strict=True)]).max()


class Comparison:
    """Trains with DDP at construction, and then compares settings with that. All is collective."""

    def __init__(self, ranks: Ranks, device: torch.device, findings: Findings) -> None:
        self._ranks, self._device, self._findings = ranks, device, findings
        # Before memory is measured, so that no setting is charged for code or cuBLAS's workspaces.
        for module in ("torch._dynamo", "torch.distributed.fsdp"):
            importlib.import_module(module)
        _Block(8).to(device)(torch.ones(8, 8, device=device)).sum().backward()
        torch.set_float32_matmul_precision("highest")  # TF32 would magnify rounding
        size = _SIZES[device.type]
        torch.manual_seed(0)
        self._initial = nn.Sequential(*(_Block(size.width) for _ in range(size.blocks)))
        self._initial_weights = [param.detach() for param in self._initial.parameters()]
        generator = torch.Generator().manual_seed(1 + ranks.rank)
        self._batches = torch.randn(_STEPS, 2, size.rows, size.width, generator=generator)

        job, self._ddp_seconds, peak = self._measure(DDP)
        self._ddp_weights, self._ddp_norms = job.finish(), torch.tensor(job.norms)
        self._largest_change = _largest_difference(self._ddp_weights, self._initial_weights)
        changes = ranks.gather(float(self._largest_change))
        count = sum(weight.numel() for weight in self._initial_weights)
        detail = f"the reference: {_STEPS} steps of AdamW on {count / 1e6:.1f}M parameters in fp32"
        row = Row(DDP, "ok", detail, self._ddp_seconds, peak)
        if broken := [rank for rank, change in enumerate(changes) if not 0 < change < math.inf]:
            detail = f"the weights stayed the same or are not finite on {name_ranks(broken)}"
            row = row._replace(result="FAILED", detail=detail)
        findings.add(row)

    def check_setting(self, setting: str) -> None:
        """Train in one of `SETTINGS`, and report its difference from DDP, its time and its peak."""
        if not _HAS_STAGE_3 and (setting == _FSDP2 or SETTINGS[setting]["stage"] == 3):
            self._findings.add(Row(setting, "skipped", "needs torch 2.8 or later"))
            return
        job, seconds, peak = self._measure(setting)
        note = f"{seconds / self._ddp_seconds:.2f}x DDP's time"
        row = self._compare(setting, job.finish(), job.norms, note)
        self._findings.add(row._replace(step_seconds=seconds, peak_bytes=peak))

    def check_checkpoint(self, folder: Path | None, scratch_folders: list[Path]) -> None:
        """Save half-way, resume in a new job at another stage, and compare the end with DDP's.

        The temporary folder goes into `scratch_folders`, for the watchdog to remove after a stall.
        """
        name = f"shardwise-doctor-{secrets.token_hex(8)}"
        scratch = self._ranks.broadcast((folder or Path.cwd()) / name)
        scratch_folders.append(scratch)
        if not (problem := self._make_shared(scratch)):
            row = self._save_and_resume(scratch / "checkpoint")
        else:
            advice = f"{problem}. Give --folder one that all hosts share"
            row = Row("checkpoint", "FAILED" if folder else "skipped", advice)
        self._findings.add(row)
        if self._ranks.rank == 0 and scratch.exists():
            shutil.rmtree(scratch)

    def _measure(self, setting: str) -> tuple[_Job, float, int | None]:
        """Train, and return the job with the slowest rank's median step and the largest peak."""
        memory = PeakMemory(self._device)
        job = _Job(setting, self._initial, self._device)
        job.train(self._batches)
        own = statistics.median(job.seconds[_WARM_UP_STEPS:]), memory.growth()
        seconds, peaks = zip(*self._ranks.gather(own), strict=True)
        return job, max(seconds), None if None in peaks else max(peaks)

    def _compare(self, check: str, weights: list[Tensor], norms: list[float], note: str) -> Row:
        """Compare every rank's weights with DDP's, and the norms, since clipping hides a scale."""
        own = (
            float(_largest_difference(weights, self._ddp_weights) / self._largest_change),
            float((torch.tensor(norms) / self._ddp_norms - 1).abs().max()),
        )
        differences = torch.tensor(self._ranks.gather(own))
        problems = []
        for what, column in zip(("weights", "gradient norms"), differences.T, strict=True):
            # Written so that NaN fails.
            if wrong := [rank for rank, each in enumerate(column) if not each <= _TOLERANCE]:
                problems.append(
                    f"the {what} differ from DDP's by {column.max():.1e} on {name_ranks(wrong)}"
                )
        if problems:
            return Row(check, "FAILED", f"{'; '.join(problems)} (the limit is {_TOLERANCE:.0e})")
        closeness = f"within {differences.max():.0e} of" if differences.any() else "equal to"
        return Row(check, "ok", f"{closeness} DDP's result; {note}")

    def _make_shared(self, scratch: Path) -> str:
        """Make the folder on rank 0 and write to it on all. Return what went wrong, if anything."""
        problem = ""
        if self._ranks.rank == 0:
            try:
                scratch.mkdir()
            except OSError as error:
                problem = f"rank 0 cannot write to {scratch.parent} ({error.strerror})"
        if problem := self._ranks.broadcast(problem):
            return problem
        try:
            (scratch / f"rank-{self._ranks.rank}").touch()
        except OSError as error:
            problem = str(error.strerror)
        errors = {rank: each for rank, each in enumerate(self._ranks.gather(problem)) if each}
        if not errors:
            return ""
        return (
            f"{scratch.parent} is not shared: {name_ranks(errors)} cannot write to a folder that "
            f"rank 0 made there ({listed(sorted(set(errors.values())))})"
        )

    def _save_and_resume(self, path: Path) -> Row:
        save, load = shardwise.save_checkpoint, shardwise.load_checkpoint  # they import slowly
        before, after = self._batches.chunk(2)
        first = _Job("stage 3" if _HAS_STAGE_3 else "stage 1", self._initial, self._device)
        first.train(before)
        start = time.perf_counter()
        save(path, model=first.model, optimizer=first.optimizer)
        note = f"saved in {time.perf_counter() - start:.2f} s"
        first.finish()
        second = _Job("stage 2", self._initial, self._device)
        start = time.perf_counter()
        load(path, model=second.model, optimizer=second.optimizer)
        note += f", loaded in {time.perf_counter() - start:.2f} s"
        second.train(after)
        return self._compare("checkpoint", second.finish(), first.norms + second.norms, note)
