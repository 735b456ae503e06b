"""What the Trainer's strategy and Fabric's have in common.

These are mixins, and import no Lightning: each distribution has its own `DDPStrategy`.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

import shardwise
from shardwise.integration import OPTION_NAMES, Options, suggestion

from . import _dtensors, _fsdp, _keywords, _mesh, _model, _precision
from ._deepspeed import DeepSpeedConfig
from ._optimizers import Optimizers
from ._replica import Replica
from ._weights import entries_to_save, is_stock_io, live_entries

_BUFFER_SWITCHES = ("forward_sync_buffers", "broadcast_buffers")
# DeepSpeed's offload of the optimizer takes the gradients along.
_OFFLOAD = {"offload_optimizer": True, "offload_gradients": True}
_ARGUMENTS_BY_NAME: dict[str, dict[str, Any]] = {
    "shardwise": {"stage": 2},
    "shardwise_stage_1": {"stage": 1},
    "shardwise_stage_1_offload": {"stage": 1, "offload_optimizer": True},
    "shardwise_stage_2": {"stage": 2},
    "shardwise_stage_2_offload": {"stage": 2, **_OFFLOAD},
    "shardwise_stage_3": {"stage": 3},
    "shardwise_stage_3_offload": {"stage": 3, **_OFFLOAD, "offload_parameters": True},
    "shardwise_spawn": {"stage": 2, "start_method": "spawn"},
    "shardwise_notebook": {"stage": 2, "start_method": "fork"},
    "ddp_sharded": {"stage": 2},
    "ddp_sharded_spawn": {"stage": 2, "start_method": "spawn"},
}
_ARGUMENTS_BY_SUFFIX: dict[str, dict[str, Any]] = {
    "": {},
    "_find_unused_parameters_true": {"find_unused_parameters": True},
    "_find_unused_parameters_false": {"find_unused_parameters": False},
}


class Sharding:
    """A mixin that checks a strategy's options, and shards its models and optimizers."""

    if TYPE_CHECKING:
        _ddp_kwargs: dict[str, Any]
        _num_nodes: int

        @property
        def root_device(self) -> torch.device: ...
        @property
        def num_processes(self) -> int: ...
        @property
        def is_global_zero(self) -> bool: ...

    _replica_class = Replica
    # Whether precision and the meta device mean what they do under FSDP, even with no keyword.
    _is_fsdp = False
    # Whether the devices and the precision are known, which Lightning sets after construction.
    _is_launched = False
    # Whether a model that was set up has any.
    _has_dtensors = False

    def __init__(
        self,
        *,
        stage: int = 2,
        sharded_checkpoint: bool = False,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        bucket_cap_mb: float | None = None,
        transport: str = "auto",
        reduce_dtype: torch.dtype | None = None,
        gather_dtype: torch.dtype | None = None,
        reduce_in_step: bool = False,
        sharding_scheme: list[dict[str, Any]] | None = None,
        process_group: ProcessGroup | DeviceMesh | None = None,
        find_unused_parameters: bool | None = None,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        shard_group_size: int | None = None,
        overlap_gather: bool | None = None,
        offload_gradients: bool = False,
        reshard_after_forward: bool = True,
        config: dict[str, Any] | str | os.PathLike[str] | None = None,
        exclude_frozen_parameters: bool = False,
        load_full_weights: bool = False,
        sharding_strategy: Any = None,
        state_dict_type: str | None = None,
        cpu_offload: Any = None,
        mixed_precision: Any = None,
        device_mesh: Any = None,
        activation_checkpointing_policy: Any = None,
        activation_checkpointing: Any = None,
        param_init_fn: Any = None,
        tensor_parallel_size: int | Literal["auto"] | None = None,
        data_parallel_size: int | Literal["auto"] | None = None,
        parallelize_fn: Callable[..., Any] | None = None,
        save_distributed_checkpoint: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """Takes `ShardedOptimizer`'s options, and the keywords of Lightning's own strategies.

        Args:
            stage: 1 shards the optimizer state, under DDP. 2 also shards the gradients, and 3 the
                weights.
            sharded_checkpoint: Save folders through `shardwise.save_checkpoint`, gathering nothing.
            master_weights: Update 16-bit parameters through float32 copies. DDP has none.
            find_unused_parameters: For DDP, at stage 1. The others allow unused parameters anyway.
            config: A DeepSpeed config. Precision and clipping then mean what they do in DeepSpeed.
            exclude_frozen_parameters: Leave frozen parameters out of checkpoints.
            load_full_weights: Let `fit` resume from a file that has no optimizer state.
            sharding_strategy: FSDP's name for the stage and the shard groups.
            state_dict_type: FSDP's name for `sharded_checkpoint`: "full" or "sharded".
            cpu_offload: Offload all that the stage shards.
            mixed_precision: FSDP's `MixedPrecision`, for the dtypes of autocast and reduction.
            device_mesh: A `DeviceMesh`, or its shape as (replicas, shards).
            activation_checkpointing_policy: The classes, or FSDP's policy, of modules to recompute.
            activation_checkpointing: Its older name.
            param_init_fn: Fills each module that has tensors on the meta device.
            tensor_parallel_size: How many neighbouring ranks share a batch. With either size, the
                strategy has a `device_mesh`, and the other size is "auto".
            data_parallel_size: How many different batches a step has. "auto" takes the rest of the
                ranks; if both are "auto", this is the number of hosts.
            parallelize_fn: For Fabric: takes a model and the mesh, and returns the model to set up.
            save_distributed_checkpoint: `ModelParallelStrategy`'s name for `sharded_checkpoint`.
        """
        given = {name: value for name, value in locals().items() if name in OPTION_NAMES}
        # As in the DeepSpeed adapter, a config's stage 1 runs as stage 2.
        if given["stage"] == "auto" or (stage == 1 and config is not None):
            given["stage"] = 2
        if not isinstance(sharded_checkpoint, bool):
            raise TypeError(
                f"sharded_checkpoint must be True or False, not {sharded_checkpoint!r}."
            )
        if reduce_in_step:
            raise ValueError(
                "reduce_in_step cannot be used: Lightning clips, unscales and logs gradients "
                "before the step, when they would still be local. For ordinary gradients, pass "
                "stage=1."
            )
        if isinstance(process_group, tuple):
            device_mesh, given["process_group"] = _fsdp.shape_of(process_group), None
        if state_dict_type is not None:
            if not _fsdp.saves_folders(state_dict_type) and sharded_checkpoint:
                raise ValueError("state_dict_type='full' contradicts sharded_checkpoint. Keep one.")
            sharded_checkpoint = _fsdp.saves_folders(state_dict_type)
        if save_distributed_checkpoint is not None:
            is_set = sharded_checkpoint or state_dict_type is not None
            if is_set and sharded_checkpoint != save_distributed_checkpoint:
                raise ValueError(
                    "save_distributed_checkpoint is another name for sharded_checkpoint and for "
                    "state_dict_type. Keep one."
                )
            sharded_checkpoint = bool(save_distributed_checkpoint)
        if activation_checkpointing and activation_checkpointing_policy:
            raise ValueError("Pass activation_checkpointing_policy alone, without its older name.")
        if config is not None and (max_grad_norm or mixed_precision):
            name = "max_grad_norm" if max_grad_norm else "mixed_precision"
            raise ValueError(f"Beside config=, {name} cannot be used. Say it in the config.")
        self._given, self.sharded_checkpoint = given, sharded_checkpoint
        self._deepspeed = None if config is None else DeepSpeedConfig(config)
        if self._deepspeed is not None:
            self.config = self._deepspeed.written  # which programs read and edit
        self.exclude_frozen_parameters = exclude_frozen_parameters
        self.load_full_weights = load_full_weights
        self.sharding_strategy, self.cpu_offload = sharding_strategy, cpu_offload
        self.mixed_precision, self._device_mesh = mixed_precision, device_mesh
        self._recomputed = activation_checkpointing_policy or activation_checkpointing
        self._param_init_fn = param_init_fn
        sizes = data_parallel_size, tensor_parallel_size
        self._sizes, self._parallelize_fn = None, parallelize_fn
        if sizes != (None, None) or parallelize_fn is not None:
            self._sizes = _mesh.Sizes(*("auto" if size is None else size for size in sizes))
        self._sharded = Optimizers({}, self._deepspeed)
        super().__init__(**kwargs)
        self._ddp_kwargs = _keywords.without_listed(self._ddp_kwargs, type(self).__name__)
        self._settle()
        self._check_ddp_options()
        if self.stage == 1:
            for_ddp = {
                "bucket_cap_mb": bucket_cap_mb,
                "process_group": _for_ddp(self._process_group),
                "find_unused_parameters": find_unused_parameters,
            }
            self._ddp_kwargs.update(item for item in for_ddp.items() if item[1] is not None)

    @property
    def device_mesh(self) -> DeviceMesh:
        """The ranks, with the dimensions "data_parallel" and "tensor_parallel"."""
        if self._sizes is None:
            raise AttributeError(
                f"{type(self).__name__} has a device_mesh only if it is given tensor_parallel_size."
            )
        if self._sizes.mesh is None:
            raise RuntimeError(
                "There is no device_mesh until the ranks have started. Use it in configure_model, "
                "or after fabric.launch()."
            )
        return self._sizes.mesh

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """The ranks of a tensor-parallel group get the same batches."""
        of_ddp, size = super().distributed_sampler_kwargs, self._tensor_size  # type: ignore[misc]
        return {name: of_ddp[name] // size for name in ("num_replicas", "rank")}

    @property
    def _tensor_size(self) -> int:
        return 1 if self._sizes is None else self._sizes.tensor

    @property
    def _fills_meta(self) -> bool:
        """Whether `empty_init` builds on the meta device, from which setup fills the model."""
        return self._is_fsdp or self._sizes is not None

    @property
    def _loads_parts(self) -> bool:
        """Whether a rank holds only parts of the weights, and so should not read all of them."""
        return self.stage == 3 or self._tensor_size > 1 or self._has_dtensors

    def _connect_mesh(self) -> DeviceMesh | None:
        """Collective. Make the mesh, if the strategy has one."""
        if self._sizes is None:
            return None
        mesh = self._sizes.connect(self.num_processes * self._num_nodes, self.root_device)
        self._sharded.data_parallel = mesh[_mesh.DATA] if self._tensor_size > 1 else None
        return mesh

    @property
    def _package(self) -> str:
        """The name of the package that the strategy is for, such as "lightning.fabric"."""
        ddp = next(kind for kind in reversed(type(self).__mro__) if kind.__name__ == "DDPStrategy")
        return ddp.__module__.partition(".strategies")[0]

    @property
    def _plugin(self) -> Any:
        """The precision plugin, which the Trainer and Fabric keep under different names."""
        raise NotImplementedError

    def _converted(self, plugin: Any) -> Any:
        """The precision plugin to use in place of the one that Lightning chose."""
        if plugin is not None and self._deepspeed is not None:
            return _precision.as_deepspeed(plugin, self._package, self._deepspeed)
        if plugin is not None and (self._is_fsdp or self.mixed_precision is not None):
            return _precision.as_fsdp(plugin, self._package)
        return plugin

    def _loss_scale(self) -> dict[str, Any]:
        return _keywords.LOSS_SCALE

    def _settle(self) -> None:
        """Work out the sharding options, from the keywords and from what is known of the job.

        It runs at construction, so that a bad keyword raises early, and again before each setup.
        """
        given, defaults = dict(self._given), inspect.signature(Sharding).parameters
        for keyword, options in self._translations():
            for name, value in options.items():
                if given.get(name, value) != value and given[name] != defaults[name].default:
                    raise ValueError(
                        f"{keyword} means {name}={value!r}, but that is {given[name]!r}. Keep one."
                    )
                given[name] = value
        given |= _fsdp.offload_options(self.cpu_offload, given["stage"])
        self._options, self._process_group = Options(**given), given["process_group"]
        self.stage = self._options.stage
        if self._sizes is not None and self._is_launched:
            self._sizes.settle(self.num_processes * self._num_nodes, self.num_processes)
        if self._tensor_size > 1:
            self._check_tensor_parallel(f"tensor_parallel_size={self._tensor_size}")
        # `Replica` broadcasts the buffers, so the optimizers must not.
        self._sharded.configure({**given, "broadcast_buffers": False})
        if self._is_launched:
            self._configure_precision()

    def _check_tensor_parallel(self, cause: str) -> None:
        self._check_dtensors_allowed(cause)
        _mesh.check_options(self._options, cause)

    def _check_dtensors_allowed(self, cause: str) -> None:
        if self._deepspeed is not None:
            raise ValueError(
                f"{cause} cannot be combined with a DeepSpeed config. Use shardwise's own strategy "
                "with its options, such as offload_optimizer and master_weights."
            )

    def _translations(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each keyword of DeepSpeed's or FSDP's that sets sharding options, with those."""
        ranks = self.num_processes * self._num_nodes if self._is_launched else None
        plugin = self._plugin
        if self._deepspeed is not None:
            if ranks:
                self._deepspeed.follow_precision(plugin.precision, self._loss_scale())
            yield "config", self._deepspeed.read(ranks, self.root_device if ranks else None)
        if self._device_mesh is not None:
            yield "device_mesh", _fsdp.mesh_options(self._device_mesh, ranks)
        if self.sharding_strategy is not None:
            named = self._device_mesh, self._given["process_group"], self._given["shard_group_size"]
            of_host = self.num_processes if ranks and all(each is None for each in named) else None
            yield "sharding_strategy", _fsdp.sharding_options(self.sharding_strategy, of_host)
        if self.mixed_precision is not None or isinstance(plugin, _precision.FSDPPrecision):
            _, reduce_dtype = _fsdp.dtypes(self.mixed_precision, plugin.precision)
            if reduce_dtype is not None:
                yield "mixed_precision", {"reduce_dtype": reduce_dtype}

    def _configure_precision(self) -> None:
        plugin, device_type = self._plugin, self.root_device.type
        if self._deepspeed is not None:
            plugin.configure(device_type, self._deepspeed.autocast_dtype)
        elif isinstance(plugin, _precision.FSDPPrecision):
            plugin.configure(device_type, _fsdp.dtypes(self.mixed_precision, plugin.precision)[0])
        elif self.mixed_precision is not None:
            raise ValueError(
                f"mixed_precision cannot be combined with the plugin {type(plugin).__name__}. "
                "Remove one of the two."
            )

    def _check_ddp_options(self) -> None:
        of_ddp = dict(inspect.signature(DistributedDataParallel).parameters)
        del of_ddp["module"], of_ddp["device_ids"]
        for name, value in self._ddp_kwargs.items():
            if name not in of_ddp:
                ours = inspect.signature(Sharding).parameters
                known = [*of_ddp, *ours, *_keywords.TUNING, "start_method", "timeout"]
                raise TypeError(
                    f"{type(self).__name__} has no option {name!r}.{suggestion(name, known)}"
                )
            # LightningCLI passes every default.
            if self.stage != 1 and name not in _BUFFER_SWITCHES and value != of_ddp[name].default:
                raise ValueError(
                    f"{name} is an option of DistributedDataParallel, which stage {self.stage} "
                    "does not use. Remove it, or pass stage=1."
                )

    def _building(self) -> AbstractContextManager[Any]:
        """Collective. At stage 3, parameters made inside are sharded as they are made."""
        if self.stage != 3:
            return nullcontext()
        return shardwise.init_sharded(**self._options.of_parameters())

    def _check_model(self, module: nn.Module) -> None:
        """Raise if the model is parallel in a way that would give wrong results."""
        if self._sizes is not None:
            _mesh.require_no_fsdp(module)
        if _mesh.check_model(module, self._options, self._tensor_size):
            self._check_dtensors_allowed("A model with DTensors")
            self._has_dtensors = True

    def _materialize(self, module: nn.Module) -> None:
        """Collective. Give a model on the meta device memory and values, where FSDP would."""
        is_wanted = self._fills_meta or self._param_init_fn is not None
        if is_wanted and (empty := _model.on_meta_device(module)):
            # Not by sharding, which would wait in vain for a buffer that is replaced, not filled.
            _model.give_memory(module.buffers(), self.root_device)
            if self.stage == 3:
                _model.give_memory(_dtensors.dtensors_of(module).values(), self.root_device)
                self._shard_weights(module)
            else:
                _model.give_memory(module.parameters(), self.root_device)
            _model.initialise(empty, self._param_init_fn)

    def _prepare(self, module: nn.Module) -> None:
        """Collective. Do to a model that is being set up what the keywords ask for."""
        self._check_model(module)
        self._materialize(module)
        if self._deepspeed is not None:
            if self.is_global_zero:
                self._deepspeed.announce()
            self._deepspeed.cast(module)
        if self._recomputed:
            _model.checkpoint_activations(module, self._recomputed)

    def _shard_weights(self, module: nn.Module) -> None:
        """Record the model, and at stage 3 shard its weights, which is collective."""
        self._sharded.expect(module)
        if self.stage == 3:
            options = self._options.of_parameters()
            shardwise.shard_parameters(module, device=self.root_device, **options)

    def _replicate(self, module: nn.Module) -> Replica:
        switches = (self._ddp_kwargs.get(name) for name in _BUFFER_SWITCHES)
        syncs_buffers = next((switch for switch in switches if switch is not None), True)
        replica = self._replica_class(module, self._sharded, self._process_group, syncs_buffers)
        if self._tensor_size > 1 and _dtensors.dtensors_of(module):
            replica.compare_first_batches(self.device_mesh)
        return replica

    def _entries_to_save(self, module: nn.Module) -> dict[str, Any]:
        """Collective. The model's entries for a checkpoint."""
        if self.stage == 3:
            entries = entries_to_save(module, self.sharded_checkpoint, self.is_global_zero)
        elif self._has_dtensors and self.sharded_checkpoint:
            entries = live_entries(module)
        else:
            entries = module.state_dict()
        if self.exclude_frozen_parameters:
            _model.drop_frozen(entries, module)
        return entries if self.sharded_checkpoint else self._gathered(entries)

    def _gathered(self, entries: dict[str, Any]) -> dict[str, Any]:
        """Collective. What rank 0 is to pickle, with no DTensor, of which it has only a part."""
        may_have_any = self._has_dtensors or self._tensor_size > 1
        return _dtensors.gathered(entries, self.is_global_zero) if may_have_any else entries

    def _path_to_save(self, path: Any) -> Any:
        return path

    def _check_folder_can_be_saved(self, checkpoint_io: object, storage_options: Any) -> None:
        if storage_options is not None or not is_stock_io(checkpoint_io):
            culprit = type(checkpoint_io).__name__ if storage_options is None else "storage_options"
            raise ValueError(
                f"sharded_checkpoint=True writes its own files, and cannot use {culprit}. Remove "
                "one of the two."
            )


def _for_ddp(group: ProcessGroup | DeviceMesh | None) -> ProcessGroup | None:
    """The process group for DDP: all of a mesh, which with two dimensions is the default group."""
    if isinstance(group, DeviceMesh):
        return group.get_group() if group.ndim == 1 else None
    return group


def register_names(registry: Any, strategy: type) -> None:
    """Register the strategy's names, except any that Lightning or another package has taken."""
    for stem, of_stem in _ARGUMENTS_BY_NAME.items():
        for suffix, of_suffix in _ARGUMENTS_BY_SUFFIX.items():
            name, arguments = stem + suffix, of_stem | of_suffix
            if name not in registry:
                listed = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
                registry.register(name, strategy, f"Sharded training, with {listed}", **arguments)
