"""Stands in for `deepspeed.ops.adam`, on torch's own Adam kernels."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw

import shardwise

from ..._base_optimizer import BaseOptimizer, Group, arguments, refuse_amsgrad

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]

# Any beta to this power is 0, so a kernel that is given this step count corrects no bias.
_ENDLESS_STEPS = 1e30


@shardwise.register_elementwise
class FusedAdam(BaseOptimizer):
    """AdamW with no decay by default; `adam_w_mode=False` adds the decay to the gradient."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        refuse_amsgrad(amsgrad)
        defaults = arguments(locals(), but=("amsgrad", "set_grad_none"))
        super().__init__(params, defaults, set_grad_none)

    def _update(self, group: Group, pairs: list[tuple[Tensor, Tensor]]) -> None:
        adam_update(self, group, pairs)


@shardwise.register_elementwise
class DeepSpeedCPUAdam(FusedAdam):
    """The same update under the signature of DeepSpeed's CPU class. It runs on any device."""

    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        require_fp32_states(fp32_optimizer_states)
        super().__init__(
            model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
        )


def require_fp32_states(fp32_optimizer_states: bool) -> None:
    if not fp32_optimizer_states:
        raise ValueError(
            "fp32_optimizer_states=False is not supported: state has the weights' type. "
            "For 16-bit state, pass master_weights=False to initialize()."
        )


def adam_update(optimizer: BaseOptimizer, group: Group, pairs: list[tuple[Tensor, Tensor]]) -> None:
    rows_by_kernel: dict[bool, list[list[Tensor]]] = defaultdict(list)
    for param, grad in pairs:
        moments = [optimizer._state_tensor(param, key) for key in ("exp_avg", "exp_avg_sq")]
        row = [param, grad, *moments]
        fused = (param.is_cuda or param.is_cpu) and all(t.is_contiguous() for t in row)
        state = optimizer.state[param]
        step = state["step"] = torch.as_tensor(
            state.get("step", 0), dtype=torch.float32, device=param.device if fused else "cpu"
        )
        if not group.get("bias_correction", True):
            step = torch.full_like(step.add_(1), _ENDLESS_STEPS)
        rows_by_kernel[fused].append([*row, step])
    for fused, rows in rows_by_kernel.items():
        params, grads, averages, squares, steps = map(list, zip(*rows, strict=True))
        (adamw if group["adam_w_mode"] else adam)(
            params,
            grads,
            averages,
            squares,
            [],
            steps,
            fused=fused,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
