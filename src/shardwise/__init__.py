"""A sharded (ZeRO) optimizer for PyTorch that keeps your training loop and its numbers."""

from shardwise._checkpoint import CheckpointError, load_checkpoint, save_checkpoint
from shardwise._memory import MemoryReport, estimate_memory
from shardwise._normalize import normalize_optimizer
from shardwise._optimizer import ShardedOptimizer, shard_optimizer
from shardwise._optimizer_kinds import is_elementwise, register_elementwise
from shardwise._sync import sync_buffers

__all__ = [
    "CheckpointError",
    "MemoryReport",
    "ShardedOptimizer",
    "estimate_memory",
    "is_elementwise",
    "load_checkpoint",
    "normalize_optimizer",
    "register_elementwise",
    "save_checkpoint",
    "shard_optimizer",
    "sync_buffers",
]
