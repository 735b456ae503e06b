"""The AdamW of transformers 4.10, which MMF calls `adam_w`, and its zero-gradient variant."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT


class AdamW(torch.optim.Optimizer):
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
        defaults: dict[str, Any] = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in defaults.items():
            if not value >= 0:
                raise ValueError(f"{name} must be 0 or more, not {value}.")
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"Both betas must be at least 0 and below 1, not {betas}.")
        super().__init__(params, {**defaults, "betas": betas, "correct_bias": correct_bias})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                if param.grad.is_sparse:
                    raise RuntimeError("adam_w needs dense gradients. Use SparseAdam.")
                self._update(param, param.grad, group)
        return loss

    def _update(self, param: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[param]
        if "step" not in state:
            state.update(
                step=0, exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param)
            )
        step = state["step"] = int(state["step"]) + 1
        beta1, beta2 = group["betas"]
        mean = state["exp_avg"].mul_(beta1).add_(grad, alpha=1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        rate = group["lr"]
        # The key is missing after loading a state that torch's AdamW saved.
        if group.get("correct_bias", True):
            rate = rate * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        param.addcdiv_(mean, square.sqrt().add_(group["eps"]), value=-rate)
        if group["weight_decay"]:
            param.add_(param, alpha=-group["lr"] * group["weight_decay"])


class AdamWSkipParamsWithZeroGrad(AdamW):
    """An `adam_w` that leaves a tensor and its state alone when its whole gradient is zero.

    That test needs the whole tensor, so this class must never be declared element-wise.
    """

    def _update(self, param: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> None:
        if grad.any():
            super()._update(param, grad, group)
