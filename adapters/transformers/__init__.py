"""Hugging Face's `Trainer` and `Accelerator`, with the optimizer's state split over the ranks."""

from shardwise.integration import require

for _package in ("transformers", "accelerate"):
    require(_package, purpose="shardwise.adapters.transformers")

from ._accelerator import ShardedAccelerator  # noqa: E402
from ._distributed_config import ShardedDistributedConfig  # noqa: E402
from ._trainer import ShardedTrainer  # noqa: E402

__all__ = ["ShardedAccelerator", "ShardedDistributedConfig", "ShardedTrainer"]
