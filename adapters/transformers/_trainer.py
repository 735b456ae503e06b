"""A `Trainer` on a `ShardedAccelerator`, which does the sharding. Only checkpoints need help."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from shardwise import MemoryReport

from . import _checks
from ._accelerator import ShardedAccelerator
from ._prepared import PreparedOptimizer


class ShardedTrainer(Trainer):
    """Takes `Trainer`'s arguments, and gives its weights, logs and checkpoints.

    Args:
        sharding: Options of `shardwise.ShardedOptimizer`. By default DDP stays and the state is
            sharded; `{"stage": 2}` leaves DDP out and shards the gradients too.
    """

    def __init__(self, *args: Any, sharding: Mapping[str, Any] | None = None, **kwargs: Any):
        self._sharding = _checks.read_options(sharding)
        super().__init__(*args, **kwargs)
        if self.args.n_gpu > 1:
            warnings.warn(
                "There is only one process, so nothing is sharded. Launch one for each GPU, with "
                "torchrun or accelerate launch.",
                stacklevel=2,
            )

    def memory_report(self) -> MemoryReport:
        """This rank's bytes, beside the unsharded figures."""
        if not isinstance(self.optimizer, PreparedOptimizer):
            raise RuntimeError("The optimizer is sharded by train(). Ask during or after that.")
        return self.optimizer.memory_report()

    def create_accelerator_and_postprocess(self) -> None:
        for name in ("deepspeed", "fsdp"):
            if getattr(self.args, name, None):
                raise ValueError(
                    f"ShardedTrainer shards the optimizer by itself. Remove `{name}` from the "
                    "training arguments, or use the plain Trainer with it."
                )
        super().create_accelerator_and_postprocess()
        ShardedAccelerator._convert(self.accelerator, self._sharding)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        # Every rank comes here for each checkpoint, which is not so for any callback.
        if not isinstance(self.optimizer, PreparedOptimizer):
            return super()._save_optimizer_and_scheduler(output_dir)
        with self.optimizer.saving("Saving a checkpoint", self.args.should_save):
            return super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        files = [Path(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if checkpoint is None or not all(file.is_file() for file in files):
            return super()._load_optimizer_and_scheduler(checkpoint)
        assert self.optimizer is not None and self.lr_scheduler is not None
        # Mapped, so that a rank reads only its pieces. Trainer would put all on each GPU.
        self.optimizer.load_state_dict(
            torch.load(files[0], map_location="cpu", mmap=True, weights_only=True)
        )
        self.lr_scheduler.load_state_dict(torch.load(files[1], weights_only=True))
