"""GPTs at the sizes that GPUs train, and each system set up for one at its best."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks import meshes, systems
from benchmarks.models import GPT
from benchmarks.systems import SYSTEMS, Step

COMPUTE, OURS_OVERLAPPED = "compute alone", "shardwise, module= given"
FSDP2_WITH_POLICY = "FSDP2, stage 3, bf16 policy"
OURS_NOT_RESHARDING = "shardwise, stage 3, not resharding"
OURS_OFFLOADED = "shardwise, stage 3, state and weights offloaded"
OURS_ALL_OFFLOADED = "shardwise, stage 3, gradients offloaded too"
# With tensor parallelism. FSDP2's "ZeRO-2" does not reshard after forward, and its default does.
TP_COMPUTE, TP_OURS = "tensor parallelism alone", "shardwise, tensor parallel"
TP_FSDP2, TP_FSDP2_RESHARDING = "FSDP2, tensor parallel, ZeRO-2", "FSDP2, tensor parallel, default"
TP_FSDP2_WITH_POLICY = f"{TP_FSDP2}, bf16 policy"
TP_FSDP2_RESHARDING_WITH_POLICY = f"{TP_FSDP2_RESHARDING}, bf16 policy"
_VOCABULARY, _POSITIONS = 50304, 1024


@dataclass(frozen=True)
class Job:
    """In bf16 all systems keep fp32 masters but DDP and torch's ZeRO, which have none.

    With autocast the weights are fp32.
    """

    size: str
    precision: Literal["bf16", "autocast"]
    blocks: int
    width: int
    tokens_a_rank: int
    is_tied: bool = False

    def __str__(self) -> str:
        return f"{self.size}, {self.precision}"

    def batch(self, device: torch.device) -> Tensor:
        shape = (self.tokens_a_rank // _POSITIONS, _POSITIONS + 1)
        return torch.randint(_VOCABULARY, shape, device=device)

    def build(self, system: str, device: torch.device) -> tuple[Step, int]:
        """The system's step on a new model, and the model's number of parameters."""
        with device:
            model = _Model(self)
        count = sum(param.numel() for param in model.parameters())
        return _BUILDERS[system](model, self), count


SMALL = Job("124M", "autocast", blocks=12, width=768, tokens_a_rank=16384, is_tied=True)
MEDIUM = Job("1.4B", "bf16", blocks=24, width=2048, tokens_a_rank=8192)
MEDIUM_WITH_AUTOCAST = replace(MEDIUM, precision="autocast")
LARGE = Job("6.9B", "bf16", blocks=32, width=4096, tokens_a_rank=4096)


class _Model(GPT):
    def __init__(self, job: Job) -> None:
        super().__init__(job.blocks, job.width, _VOCABULARY, _POSITIONS)
        self.autocasts = job.precision == "autocast"
        nn.init.normal_(self.tokens.weight, std=0.02)
        if job.is_tied:
            self.head.weight = self.tokens.weight

    def __call__(self, tokens: Tensor) -> Any:
        """Autocast is here so that every system's own loop serves, and its hooks see it."""
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.autocasts):
            return super().__call__(tokens)


def _in_precision(model: GPT, job: Job) -> GPT:
    return model.bfloat16() if job.precision == "bf16" else model


def _compute(model: GPT, job: Job) -> Step:
    return systems.forward_and_backward(_in_precision(model, job))


def _as_usual(name: str, model: GPT, job: Job, **options: Any) -> Step:
    return SYSTEMS[name](_in_precision(model, job), **options)


def _fsdp2(name: str, model: GPT, job: Job, has_policy: bool = False) -> Step:
    """Its fp32 shards are the masters, so the model is not converted."""
    is_bf16 = has_policy or job.precision == "bf16"
    return SYSTEMS[name](model, dtype=torch.bfloat16 if is_bf16 else None)


def _tp_fsdp2(model: GPT, job: Job, reshards: bool | None, has_policy: bool = False) -> Step:
    is_bf16 = has_policy or job.precision == "bf16"
    return meshes.fsdp2(model, torch.bfloat16 if is_bf16 else None, reshards)


def _deepspeed(name: str, model: GPT, job: Job) -> Step:
    return SYSTEMS[name](
        _in_precision(model, job),
        zero={"overlap_comm": True, "reduce_bucket_size": 50_000_000},
        bf16={"enabled": job.precision == "bf16"},
        torch_autocast={"enabled": job.precision == "autocast", "dtype": "bfloat16"},
    )


def _overlapping(model: GPT, job: Job) -> Step:
    # A group of its own: the optimizers of one group share their sync points.
    return _as_usual(systems.OURS, model, job, module=model, process_group=dist.new_group())


_at_3 = partial(_as_usual, systems.OURS_AT_3)
_offloaded = partial(_at_3, offload_optimizer=True, offload_parameters=True)
_BUILDERS: dict[str, Callable[[GPT, Job], Step]] = {
    **{name: partial(_as_usual, name) for name in SYSTEMS},
    # FSDP2 and DeepSpeed are told the precision.
    **{name: partial(_fsdp2, name) for name in (systems.FSDP2, systems.FSDP2_AT_3)},
    **{name: partial(_deepspeed, name) for name in (systems.DEEPSPEED, systems.DEEPSPEED_AT_3)},
    COMPUTE: _compute,
    FSDP2_WITH_POLICY: partial(_fsdp2, systems.FSDP2_AT_3, has_policy=True),
    OURS_OVERLAPPED: _overlapping,
    OURS_NOT_RESHARDING: partial(_at_3, reshard_after_forward=False),
    OURS_OFFLOADED: _offloaded,
    OURS_ALL_OFFLOADED: partial(_offloaded, offload_gradients=True),
    TP_COMPUTE: lambda model, job: meshes.alone(_in_precision(model, job)),
    TP_OURS: lambda model, job: meshes.shardwise(_in_precision(model, job)),
    TP_FSDP2: partial(_tp_fsdp2, reshards=False),
    TP_FSDP2_RESHARDING: partial(_tp_fsdp2, reshards=None),
    TP_FSDP2_WITH_POLICY: partial(_tp_fsdp2, reshards=False, has_policy=True),
    TP_FSDP2_RESHARDING_WITH_POLICY: partial(_tp_fsdp2, reshards=None, has_policy=True),
}
