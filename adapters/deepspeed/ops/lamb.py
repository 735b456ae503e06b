"""Stands in for `deepspeed.ops.lamb`."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._base_optimizer import BaseOptimizer, Group, arguments, refuse_amsgrad

__all__ = ["FusedLamb"]


class FusedLamb(BaseOptimizer):
    """LAMB: Adam's update, rescaled for each tensor by the ratio of the two norms.

    As in DeepSpeed, the bias correction scales the whole step, the decay included.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        refuse_amsgrad(amsgrad)
        if max_grad_norm:
            raise ValueError('FusedLamb does not clip. Set "gradient_clipping" in the config.')
        super().__init__(params, arguments(locals(), but=("amsgrad", "max_grad_norm")))

    def _update(self, group: Group, pairs: list[tuple[Tensor, Tensor]]) -> None:
        beta1, beta2 = group["betas"]
        for param, grad in pairs:
            average = self._state_tensor(param, "exp_avg").lerp_(grad, 1 - beta1)
            square = self._state_tensor(param, "exp_avg_sq")
            square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
            step = self.state[param]["step"] = int(self.state[param].get("step", 0)) + 1
            if group["eps_inside_sqrt"]:
                root = square.add(group["eps"]).sqrt_()
            else:
                root = square.sqrt().add_(group["eps"])
            update = average.div(root).add_(param, alpha=group["weight_decay"])
            weight_norm, update_norm = param.norm(), update.norm()
            ratio = (weight_norm / update_norm).clamp(group["min_coeff"], group["max_coeff"])
            update.mul_(torch.where((weight_norm > 0) & (update_norm > 0), ratio, 1.0))
            rate = float(group["lr"])
            if group["bias_correction"]:
                rate *= math.sqrt(1 - beta2**step) / (1 - beta1**step)
            param.sub_(update, alpha=rate)
