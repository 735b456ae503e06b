"""The loss scale of fp16 training, by DeepSpeed's rules."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ._config import Settings

_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass
class LossScaler:
    """A fixed or dynamic loss scale.

    Fields have DeepSpeed's names, which scripts read and its checkpoints hold.
    """

    cur_scale: float = 1.0
    dynamic: bool = False
    scale_window: int = 1000
    min_scale: float = 1.0
    delayed_shift: int = 1
    consecutive_hysteresis: bool = False
    cur_hysteresis: int = 1
    cur_iter: int = 0
    last_overflow_iter: int = -1

    @classmethod
    def configured(cls, settings: Settings, autocast: torch.dtype | None) -> "LossScaler":
        if not settings["fp16.enabled"]:
            if autocast == torch.float16:  # DeepSpeed uses a GradScaler with torch's defaults
                return cls(2.0**16, dynamic=True, scale_window=2000, min_scale=0.0)
            return cls()
        if settings["fp16.loss_scale"]:
            return cls(settings["fp16.loss_scale"])
        return cls(
            2.0 ** settings["fp16.initial_scale_power"],
            dynamic=True,
            scale_window=settings["fp16.loss_scale_window"],
            min_scale=settings["fp16.min_loss_scale"],
            delayed_shift=settings["fp16.hysteresis"],
            consecutive_hysteresis=settings["fp16.consecutive_hysteresis"],
            cur_hysteresis=settings["fp16.hysteresis"],
        )

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    @property
    def is_needed(self) -> bool:
        return self.dynamic or self.cur_scale != 1

    def update_scale(self, overflow: bool) -> None:
        if not self.dynamic:
            return
        if overflow:
            self._back_off()
            self.last_overflow_iter = self.cur_iter
        else:
            clean_steps = self.cur_iter - self.last_overflow_iter - 1
            grows = clean_steps > 0 and clean_steps % self.scale_window == 0
            if grows:
                self.cur_scale *= 2
            if grows or self.consecutive_hysteresis:
                self.cur_hysteresis = self.delayed_shift
        self.cur_iter += 1

    def _back_off(self) -> None:
        if self.cur_hysteresis > 1:
            self.cur_hysteresis -= 1
        elif self.cur_scale > self.min_scale:
            self.cur_scale = max(self.cur_scale / 2, self.min_scale)
        else:
            raise RuntimeError(
                f"Gradients still overflow with the loss scale at its minimum, {self.min_scale:g}. "
                "The run has probably diverged: lower the rate, or train in bf16."
            )

    def state_dict(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in _STATE} if self.dynamic else {}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """Restore a dynamic scale. A fixed one keeps the config's value."""
        if self.dynamic and "cur_iter" in state:
            for name in _STATE:
                setattr(self, name, state.get(name, getattr(self, name)))
