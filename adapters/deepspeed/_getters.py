"""What scripts ask an engine about its config. As in DeepSpeed these are methods."""

from typing import Any

import torch

from ._config import Settings
from ._config.components import OWN_OPTIMIZERS
from ._config.review import MICRO, STEPS, TOTAL


class ConfigGetters:
    """The engine's methods that only read its settings."""

    _settings: Settings

    def train_batch_size(self) -> int:
        return int(self._settings[TOTAL])

    def train_micro_batch_size_per_gpu(self) -> int:
        return int(self._settings[MICRO])

    def gradient_accumulation_steps(self) -> int:
        return int(self._settings[STEPS])

    def get_batch_info(self) -> tuple[int, int, int]:
        """The three numbers above."""
        return self._settings[TOTAL], self._settings[MICRO], self._settings[STEPS]

    def managed_gradient_accumulation(self) -> bool:
        return bool(self._settings["managed_gradient_accumulation"])

    def gradient_clipping(self) -> float:
        return float(self._settings["gradient_clipping"])

    def zero_optimization_stage(self) -> int:
        return int(self._settings["zero_optimization.stage"])

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() == 2

    def zero_optimization_partition_weights(self) -> bool:
        return False

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return False

    def zero_cpu_offload(self) -> bool:
        return False

    def fp16_enabled(self) -> bool:
        return bool(self._settings["fp16.enabled"])

    def bfloat16_enabled(self) -> bool:
        return bool(self._settings["bf16.enabled"])

    def torch_autocast_enabled(self) -> bool:
        return bool(self._settings["torch_autocast.enabled"])

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """The parameters' type, and the one that the config accumulates gradients in."""
        dtype = self._settings.dtype or torch.float32
        return dtype, self._settings["data_types.grad_accum_dtype"] or dtype

    def loss_scale(self) -> float:
        """The configured scale, where 0 is dynamic. `optimizer.loss_scale` is the current one."""
        return float(self._settings["fp16.loss_scale"])

    def dynamic_loss_scale(self) -> bool:
        return self.loss_scale() == 0

    def steps_per_print(self) -> int | None:
        return int(self._settings["steps_per_print"]) or None

    def dataloader_drop_last(self) -> bool:
        return bool(self._settings["dataloader_drop_last"])

    def wall_clock_breakdown(self) -> bool:
        return False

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
