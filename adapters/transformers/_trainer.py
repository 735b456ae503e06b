"""A `Trainer` that shards through `ShardedAccelerator`, with its own saving and loading."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from shardwise import MemoryReport, init_sharded
from shardwise.integration import Options

from . import _checks, _weights
from ._accelerator import ShardedAccelerator
from ._prepared import PreparedOptimizer


class ShardedTrainer(Trainer):
    """Takes `Trainer`'s arguments, and gives its weights, logs and checkpoints.

    Args:
        sharding: Options of `shardwise.ShardedOptimizer`. By default DDP stays and the state is
            sharded; `{"stage": 2}` leaves DDP out and shards the gradients too, and
            `{"stage": 3}` the weights as well.
    """

    model: nn.Module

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
                    + _checks.INSTEAD_OF[name.upper()]
                )
        super().create_accelerator_and_postprocess()
        ShardedAccelerator._convert(self.accelerator, self._sharding)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        if self._sharding.get("stage") != 3:
            return super().call_model_init(trial)
        with init_sharded(**Options(**self._sharding).of_parameters()):
            return super().call_model_init(trial)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        self.accelerator._shard_weights(model, device)
        super()._move_model_to_device(model, device)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if state_dict is None and self.args.should_save and _weights.saves_adapters(self.model):
            state_dict = _weights.with_trained_gathered(self.model)
        super()._save(output_dir, state_dict)

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, model: nn.Module | None = None
    ) -> None:
        with _weights.loading(self.model if model is None else model, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        with _weights.loading(self.model, str(self.state.best_model_checkpoint)):
            super()._load_best_model()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not isinstance(self.optimizer, PreparedOptimizer):
            return super()._save_optimizer_and_scheduler(output_dir)
        with self.optimizer.saving(self.args.should_save):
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
