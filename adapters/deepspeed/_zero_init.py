"""`zero.Init`: DeepSpeed's defaults of type and device, around `shardwise.init_sharded`."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode

import shardwise
from shardwise.integration import Options

from . import _placement, _precision, _stage_3_names, comm
from ._config import ConfigSource, Settings
from ._config.review import MICRO
from ._config.source import read_config
from .runtime.zero import partition_parameters

_CONSTRUCTORS = {
    getattr(torch, name)
    for name in ("empty", "zeros", "ones", "full", "arange", "eye", "randn", "tensor")
}
_BLOCKS = ("zero_optimization", "fp16", "bf16", "bfloat16", "data_types", "shardwise")

# The outermost `Init` that is open. As in DeepSpeed, those inside it change nothing.
_open: list["_Building"] = []


class DeepSpeedTensorOverride(Enum):
    """Which defaults `Init` sets for new tensors."""

    dtype = 1
    device = 2


@dataclass
class _Arguments:
    """The arguments of DeepSpeed's `zero.Init`, in its order."""

    module: nn.Module | None = None
    data_parallel_group: dist.ProcessGroup | None = None
    mem_efficient_linear: bool = True
    remote_device: Any = None
    pin_memory: bool = False
    config_dict_or_path: ConfigSource | None = None
    config: ConfigSource | None = None
    enabled: bool = True
    dtype: torch.dtype | None = None
    mpu: Any = None
    zero_param_parallel_group: dist.ProcessGroup | None = None
    zero_quantized_weights: bool = False
    zero_quantized_nontrainable_weights: bool = False
    sequence_data_parallel_group: dist.ProcessGroup | None = None
    param_swapper: Any = None
    tensor_overrides: Collection[DeepSpeedTensorOverride] | None = tuple(DeepSpeedTensorOverride)

    def check(self) -> None:
        if self.zero_quantized_weights or self.zero_quantized_nontrainable_weights:
            raise NotImplementedError(
                "Quantized weights are not supported. Leave out zero.Init's zero_quantized_* flags."
            )
        if self.remote_device == "nvme" or self.param_swapper is not None:
            raise NotImplementedError('Offload to NVMe is not supported. Use remote_device="cpu".')
        if str(self.remote_device).lower().partition(":")[0] not in ("none", "cpu", "cuda"):
            raise ValueError(f'remote_device must be "cpu" or None, not {self.remote_device!r}.')
        if self.dtype not in (None, torch.float16, torch.bfloat16, torch.float32):
            raise ValueError(f"dtype must be torch.half, bfloat16 or float, not {self.dtype!r}.")
        if self.data_parallel_group and self.sequence_data_parallel_group:
            raise ValueError("Pass data_parallel_group or sequence_data_parallel_group, not both.")
        if not isinstance(self.module, nn.Module | None):
            raise TypeError(f"module must be a torch.nn.Module, not {type(self.module).__name__}.")


