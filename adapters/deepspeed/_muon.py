"""What a config's "Muon" means: Muon for the hidden matrices, and Adam for everything else."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._base_optimizer import BaseOptimizer, Group
from .ops.adam import adam_update

# DeepSpeed's coefficients and count, which were tuned together.
_QUINTIC = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5


class Muon(BaseOptimizer):
    """Muon for the groups that set "use_muon", and Adam for the rest; see `split_for_muon`."""

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        muon_lr: float | None = None,
        adam_lr: float | None = None,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        ns_method: str = "gram",
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-10,
        adam_w_mode: bool = True,
    ) -> None:
        if ns_method not in ("gram", "standard"):
            raise ValueError(f"ns_method must be 'gram' or 'standard', but is {ns_method!r}.")
        muon_half = {
            "lr": next(rate for rate in (muon_lr, lr, 0.02) if rate is not None),
            "momentum": momentum,
            "ns_method": ns_method,
        }
        adam_half = {
            "lr": next(rate for rate in (adam_lr, lr, 3e-4) if rate is not None),
            "betas": betas,
            "eps": eps,
            "adam_w_mode": adam_w_mode,
        }
        groups = [
            {**(muon_half if group.get("use_muon") else adam_half), **group}
            for group in _as_groups(params)
        ]
        super().__init__(groups, {"weight_decay": weight_decay})

    def _update(self, group: Group, pairs: list[tuple[Tensor, Tensor]]) -> None:
        if not group.get("use_muon"):
            adam_update(self, group, pairs)
            return
        rate, momentum = float(group["lr"]), group["momentum"]
        for param, grad in pairs:
            average = self._state_tensor(param, "momentum_buffer").lerp_(grad, 1 - momentum)
            update = grad.lerp(average, momentum)
            # A convolution's filters count as one matrix; any other stack, as several.
            update = _orthogonalize(update.flatten(1) if update.ndim == 4 else update, group)
            param.mul_(1 - rate * group["weight_decay"])
            param.sub_(update.reshape(param.shape), alpha=rate)


def split_for_muon(params: Iterable[Any], model: nn.Module) -> Iterator[Group]:
    """Cut each group in two, in DeepSpeed's order, so that its checkpoints and rate lists fit."""
    hidden = {
        id(param)
        for name, param in model.named_parameters()
        if param.ndim >= 2 and "embed" not in name.lower() and "lm_head" not in name.lower()
    }
    for group in _as_groups(params):
        trainable = [param for param in group["params"] if param.requires_grad]
        matrices = [param for param in trainable if id(param) in hidden]
        matrices.sort(key=lambda param: param.shape, reverse=True)
        rest = [param for param in trainable if id(param) not in hidden]
        for half, use_muon in ((matrices, True), (rest, False)):
            if half:
                yield {**group, "params": half, "use_muon": use_muon}


def _as_groups(params: Iterable[Any]) -> list[Group]:
    items = list(params)
    return items if items and isinstance(items[0], dict) else [{"params": items}]


def _orthogonalize(update: Tensor, group: Group) -> Tensor:
    """Orthogonalize the update by Newton-Schulz iteration.

    DeepSpeed's two methods use one polynomial, and on a GPU differ in dtype: fp16 or bf16.
    """
    rows, columns = update.shape[-2:]
    x = (update.mT if rows > columns else update).float()
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    if x.is_cuda:
        x = x.to(torch.float16 if group["ns_method"] == "gram" else torch.bfloat16)
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    result: Tensor = x.mT * math.sqrt(rows / columns) if rows > columns else x
    return result.to(update.dtype)
