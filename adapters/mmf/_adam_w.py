"""The AdamW of transformers 4.10, which MMF calls `adam_w`, and its zero-gradient variant."""

import math

from torch import Tensor
from torch.optim.optimizer import ParamsT

import shardwise

from .._base_optimizer import BaseOptimizer, Group


@shardwise.register_elementwise
class AdamW(BaseOptimizer):
    """MMF's `adam_w`.

    Unlike torch's, it adds `eps` before the bias correction and decays after the update.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
    ) -> None:
        defaults = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "betas": betas}
        super().__init__(params, {**defaults, "correct_bias": correct_bias})

    def _update(self, group: Group, pairs: list[tuple[Tensor, Tensor]]) -> None:
        beta1, beta2 = group["betas"]
        for param, grad in pairs:
            step = self.state[param]["step"] = int(self.state[param].get("step", 0)) + 1
            mean = self._state_tensor(param, "exp_avg").mul_(beta1).add_(grad, alpha=1 - beta1)
            square = self._state_tensor(param, "exp_avg_sq")
            square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
            rate = group["lr"]
            # The key is missing after loading a state that torch's AdamW saved.
            if group.get("correct_bias", True):
                rate = rate * math.sqrt(1 - beta2**step) / (1 - beta1**step)
            param.addcdiv_(mean, square.sqrt().add_(group["eps"]), value=-rate)
            if group["weight_decay"]:
                param.add_(param, alpha=-group["lr"] * group["weight_decay"])


class AdamWSkipParamsWithZeroGrad(AdamW):
    """An `adam_w` that leaves a tensor and its state alone when its gradient is all zeros.

    That test needs the full tensor, so this class must never be declared element-wise.
    """

    def _update(self, group: Group, pairs: list[tuple[Tensor, Tensor]]) -> None:
        super()._update(group, [(param, grad) for param, grad in pairs if grad.any()])
