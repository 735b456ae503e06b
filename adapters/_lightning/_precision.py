"""Precision plugins that mean what DeepSpeed's and FSDP's did, without those libraries.

Each is a mixin for the package's own plugin of that name, and undoes what that leaves to an engine.
"""

import importlib
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise.integration import parameters_of

from ._deepspeed import ConfiguredOptimizer, DeepSpeedConfig

if TYPE_CHECKING:
    from lightning.fabric.plugins import Precision as Base
else:
    Base = object

_STOCK = ("Precision", "HalfPrecision", "MixedPrecision", "DeepSpeedPrecision", "FSDPPrecision")


class Plugin(Base):
    """What the two plugins share: a copy finds its class again, and autocast can be asked for."""

    package: ClassVar[str]
    # The package's `Precision`, which has the ordinary backward, step and clipping.
    ordinary: ClassVar[Any]
    device_type = "cpu"
    autocast_dtype: torch.dtype | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[0], self.package), vars(self)

    def configure(self, device_type: str, autocast_dtype: torch.dtype | None) -> None:
        self.device_type, self.autocast_dtype = device_type, autocast_dtype

    def _autocast(self) -> AbstractContextManager[Any]:
        # With a cache, a weight that is first used under `no_grad` would get no gradient.
        return torch.autocast(self.device_type, self.autocast_dtype, cache_enabled=False)


class DeepSpeedPrecision(Plugin):
    """16-bit weights and inputs, with no autocast. The optimizer has masters and the loss scale."""

    config: DeepSpeedConfig

    def forward_context(self) -> AbstractContextManager[Any]:
        return self._autocast() if self.autocast_dtype else nullcontext()

    def convert_input(self, data: Any) -> Any:
        return self.config.convert_input(super().convert_input(data))

    def backward(self, tensor: Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
        with self.config.scaled(tensor) as scaled:
            self.ordinary.backward(self, scaled, model, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        return self.ordinary.optimizer_step(self, optimizer, *args, **kwargs)

    # The rest is called by the Trainer alone.

    # The Trainer's `gradient_clip_val`, which the optimizer applies or the config overrules.
    max_norm_of_trainer = 0.0

    def _after_closure(self, model: Any, optimizer: Any) -> None:
        if isinstance(optimizer, ConfiguredOptimizer):
            optimizer.unscale_gradients()  # for the hooks, as under a `GradScaler`
        self.ordinary._after_closure(self, model, optimizer)

    def clip_gradients(self, *args: Any, **kwargs: Any) -> None:
        self.ordinary.clip_gradients(self, *args, **kwargs)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        optimizer = getattr(optimizer, "_optimizer", optimizer)
        if clip_val != self.max_norm_of_trainer and isinstance(optimizer, ConfiguredOptimizer):
            optimizer.clip_before_step(parameters_of(optimizer), clip_val, 2.0)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        require_no_loss_scale(getattr(optimizer, "_optimizer", optimizer))
        self.ordinary.clip_grad_by_value(self, optimizer, clip_val)


def require_no_loss_scale(optimizer: Optimizer) -> None:
    """Raise if gradients that are about to be clipped by value carry DeepSpeed's loss scale."""
    if isinstance(optimizer, ConfiguredOptimizer) and optimizer.loss_scaler.is_needed:
        raise ValueError(
            "Under DeepSpeed's fp16, gradients cannot be clipped by value, since that would hide "
            "an overflow from the loss scale. Clip by norm, or train in bf16."
        )


class FSDPPrecision(Plugin):
    """FSDP's mixed precision as autocast over float32 weights, on any device."""

    scaler: Any

    def configure(self, device_type: str, autocast_dtype: torch.dtype | None) -> None:
        super().configure(device_type, autocast_dtype)
        if self.precision == "16-mixed" and self.scaler is None:
            self.scaler = torch.amp.GradScaler(device_type)

    def forward_context(self) -> AbstractContextManager[Any]:
        return self._autocast() if self.autocast_dtype else super().forward_context()

    def clip_grad_by_norm(self, *args: Any, **kwargs: Any) -> None:
        self.ordinary.clip_grad_by_norm(self, *args, **kwargs)


@cache
def _class_for(mixin: Any, package: str) -> Any:
    plugins = importlib.import_module(f"{package}.plugins")
    members = {"package": package, "ordinary": plugins.Precision, "__module__": __name__}
    # Lightning saves a plugin's state under its name, so the name is the original's.
    return type(mixin.__name__, (mixin, getattr(plugins, mixin.__name__)), members)


def _blank(mixin: Any, package: str) -> Any:
    return object.__new__(_class_for(mixin, package))


def _is_stock(plugin: object, package: str) -> bool:
    return type(plugin).__name__ in _STOCK and type(plugin).__module__.startswith(f"{package}.")


def as_deepspeed(plugin: Any, package: str, config: DeepSpeedConfig) -> Any:
    """The plugin that takes the place of Lightning's choice, under a DeepSpeed config."""
    if not (isinstance(plugin, DeepSpeedPrecision) or _is_stock(plugin, package)):
        raise TypeError(
            f"A DeepSpeed config cannot be combined with the plugin {type(plugin).__name__}. Pass "
            "precision= a name such as 'bf16-mixed', or use strategy='shardwise'."
        )
    made = _class_for(DeepSpeedPrecision, package)(plugin.precision)
    made.config = config
    return made


def as_fsdp(plugin: Any, package: str) -> Any:
    """The plugin that takes the place of Lightning's choice under FSDP. A program's own is kept."""
    if not _is_stock(plugin, package):
        return plugin
    # Built for 32 bits, since for fp16 the original makes a scaler that only FSDP can use.
    is_scaled = plugin.precision == "16-mixed"
    made = _class_for(FSDPPrecision, package)("32-true" if is_scaled else plugin.precision)
    made.precision = plugin.precision
    if type(plugin).__name__ == "MixedPrecision":
        made.scaler = plugin.scaler
    return made