class Init:
    """A context in which parameters are sharded as they are made. Every rank must enter it.

    It takes DeepSpeed's arguments. New tensors default to this rank's device and to `dtype`, or
    else the config's type, or else fp16. `module=` shards a model that exists already, at once.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = _Arguments(*args, **kwargs)
        self.module, self.enabled = given.module, given.enabled
        self._entered: list[ExitStack] = []
        if not self.enabled:
            return
        given.check()
        comm.init_distributed()
        group = given.data_parallel_group or given.sequence_data_parallel_group
        group = group or _placement.group_of(given.mpu)
        self._device = _placement.local_device()
        source = given.config_dict_or_path if given.config is None else given.config
        self._settings = Settings(
            _relevant(source), dist.get_world_size(group), self._device.type != "cpu"
        )
        options = self._settings.options()
        options["offload_parameters"] |= str(given.remote_device) == "cpu"
        self._options = Options(process_group=group, **options)
        default = torch.float16 if source is None else torch.float32
        self.dtype = given.dtype or self._settings.dtype or default
        self._overrides = {each.name for each in given.tensor_overrides or ()}
        if self.module is not None:
            _placement.shard(self.module, self._options, self._device)

    def __enter__(self) -> None:
        with ExitStack() as stack:
            if self.enabled and not _open:
                self._begin(stack)
            self._entered.append(stack.pop_all())

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)

    def _begin(self, stack: ExitStack) -> None:
        building = _Building(self._settings, self._device, self.dtype, self._overrides)
        _open.append(building)
        stack.callback(_open.clear)
        stack.push(lambda kind, *_: None if kind else building.cast())
        # Before the core's hook, which shards a parameter where it finds it.
        stack.enter_context(modules.register_module_parameter_registration_hook(building.place))
        stack.enter_context(modules.register_module_module_registration_hook(building.track))
        stack.enter_context(shardwise.init_sharded(**self._options.of_parameters()))
        stack.enter_context(building)


class PlainInit(Init):
    """An `Init` that only shards, so that a model gets the values of a plain build.

    Another dtype or device would draw other random numbers. So it leaves new tensors alone, and
    casts and moves the model once that is complete.
    """

    def __init__(self, config: ConfigSource) -> None:
        super().__init__(config_dict_or_path=config, tensor_overrides=())
        self._sharding: ExitStack | None = None

    def _begin(self, stack: ExitStack) -> None:
        _open.append(_Building(self._settings, self._device, self.dtype, self._overrides))
        stack.callback(_open.clear)
        self._sharding = stack.enter_context(ExitStack())
        self._sharding.enter_context(shardwise.init_sharded(**self._options.of_parameters()))

    def finish(self, model: nn.Module) -> None:
        """Give the model the config's dtype, if any, this rank's device, and `ds_shape`."""
        if self._sharding is None:  # an outer `Init` is open, and decides
            return
        if dtype := self._settings.dtype:
            _precision.cast_parameters(model, set(model.parameters()), dtype, self._settings)
        self._sharding.close()
        model.to(self._device)  # under NCCL it is there already, and only the shards had to move
        _stage_3_names.describe(model, model.parameters())


def _relevant(source: ConfigSource | None) -> dict[str, Any]:
    """The blocks of a config that `Init` reads. The rest may not be filled in yet."""
    config = {} if source is None else read_config(source)
    kept = {name: config[name] for name in _BLOCKS if name in config}
    zero = kept.get("zero_optimization")
    # DeepSpeed's Init shards whatever the stage.
    zero = {**zero, "stage": 3} if isinstance(zero, Mapping) else {"stage": 3}
    return {**kept, MICRO: 1, "zero_optimization": zero}


class _Building(TorchFunctionMode):
    """A mode that gives new tensors the dtype and device of the open `Init`.

    torch's default dtype would not do: it also makes `arange(n) / n` 16 bits wide, which spoils
    tables of frequencies.
    """

    def __init__(
        self, settings: Settings, device: torch.device, dtype: torch.dtype, overrides: set[str]
    ) -> None:
        super().__init__()
        self.is_paused = False
        self._settings, self._device, self._overrides = settings, device, overrides
        self._dtype = dtype if "dtype" in overrides else None
        # By id, as a module need not be hashable.
        self._built: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._made: weakref.WeakValueDictionary[int, nn.Parameter] = weakref.WeakValueDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or func not in _CONSTRUCTORS:
            return func(*args, **kwargs)
        # Inside `with torch.device("meta")`, nothing is to be allocated.
        is_moved = "device" in self._overrides and torch.get_default_device().type != "meta"
        construct = partition_parameters.zero_wrapper_for_fp_tensor_constructor(
            func, self._dtype, target_device=self._device if is_moved else None
        )
        return construct(*args, **kwargs)

    def track(self, module: nn.Module, *_: Any) -> None:
        self._built[id(module)] = module

    def place(self, module: nn.Module, name: str, param: nn.Parameter | None) -> None:
        self.track(module)
        if param is None or param.is_meta:
            return
        self._made[id(param)] = param
        _stage_3_names.describe(module, [param])
        if param.device != self._device:
            param.data = param.data.to(self._device)

    def cast(self) -> None:
        """Cast parameters that were made in another dtype.

        This comes last, since only a finished model says which parameters it keeps in fp32.
        """
        built, made = list(self._built.values()), set(self._made.values())
        self._made.clear()
        children = {id(child) for module in built for child in module.children()}
        for module in built:
            if self._dtype and id(module) not in children:
                _precision.cast_parameters(module, made, self._dtype, self._settings)


@contextmanager
def outside_init() -> Iterator[None]:
    """Pause any open `Init`, since a script may call `initialize` before it has left it."""
    for building in _open:
        building.is_paused = True
        building.cast()
    try:
        yield
    finally:
        for building in _open:
            building.is_paused = False
