"""Stands in for `deepspeed.ops.adagrad`."""

from typing import Any

from torch import Tensor

import shardwise

from ..._base_optimizer import BaseOptimizer, Group, refuse_amsgrad
from .adam import require_fp32_states

__all__ = ["DeepSpeedCPUAdagrad"]


@shardwise.register_elementwise
class DeepSpeedCPUAdagrad(BaseOptimizer):
    """Adagrad under the signature of DeepSpeed's CPU class. It runs on any device."""

    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        refuse_amsgrad(amsgrad)
        require_fp32_states(fp32_optimizer_states)
        super().__init__(model_params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})

    def _update(self, group: Group, pairs: list[tuple[Tensor, Tensor]]) -> None:
        for param, grad in pairs:
            decayed = grad.add(param, alpha=group["weight_decay"])
            squares = self._state_tensor(param, "exp_avg_sq").addcmul_(decayed, decayed)
            param.addcdiv_(decayed, squares.sqrt().add_(group["eps"]), value=-float(group["lr"]))
