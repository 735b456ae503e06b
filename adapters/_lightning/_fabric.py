"""Fabric's strategy, for either distribution's `DDPStrategy`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardwise.integration import parameters_of

from . import _dtensors, _folder, _foreign, _loading, _model, _precision, _weights
from ._deepspeed import ConfiguredOptimizer
from ._optimizers import for_clipping, require_disjoint
from ._replica import Replica
from ._strategy import Sharding

if TYPE_CHECKING:
    from lightning.fabric.strategies.ddp import DDPStrategy as Base
else:
    Base = object

Filters = dict[str, Callable[[str, Any], bool]]


class _SyncControl:
    """The object through which `fabric.no_backward_sync` reaches the wrapper's `no_sync`."""

    def no_backward_sync(self, module: Replica, enabled: bool) -> AbstractContextManager[None]:
        return module.no_sync() if enabled else nullcontext()


class FabricSharding(Sharding, Base):
    """Shards the optimizers that `setup` is given, and above stage 1 uses a `Replica` for DDP."""

    _backward_sync_control: Any

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self.stage != 1:
            self._backward_sync_control = _SyncControl()

    @property
    def precision(self) -> Any:
        return super().precision

    @precision.setter
    def precision(self, plugin: Any) -> None:
        self._precision = self._converted(plugin)

    @property
    def _plugin(self) -> Any:
        return self.precision

    def _settle(self) -> None:
        if self._deepspeed is not None:
            self._deepspeed.follow_fabric()
        super()._settle()
        if self._deepspeed is not None and self._is_launched:
            self._deepspeed.require_no_accumulation()

    def setup_environment(self) -> None:
        self._is_launched = True
        self._settle()
        super().setup_environment()
        self._connect_mesh()

    def module_sharded_context(self) -> AbstractContextManager[Any]:
        """Shard parameters as they are made at stage 3, under `fabric.sharded_model`."""
        return self._building()

    @contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Shard parameters as they are made at stage 3, under `fabric.init_module`."""
        if self._fills_meta:  # and not on the device, where the whole model may not fit
            building = nullcontext() if empty_init else self.module_sharded_context()
            with building, _model.meta_if(empty_init), self.precision.module_init_context():
                yield
        else:
            with self.module_sharded_context(), super().module_init_context(empty_init):
                yield

    def module_to_device(self, module: nn.Module) -> None:
        """Leave the move to `setup_module`, where the model may have no memory yet, or not fit."""
        if not self._moves_late(module):
            super().module_to_device(module)

    def _moves_late(self, module: nn.Module) -> bool:
        is_empty = self._fills_meta and bool(_model.on_meta_device(module))
        return self._is_fsdp or self._parallelize_fn is not None or is_empty

    def _parallelized(self, module: nn.Module) -> nn.Module:
        if self._parallelize_fn is None:
            return module
        before = set(module.parameters())
        result = self._parallelize_fn(module, self.device_mesh)
        if not isinstance(result, nn.Module):
            raise TypeError(f"parallelize_fn must return the model, not {type(result).__name__}.")
        self._sharded.retire(before.difference(result.parameters()))
        return result

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> tuple[nn.Module, list[Optimizer], Any]:
        require_disjoint(optimizers)
        module = self.setup_module(module)
        optimizers = [self._sharded.shard(optimizer) for optimizer in optimizers]
        if scheduler is None and self._deepspeed is not None:
            scheduler = self._deepspeed.build_scheduler(optimizers[0])
        return module, optimizers, scheduler

    def setup_module(self, module: nn.Module) -> Any:
        self._settle()
        moves = self._moves_late(module) and self.stage != 3  # where sharding moves it
        module = self._parallelized(module)
        self._prepare(module)
        if moves:
            module.to(self.root_device)
        self._shard_weights(module)
        return super().setup_module(module) if self.stage == 1 else self._replicate(module)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Shard `optimizer`. Its schedulers go on working, since the two share their groups."""
        if self._deepspeed is not None and self._deepspeed.settings.scheduler is not None:
            raise ValueError(
                "The config has a scheduler, which setup_optimizers cannot return. Call model, "
                "optimizer, scheduler = fabric.setup(model, optimizer)."
            )
        return self._sharded.shard(optimizer)

    def clip_gradients_norm(
        self,
        module: Any,
        optimizer: Any,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Any:
        if isinstance(optimizer, ConfiguredOptimizer):
            return optimizer.clip_before_step(parameters_of(optimizer), max_norm, norm_type)
        optimizer = for_clipping(optimizer)
        return super().clip_gradients_norm(
            module, optimizer, max_norm, norm_type, error_if_nonfinite
        )

    def clip_gradients_value(self, module: Any, optimizer: Any, clip_val: float) -> None:
        _precision.require_no_loss_scale(optimizer)
        super().clip_gradients_value(module, for_clipping(optimizer), clip_val)

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        """The module's entries for `fabric.save`, which is the only caller."""
        return self._entries_to_save(_unwrapped(module))

    def load_module_state_dict(
        self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True
    ) -> None:
        with _dtensors.loading_whole(module):
            super().load_module_state_dict(_unwrapped(module), state_dict, strict)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """The script's own `optimizer.state_dict()`, which one rank may call alone."""
        return optimizer.state_dict()

    def save_checkpoint(
        self,
        path: Any,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: Filters | None = None,
    ) -> None:
        path = self._path_to_save(path)
        with _foreign.replacing(path, self.is_global_zero):
            save = self._save_folder if self.sharded_checkpoint else self._save_file
            save(path, state, storage_options, filter)

    def _save_file(
        self, path: Any, state: dict[str, Any], storage_options: Any, filter: Filters | None
    ) -> None:
        gather = super().get_optimizer_state  # to the rank that writes
        state = {k: gather(v) if isinstance(v, Optimizer) else v for k, v in state.items()}
        if self._has_dtensors or self._tensor_size > 1:  # the program's own entries may hold some
            converted = self._convert_stateful_objects_in_state(state, filter or {})
            state, filter = self._gathered(converted), None
        super().save_checkpoint(path, state, storage_options, filter)

    def _save_folder(
        self, path: Any, state: dict[str, Any], storage_options: Any, filter: Filters | None
    ) -> None:
        self._check_folder_can_be_saved(self.checkpoint_io, storage_options)
        optimizers = {key: value for key, value in state.items() if isinstance(value, Optimizer)}
        if filter and (filtered := optimizers.keys() & filter.keys()):
            key = filtered.pop()
            raise ValueError(
                f"With sharded_checkpoint=True the optimizer {key!r} is never whole, so it cannot "
                "be filtered. Remove that filter, or leave the optimizer out."
            )
        others = {key: value for key, value in state.items() if key not in optimizers}
        rest = self._convert_stateful_objects_in_state(others, filter or {})
        weights = {
            key: _folder.Weights(_unwrapped(value), rest.pop(key))
            for key, value in others.items()
            if isinstance(value, nn.Module) and key in rest
        }
        _folder.save(path, weights, optimizers, self._gathered(rest), self._process_group)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if not _folder.is_folder(path, self.checkpoint_io):
            return self._load_file(path, state, strict, weights_only)
        if not (state is None or isinstance(state, Mapping)):
            raise ValueError(
                f"load_raw reads a file with one state dict, but {path} is a folder. Use "
                "fabric.load(path, {key: ...}), with the key that it was saved under."
            )
        contents = _loading.open_folder(path, weights_only, self._process_group)
        saved = _loading.for_fabric(contents, state or {})
        self._restore_all(path, state or {}, saved, strict)
        _folder.read_weights(saved)
        return saved

    def _load_file(
        self, path: Any, state: Any, strict: bool, weights_only: bool | None
    ) -> dict[str, Any]:
        if not state:
            return super().load_checkpoint(path, None, strict, weights_only)
        saved: dict[str, Any]
        if is_mapped := self._loads_parts and _weights.can_be_mapped(path, self.checkpoint_io):
            saved = _weights.map_file(path, weights_only)
        else:
            saved = super().load_checkpoint(path, None, strict, weights_only)
        if isinstance(state, nn.Module | Optimizer):  # `load_raw`
            state, saved = {"": state}, {"": saved}
        if is_mapped:
            bulky = [key for key in state if isinstance(state[key], nn.Module | Optimizer)]
            _weights.copy_out(saved, but=bulky)
        self._restore_all(path, state, saved, strict)
        return saved

    def _restore_all(self, path: Any, state: Any, saved: dict[str, Any], strict: bool) -> None:
        """Restore each entry of `state` from `saved`, and remove it from `saved`."""
        for key in state:
            if strict and key not in saved:
                raise KeyError(
                    f"{path} has no {key!r}; it has {list(saved)}. Pass strict=False to load the "
                    "rest."
                )
        # Optimizers last, so that their master weights are compared with the loaded weights.
        last = {key for key in state if isinstance(state[key], Optimizer)}
        for key in sorted(saved.keys() & set(state), key=lambda key: (key in last, str(key))):
            self._restore(state, key, saved.pop(key), strict)

    def _restore(self, state: Any, key: str, saved: Any, strict: bool) -> None:
        live = state[key]
        if isinstance(live, nn.Module):
            saved = _folder.fill(_unwrapped(live), saved, self._process_group)
            self.load_module_state_dict(live, saved, strict)
            return
        if isinstance(saved, _folder.SavedWeights):
            saved = saved.whole()
        if isinstance(live, Optimizer):
            _loading.load_optimizer(live, saved, self._process_group)
        elif hasattr(live, "state_dict") and hasattr(live, "load_state_dict"):
            live.load_state_dict(saved)
        else:
            state[key] = saved


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, Replica | DistributedDataParallel) else module
