"""Stands in for `import deepspeed` at ZeRO stages 0 to 3; docs/deepspeed.md describes it."""

from typing import TYPE_CHECKING

from . import accelerator, checkpoint, comm, launcher, ops, runtime, utils, zero
from ._config import DeepSpeedConfigError
from ._initialize import add_config_arguments, initialize
from ._install import install
from .accelerator import get_accelerator
from .comm import init_distributed
from .runtime.engine import DeepSpeedEngine

__all__ = [
    "DeepSpeedConfigError",
    "DeepSpeedEngine",
    "accelerator",
    "add_config_arguments",
    "checkpoint",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "install",
    "launcher",
    "ops",
    "runtime",
    "utils",
    "zero",
]

# The release whose behaviour this follows, for scripts that compare versions.
__version__ = "0.20.3"

_LEFT_OUT = {
    "checkpointing": "Use torch.utils.checkpoint.",
    "tp_model_init": 'Tensor parallelism is not supported: remove "tensor_parallel".',
    **dict.fromkeys(
        ["PipelineModule", "pipe", "moe", "init_inference", "compression"],
        "It covers data-parallel training at ZeRO stages 0 to 3; use DeepSpeed for the rest.",
    ),
}

if not TYPE_CHECKING:

    def __getattr__(name):
        way_out = _LEFT_OUT.get(name, "")
        raise AttributeError(f"shardwise's DeepSpeed adapter has no {name!r}. {way_out}".rstrip())
