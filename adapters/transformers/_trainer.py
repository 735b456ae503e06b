"""A `Trainer` that shards through `ShardedAccelerator`, with its own saving and loading."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers.trainer
from torch import nn
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from shardwise import MemoryReport, ShardedOptimizer, init_sharded
from shardwise.integration import Options, Ranks

from .._split_models import loaded_on_mesh
from . import _checks, _layout, _weights
from ._accelerator import ShardedAccelerator
from ._distributed_config import allow_training
from ._patching import replaced
from ._prepared import PreparedOptimizer


class ShardedTrainer(Trainer):
    """Takes `Trainer`'s arguments, and gives its weights, logs and checkpoints.

    Args:
        sharding: Options of `shardwise.ShardedOptimizer`. By default DDP stays and the state is
            sharded; `{"stage": 2}` leaves DDP out and shards the gradients too, and
            `{"stage": 3}` the weights as well. A model with tensor or expert parallelism has
            stage 2 by default.
    """

    model: nn.Module
    _is_saving_checkpoint = False

    def __init__(self, *args: Any, sharding: Mapping[str, Any] | None = None, **kwargs: Any):
        self._sharding = _checks.read_options(sharding)
        super().__init__(*args, **kwargs)
        if self.accelerator._layout and isinstance(self.optimizer, ShardedOptimizer):
            raise ValueError(_checks.SHARDED_BESIDE_A_MESH)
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

    @property
    def is_distributed_loading_by_transformers(self) -> bool:
        """False, or Trainer would average some gradients itself, and refuse to save the state."""
        return False

    @is_distributed_loading_by_transformers.setter
    def is_distributed_loading_by_transformers(self, value: bool) -> None:
        pass

    def create_accelerator_and_postprocess(self) -> None:
        for name in ("deepspeed", "fsdp"):
            if getattr(self.args, name, None):
                raise ValueError(
                    f"ShardedTrainer shards the optimizer by itself. Remove `{name}` from the "
                    "training arguments, or use the plain Trainer with it."
                    + _checks.INSTEAD_OF[name.upper()]
                )
        model: nn.Module | None = self.model  # None with `model_init`
        layout = None if model is None else self._read_layout(model)
        super().create_accelerator_and_postprocess()
        ShardedAccelerator._convert(self.accelerator, self._sharding)
        self.accelerator._follow(layout)

    def _read_layout(self, model: nn.Module) -> _layout.Layout | None:
        layout = _layout.layout_of(model)
        _layout.check_parallelism(layout, _layout.requested_parallelism(self.args))
        if layout is not None:
            _layout.check_options(layout, self._sharding)
            _layout.check_arguments(layout, self.args)
            allow_training(model)
        return layout

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        arguments = super()._build_accelerator_args(**kwargs)
        requested = _layout.requested_parallelism(self.args)
        is_split = self.model is not None and loaded_on_mesh(self.model) is not None
        if is_split or (requested is not None and requested.tp_size > 1):
            # The model's own mesh is followed. With this, Accelerate builds no second one.
            from accelerate import ParallelismConfig

            sizes = ("dp_replicate_size", "dp_shard_size", "tp_size", "cp_size", "sp_size")
            arguments["parallelism_config"] = ParallelismConfig(**dict.fromkeys(sizes, 1))
        return arguments

    def call_model_init(self, trial: Any = None) -> nn.Module:
        with ExitStack() as stack:
            if self._sharding.get("stage") == 3:
                stack.enter_context(init_sharded(**Options(**self._sharding).of_parameters()))
            model = super().call_model_init(trial)
        self.accelerator._follow(self._read_layout(model))
        return model

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        self.accelerator._shard_weights(model, device)
        if self.accelerator._layout is None:  # a mesh has its own device
            super()._move_model_to_device(model, device)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.accelerator._layout is None:
            return super().create_optimizer(*args, **kwargs)
        # Trainer would make groups for each mesh, and the saved state would fit no other.
        with replaced(transformers.trainer, has_mixed_dtensor=lambda tensors: False):
            return super().create_optimizer(*args, **kwargs)

    def get_resumed_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().get_resumed_dataloader(*args, **kwargs)
        if layout := self.accelerator._layout:
            layout.deal_by_batch(loader)
        return loader

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        if (layout := self.accelerator._layout) and layout.tp_size > 1:
            layout.require_shared(batches, self.args.device)
        return batches, count

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        if self.accelerator._layout is None:
            return super()._get_num_items_in_batch(*args, **kwargs)
        # Trainer would divide by tp_size even where it has not summed over the ranks.
        with self.accelerator._one_rank_a_batch(), replaced(self, get_tp_size=lambda: 1):
            return super()._get_num_items_in_batch(*args, **kwargs)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        with self.accelerator._one_rank_a_batch():
            super()._track_num_input_tokens(inputs)  # type: ignore[no-untyped-call]

    def store_flos(self) -> None:
        if (layout := self.accelerator._layout) and layout.tp_rank:
            self.current_flos *= 0  # the first rank with this batch has counted them
        super().store_flos()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        if (layout := self.accelerator._layout) and layout.tp_size > 1:
            layout.share_random_state(self.args.device)  # other ranks may have saved it

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with replaced(self, _is_saving_checkpoint=True):
            super()._save_checkpoint(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.accelerator._layout is not None:
            Ranks("save_model", device=self.args.device).rendezvous()
        super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self.accelerator._layout is not None:
            return self._save_from_mesh(output_dir or str(self.args.output_dir), state_dict)
        picks_adapters = _weights.has_adapters(self.model) and _weights.are_sharded(self.model)
        if state_dict is None and self.args.should_save and picks_adapters:
            state_dict = _weights.with_trained_gathered(self.model)
        return super()._save(output_dir, state_dict)

    def _save_from_mesh(self, output_dir: str, state_dict: Any) -> None:
        """Collective. Gather the weights to the rank that writes, which saves an ordinary model."""
        model: Any = self.model
        loaded, ranks = loaded_on_mesh(model), Ranks("save_model", device=self.args.device)
        with ExitStack() as stack:
            stack.enter_context(replaced(loaded.config, distributed_config=None))
            if _weights.has_adapters(model):  # peft gathers what it picks, on all ranks
                state_dict = state_dict or _weights.with_trained_gathered(model)
                if not self.args.should_save:
                    model.save_pretrained(output_dir, state_dict=state_dict, is_main_process=False)
                super()._save(output_dir, state_dict)
                return ranks.barrier()
            state_dict = state_dict or _weights.gathered(model, self.args.should_save)
            if self._is_saving_checkpoint:  # under the model's names, so each rank can map its part
                save = partial(loaded.save_pretrained, save_original_format=False)
                stack.enter_context(replaced(loaded, save_pretrained=save))
            with ranks.together():
                return super()._save(output_dir, state_dict)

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
