"""Stands in for `deepspeed.ops.lion`."""

from typing import Any

from torch import Tensor

import shardwise

from ..._base_optimizer import BaseOptimizer, Group
from .adam import require_fp32_states

__all__ = ["DeepSpeedCPULion", "FusedLion"]


@shardwise.register_elementwise
class FusedLion(BaseOptimizer):
    """Lion: each weight moves by the rate, against the sign of its smoothed gradient."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        super().__init__(params, defaults, set_grad_none)

    def _update(self, group: Group, pairs: list[tuple[Tensor, Tensor]]) -> None:
        beta1, beta2 = group["betas"]
        rate = float(group["lr"])
        for param, grad in pairs:
            average = self._state_tensor(param, "exp_avg")
            param.mul_(1 - rate * group["weight_decay"])
            param.sub_(average.lerp(grad, 1 - beta1).sign_(), alpha=rate)
            average.lerp_(grad, 1 - beta2)


@shardwise.register_elementwise
class DeepSpeedCPULion(FusedLion):
    """The same update under the signature of DeepSpeed's CPU class. It runs on any device."""

    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        fp32_optimizer_states: bool = True,
    ) -> None:
        require_fp32_states(fp32_optimizer_states)
        super().__init__(model_params, lr, betas, weight_decay)
