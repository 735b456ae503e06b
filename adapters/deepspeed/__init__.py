"""Stands in for `import deepspeed` at ZeRO stages 0 to 3; docs/deepspeed.md describes it."""

import sys

from . import accelerator, checkpoint, comm, compression, launcher, ops, runtime, utils, zero
from ._config import DeepSpeedConfigError
from ._initialize import add_config_arguments, initialize
from ._install import install
from ._left_out import MissingModules, explain_missing
from .accelerator import get_accelerator
from .comm import init_distributed
from .runtime.activation_checkpointing import checkpointing
from .runtime.engine import DeepSpeedEngine
from .utils import log_dist, logger

__all__ = [
    "DeepSpeedConfigError",
    "DeepSpeedEngine",
    "accelerator",
    "add_config_arguments",
    "checkpoint",
    "checkpointing",
    "comm",
    "compression",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "install",
    "launcher",
    "log_dist",
    "logger",
    "ops",
    "runtime",
    "utils",
    "version",
    "zero",
]

# The release whose behaviour this follows, for scripts that compare versions.
version = __version__ = "0.20.3"
__version_major__, __version_minor__, __version_patch__ = map(int, version.split("."))

explain_missing(__name__)
sys.meta_path.append(MissingModules)
