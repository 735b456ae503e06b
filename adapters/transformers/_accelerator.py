"""An `Accelerator` whose `prepare` shards optimizers, and whose checkpoints stay ordinary."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import OPTIMIZER_NAME, load, recursively_apply
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise import ShardedOptimizer, shard_optimizer, shard_parameters
from shardwise.integration import Controls, DataParallel, Options, parameters_of, sync_module

from .._split_models import is_dtensor
from . import _checks, _weights
from ._layout import Layout
from ._patching import replaced
from ._prepared import PreparedOptimizer

_STAGE_2_OPTIONS = ("reduce_dtype", "offload_gradients")


class ShardedAccelerator(Accelerator):  # type: ignore[misc]
    """Takes `Accelerator`'s arguments. Every rank must call `prepare`.

    Args:
        sharding: Options of `shardwise.ShardedOptimizer`. By default DDP stays and the state is
            sharded; `{"stage": 2}` leaves DDP out and shards the gradients too, and
            `{"stage": 3}` the weights as well.
    """

    # Set by `ShardedTrainer`, for a model with tensor or expert parallelism.
    _layout: Layout | None = None
    _counts_batches = False

    def __init__(self, *args: Any, sharding: Mapping[str, Any] | None = None, **kwargs: Any):
        options = _checks.read_options(sharding)
        super().__init__(*args, **kwargs)
        self._start_sharding(options)

    @classmethod
    def _convert(cls, accelerator: Accelerator, options: dict[str, Any]) -> None:
        """Turn an `Accelerator` into this class in place, since `Trainer` builds its own."""
        accelerator.__class__ = cls
        accelerator._start_sharding(options)

    def _start_sharding(self, options: dict[str, Any]) -> None:
        _checks.check_is_data_parallel(self)
        self._sharding = options
        self._is_stage_2 = options.get("stage") == 2 or any(map(options.get, _STAGE_2_OPTIONS))
        # Not a set, whose order would differ between the ranks.
        self._stage_3_models = weakref.WeakKeyDictionary[nn.Module, None]()
        self._trained_models = weakref.WeakKeyDictionary[nn.Module, None]()
        # Prepared without DDP, and not yet through a backward pass.
        self._new_bare_models: list[nn.Module] = []
        self._only_evaluated: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def _follow(self, layout: Layout | None) -> None:
        self._layout = layout
        if layout is not None:
            self._is_stage_2 |= self._sharding.get("stage") != 3  # DDP cannot wrap DTensors

    def _one_rank_a_batch(self) -> AbstractContextManager[None]:
        """A context in which the ranks that share a batch count as one process."""
        return replaced(self, _counts_batches=self._layout is not None)

    @property
    def num_processes(self) -> int:
        layout = self._layout
        return layout.dp_size if layout and self._counts_batches else int(super().num_processes)

    @property
    def process_index(self) -> int:
        layout = self._layout
        return layout.dp_rank if layout and self._counts_batches else int(super().process_index)

    def gather(self, tensor: Any) -> Any:
        gathered = super().gather(tensor)
        if self._layout and self._counts_batches:
            return recursively_apply(self._layout.without_repeats, gathered)
        return gathered

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self._layout and self._layout.tp_rank:
            try:
                recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
            except TypeError:
                use_gather_object = True
            if use_gather_object:
                input_data = []  # the ranks' lists are joined
        with self._one_rank_a_batch():
            return super().gather_for_metrics(input_data, use_gather_object)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        seeding = getattr(data_loader, "worker_init_fn", None)
        if self._layout and isinstance(seeding, partial) and "rank" in seeding.keywords:
            # Trainer seeds the workers by rank, and ranks that share a batch must draw the same.
            data_loader.worker_init_fn = partial(seeding, rank=self._layout.dp_rank)
        with self._one_rank_a_batch():
            prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        if self._layout:
            self._layout.deal_by_batch(prepared)
        return prepared

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        self._is_stage_2 |= any(isinstance(a, ShardedOptimizer) and a.stage == 2 for a in args)
        # Models first: an optimizer is sharded on the device where its parameters are.
        order = sorted(range(len(args)), key=lambda place: not isinstance(args[place], nn.Module))
        if device_placement is not None and len(device_placement) == len(args):
            device_placement = [device_placement[place] for place in order]
        results = super().prepare(*(args[at] for at in order), device_placement=device_placement)
        if len(args) == 1:
            return results
        return tuple(results[order.index(place)] for place in range(len(args)))

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if self._layout is None and not evaluation_mode:
            _checks.check_is_whole(model)
        moves = self.device_placement if device_placement is None else device_placement
        self._shard_weights(model, self.device if moves else None)
        if evaluation_mode:
            if not getattr(model, "_is_accelerate_prepared", False):
                self._only_evaluated.add(model)
            return super().prepare_model(model, device_placement, evaluation_mode)
        self._trained_models[model] = None
        if model in self._only_evaluated:
            # Accelerate would take it for prepared and leave DDP out, so the ranks would drift.
            self._only_evaluated.remove(model)
            vars(model).pop("_is_accelerate_prepared", None)
            if "_original_forward" in vars(model):
                model.forward = vars(model).pop("_original_forward")
        is_stage_3 = model in self._stage_3_models
        replaces_ddp = (self._is_stage_2 or is_stage_3) and self.num_processes > 1
        if not replaces_ddp or not any(param.requires_grad for param in model.parameters()):
            return super().prepare_model(model, device_placement, evaluation_mode=replaces_ddp)
        _checks.check_can_replace_ddp(self, self._sharding)
        # Evaluation mode gives the device, autocast and compilation, and no DDP.
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)
        sync_module(model)
        self._new_bare_models.append(model)
        return prepared

    def _shard_weights(self, model: nn.Module, device: torch.device | None) -> None:
        """At stage 3, shard the weights before any move to the device, where they may not fit."""
        if self._sharding.get("stage") == 3 or _weights.are_sharded(model):
            shard_parameters(model, device=device, **Options(**self._sharding).of_parameters())
            self._stage_3_models[model] = None

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        if isinstance(optimizer, PreparedOptimizer):
            prepared = optimizer
        else:
            given = optimizer
            while isinstance(given, AcceleratedOptimizer):
                given = given.optimizer
            prepared = PreparedOptimizer(self._shard(given), given, self.scaler)
        if prepared not in self._optimizers:
            self._optimizers.append(prepared)
        return prepared

    def _shard(self, optimizer: Optimizer) -> ShardedOptimizer:
        if self._layout is None and any(map(is_dtensor, parameters_of(optimizer))):
            raise ValueError(
                "The optimizer has DTensors, which ShardedAccelerator does not train."
                + _checks.FOR_SPLIT_MODELS
            )
        if not isinstance(optimizer, ShardedOptimizer):
            _checks.check_optimizer(optimizer)
            # The plain optimizer has no masters, and sharding must not change the numbers.
            options = {"master_weights": False, **self._sharding, **self._stage_for(optimizer)}
            if self._layout and self._layout.tp_size > 1:
                options["process_group"] = self._layout.data_parallel_group()
            return shard_optimizer(optimizer, **options)
        if self._layout:
            raise ValueError(_checks.SHARDED_BESIDE_A_MESH)
        if ignored := self._sharding.keys() - {"stage"}:
            name = ignored.pop()
            raise ValueError(
                f"The optimizer is sharded already, so sharding[{name!r}] would be ignored. Give "
                "that option to ShardedOptimizer, or pass a plain optimizer."
            )
        if self._sharding.get("stage") == 3 and optimizer.stage != 3:
            raise ValueError(
                "The optimizer is sharded already, and not at stage 3. Give it stage=3 and "
                "module=model, or pass a plain optimizer."
            )
        _checks.check_options(Controls(optimizer).options)
        if self._is_stage_2 or optimizer.stage == 3:
            _checks.check_can_replace_ddp(self, vars(Controls(optimizer).options))
        return optimizer

    def _stage_for(self, optimizer: Optimizer) -> dict[str, Any]:
        stage, held = self._sharding.get("stage", "auto"), set(parameters_of(optimizer))
        models = [model for model in self._stage_3_models if held & set(model.parameters())]
        if not models:
            if stage == 3:
                raise ValueError(
                    "At stage 3, prepare the model before its optimizer, or both in one call."
                )
            model = next((m for m in self._trained_models if held & set(m.parameters())), None)
            if model is None and self._sharding.get("overlap_gather"):
                raise ValueError(
                    "With overlap_gather, prepare the model before its optimizer, or both in one "
                    "call."
                )
            return {"stage": 2 if self._is_stage_2 else 1, "module": model}
        if stage not in (3, "auto"):
            raise ValueError(
                f"The model's weights are sharded, which stage {stage} cannot train. Use "
                "{'stage': 3}, or build the model outside init_sharded."
            )
        return {"stage": 3, "module": models[0]}

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        # Accelerate looks for the scheduler's optimizer, to hold the schedule when it overflows.
        for optimizer in self._optimizers:
            if getattr(scheduler, "optimizer", None) is optimizer.given:
                prepared.optimizers = [optimizer]
        return prepared

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        # Only now is it certain that the models' optimizers have been prepared too.
        for model in self._new_bare_models:
            _checks.check_has_optimizer(model, self._optimizers_of(model))
        while self._new_bare_models:
            model = self._new_bare_models.pop()
            if self.ddp_handler is not None and self.ddp_handler.broadcast_buffers is False:
                DataParallel(model, self._optimizers_of(model), sync_buffers=None)
        super().backward(loss, **kwargs)

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(super().no_sync(model))
            if self._is_stage_2:
                for optimizer in self._optimizers_of(model):
                    # Full gradients are as large as the model, and on the device. So at stage 3,
                    # or if they are to be offloaded, each batch is reduced.
                    if optimizer.stage != 3 and not Controls(optimizer).options.offload_gradients:
                        stack.enter_context(optimizer.no_sync())
            yield

    def _optimizers_of(self, model: nn.Module) -> list[ShardedOptimizer]:
        own = set(model.parameters())
        return [each.optimizer for each in self._optimizers if own & set(parameters_of(each))]

    @property
    def _writes_files(self) -> bool:
        on_each_node = self.project_configuration.save_on_each_node
        return bool(self.is_local_main_process if on_each_node else self.is_main_process)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """The state dict. Ranks that write no files get meta tensors for the sharded weights."""
        if self._writes_files or not _weights.are_sharded(model):
            return super().get_state_dict(model, unwrap)
        return _weights.outline(self.unwrap_model(model) if unwrap else model)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.saving(self._writes_files))
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        load_kwargs = args[1] if len(args) > 1 else kwargs.get("load_kwargs")
        folders = []

        def after_the_users_hooks(models: list[Any], folder: str) -> None:
            folders.append(folder)
            models[:] = [_weights.Receiver(m) if _weights.are_sharded(m) else m for m in models]

        # Accelerate would read the full state on each rank, and put it on the GPU.
        optimizers: list[PreparedOptimizer] = self._optimizers
        self._optimizers: list[Any] = []
        try:
            with self.register_load_state_pre_hook(after_the_users_hooks):
                super().load_state(*args, **{"map_location": "cpu", **kwargs})
        finally:
            self._optimizers = optimizers
        for number, optimizer in enumerate(optimizers):
            file = Path(folders[0], f"{OPTIMIZER_NAME}{f'_{number}' if number else ''}.bin")
            optimizer.load_state_dict(load(file, "cpu", **{"mmap": True, **(load_kwargs or {})}))

    def free_memory(self, *objects: Any) -> Any:
        self._new_bare_models = []
        return super().free_memory(*objects)
