"""A sharded (ZeRO) optimizer for PyTorch that keeps your training loop and its numbers."""

import importlib
import sys
from typing import TYPE_CHECKING

from shardwise import _stage3
from shardwise._checkpoint.files import CheckpointError
from shardwise._model import sync_buffers
from shardwise._optim import zero_grad as _zero_grad
from shardwise._optim.memory import MemoryReport, estimate_memory
from shardwise._optim.optimizer import ShardedOptimizer, shard_optimizer
from shardwise._optim.supported import is_elementwise, register_elementwise
from shardwise._optim.zero_grad import normalize_optimizer
from shardwise._stage3.api import full_parameters, init_sharded, shard_parameters

if TYPE_CHECKING:
    from shardwise._checkpoint.load import load_checkpoint
    from shardwise._checkpoint.save import save_checkpoint
else:

    def __getattr__(name):  # on first use, as torch.distributed.checkpoint takes seconds to import
        if name not in ("load_checkpoint", "save_checkpoint"):
            raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
        return getattr(importlib.import_module(f"shardwise._checkpoint.{name.split('_')[0]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})


__version__ = "0.2.0"

__all__ = [
    "CheckpointError",
    "MemoryReport",
    "ShardedOptimizer",
    "estimate_memory",
    "full_parameters",
    "init_sharded",
    "is_elementwise",
    "load_checkpoint",
    "normalize_optimizer",
    "register_elementwise",
    "save_checkpoint",
    "shard_optimizer",
    "shard_parameters",
    "sync_buffers",
]

# A pickle names each class and function by its module. Normalized optimizers and stage-3 models
# that users have pickled name these, so they must stay importable.
sys.modules.update(
    {
        "shardwise._normalize": _zero_grad,
        "shardwise._params.weights": _stage3,
        "shardwise._params.weights.blocks": _stage3.blocks,
        "shardwise._params.weights.sharding": _stage3.api,
    }
)
