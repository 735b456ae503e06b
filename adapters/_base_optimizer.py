"""The base class of the optimizers that stand in for DeepSpeed's and MMF's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.integration import resolve_set_to_none

Group = dict[str, Any]


class BaseOptimizer(torch.optim.Optimizer):
    """An optimizer that checks its hyperparameters, and calls `_update` for each group.

    Subclasses keep every option in their groups, which is what a sharded copy is built from.
    """

    def __init__(self, params: Any, defaults: Group, set_grad_none: bool = True) -> None:
        for name in ("lr", "eps", "weight_decay"):
            if not defaults.get(name, 0) >= 0:
                raise ValueError(f"{name} must be 0 or more, but is {defaults[name]}.")
        if not all(0 <= beta < 1 for beta in defaults.get("betas", ())):
            raise ValueError(f"betas must be at least 0 and below 1, but are {defaults['betas']}.")
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none

    def zero_grad(
        self, set_to_none: bool | None = None, *, set_grads_to_None: bool | None = None
    ) -> None:
        default = getattr(self, "set_grad_none", True)  # torch pickles no attributes
        super().zero_grad(resolve_set_to_none(set_to_none, set_grads_to_None, default))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            pairs = [(param, param.grad) for param in group["params"] if param.grad is not None]
            if any(grad.is_sparse for _, grad in pairs):
                raise RuntimeError(f"{type(self).__name__} does not take sparse gradients.")
            with torch.no_grad():
                self._update(group, pairs)
        return loss

    def _update(self, group: Group, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """Update each parameter from its gradient."""
        raise NotImplementedError

    def _state_tensor(self, param: Tensor, key: str) -> Tensor:
        state = self.state[param]
        if key not in state:
            state[key] = torch.zeros_like(param)
        tensor: Tensor = state[key]
        return tensor


def arguments(given: Group, but: tuple[str, ...]) -> Group:
    """A constructor's `locals()`, as the defaults of its groups."""
    return {k: v for k, v in given.items() if k not in ("self", "params", "__class__", *but)}


def refuse_amsgrad(amsgrad: bool) -> None:
    if amsgrad:
        raise ValueError("DeepSpeed's optimizers have no amsgrad. Use torch.optim.AdamW for it.")
