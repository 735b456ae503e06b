"""What scripts ask an engine about its config. As in DeepSpeed these are methods."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ._config import Settings
from ._config.components import OWN_OPTIMIZERS
from ._config.keys import GATHER_ON_SAVE, OFFLOAD_OPTIMIZER, STAGE
from ._config.review import MICRO, STEPS, TOTAL

T = TypeVar("T")


def _setting(path: str, kind: Callable[[Any], T]) -> Callable[["ConfigGetters"], T]:
    return lambda self: kind(self._settings[path])


class ConfigGetters:
    """The engine's methods that only read its settings."""

    _settings: Settings

    train_batch_size = _setting(TOTAL, int)
    train_micro_batch_size_per_gpu = _setting(MICRO, int)
    gradient_accumulation_steps = _setting(STEPS, int)
    managed_gradient_accumulation = _setting("managed_gradient_accumulation", bool)
    gradient_clipping = _setting("gradient_clipping", float)
    zero_optimization_stage = _setting(STAGE, int)
    zero_optimization = _setting(STAGE, bool)
    zero_optimization_partition_gradients = _setting(STAGE, lambda stage: stage >= 2)
    zero_optimization_partition_weights = _setting(STAGE, lambda stage: stage == 3)
    fp16_enabled = _setting("fp16.enabled", bool)
    bfloat16_enabled = _setting("bf16.enabled", bool)
    torch_autocast_enabled = _setting("torch_autocast.enabled", bool)
    # The configured scale, where 0 is dynamic. `optimizer.loss_scale` is the current one.
    loss_scale = _setting("fp16.loss_scale", float)
    dynamic_loss_scale = _setting("fp16.loss_scale", lambda scale: scale == 0)
    steps_per_print = _setting("steps_per_print", lambda steps: int(steps) or None)
    dataloader_drop_last = _setting("dataloader_drop_last", bool)
    zero_cpu_offload = _setting(OFFLOAD_OPTIMIZER, lambda device: device == "cpu")
    zero_gather_16bit_weights_on_model_save = _setting(GATHER_ON_SAVE, bool)
    # This engine never times its phases, whatever the config says.
    wall_clock_breakdown = _setting(STAGE, lambda _: False)

    def get_batch_info(self) -> tuple[int, int, int]:
        return self._settings[TOTAL], self._settings[MICRO], self._settings[STEPS]

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """The parameters' type, and the one that the config accumulates gradients in."""
        dtype = self._settings.dtype or torch.float32
        return dtype, self._settings["data_types.grad_accum_dtype"] or dtype

    def optimizer_name(self) -> str | None:
        """DeepSpeed gives its own optimizers' names in lower case."""
        component = self._settings.optimizer
        if component is None:
            return None
        return component.name.lower() if component.name in OWN_OPTIMIZERS else component.name

    def optimizer_params(self) -> dict[str, Any] | None:
        return self._settings.optimizer.params if self._settings.optimizer else None

    def scheduler_name(self) -> str | None:
        return self._settings.scheduler.name if self._settings.scheduler else None

    def scheduler_params(self) -> dict[str, Any] | None:
        return self._settings.scheduler.params if self._settings.scheduler else None
