"""Fitting optimizer state that was saved by parameter name to a live optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

# The files do not name the optimizer's class, but these options tell the families apart.
_TELLING_OPTIONS = {"betas", "momentum", "eps", "alpha", "rho", "lr_decay"}


def named_members(
    groups: Sequence[Mapping[str, Any]], names: Mapping[Tensor, str]
) -> dict[int, dict[str, Tensor]]:
    """By group index, each parameter under its name. Empty groups are dropped, as in DeepSpeed."""
    return {
        index: {names.get(p, f"#{index}.{i}"): p for i, p in enumerate(group["params"])}
        for index, group in enumerate(groups)
        if group["params"]
    }


def telling_option(saved: Mapping[str, Any], live: Mapping[str, Any]) -> str | None:
    """An option that only one of two groups has, if it shows that their classes differ."""
    odd = (saved.keys() ^ live.keys()) & _TELLING_OPTIONS
    return min(odd) if odd and "lr" in saved else None


def in_shape_of(param: Tensor, state: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter's state in that parameter's shape. DeepSpeed keeps it flat."""

    def shaped(key: str, value: Any) -> Any:
        is_flat = key != "step" and isinstance(value, Tensor) and value.numel() == param.numel()
        return value.reshape(param.shape) if is_flat and value.dim() else value

    return {key: shaped(key, value) for key, value in state.items()}
