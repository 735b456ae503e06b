"""Stands in for `import deepspeed` at ZeRO stages 0 to 3; docs/deepspeed.md describes it."""

from typing import TYPE_CHECKING

from . import accelerator, comm, ops, runtime, utils, zero
from ._config import DeepSpeedConfigError
from ._engine import DeepSpeedEngine
from ._initialize import add_config_arguments, initialize
from .accelerator import get_accelerator
from .comm import init_distributed

__all__ = [
    "DeepSpeedConfigError",
    "DeepSpeedEngine",
    "accelerator",
    "add_config_arguments",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "ops",
    "runtime",
    "utils",
    "zero",
]

# The release whose behaviour this follows, for scripts that compare versions.
__version__ = "0.20.3"

_LEFT_OUT = {
    "checkpointing": "Use torch.utils.checkpoint.",
    **dict.fromkeys(
        ["PipelineModule", "pipe", "moe", "init_inference", "tp_model_init", "compression"],
        "It covers data-parallel training at ZeRO stages 0 to 3; use DeepSpeed for the rest.",
    ),
}

if not TYPE_CHECKING:

    def __getattr__(name):
        way_out = _LEFT_OUT.get(name, "")
        raise AttributeError(f"shardwise's DeepSpeed adapter has no {name!r}. {way_out}".rstrip())
