"""Tensors that only wrap others, as quantised ones do. Their own `nbytes` means nothing."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwise._utils.devices import CPU


def is_bulk(value: Any) -> bool:
    """Tell whether a value is a tensor, and no scalar."""
    return isinstance(value, Tensor) and value.dim() > 0


def is_wrapper(tensor: Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def plain_parts(tensor: Any) -> list[Tensor]:
    """Return the ordinary tensors that hold a tensor's data. For an ordinary one, itself."""
    if not is_wrapper(tensor):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    members = (getattr(tensor, name) for name in names)  # a DTensor lists its mesh too
    return [part for each in members if isinstance(each, Tensor) for part in plain_parts(each)]


def bytes_of(tensor: Tensor) -> int:
    return sum(part.nbytes for part in plain_parts(tensor))


def cloned(tensor: Tensor) -> Tensor:
    """Copy a tensor, of any such subclass, to the CPU."""
    copy = Outline.of(tensor).empty()
    for target, part in zip(plain_parts(copy), plain_parts(tensor), strict=True):
        target.copy_(part)
    return copy


@dataclass(frozen=True)
class Outline:
    """What a tensor is apart from its values. It can be pickled."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    # Of a wrapper: its class, its own facts, its strides and the outlines of its members.
    wrapper: tuple[Any, Any, tuple[int, ...], dict[str, "Outline"]] | None = None

    @classmethod
    def of(cls, tensor: Any) -> "Outline":
        wrapper = None
        if is_wrapper(tensor):
            names, facts = tensor.__tensor_flatten__()
            members = {name: cls.of(getattr(tensor, name)) for name in names}
            wrapper = type(tensor), facts, tensor.stride(), members
        return cls(tuple(tensor.shape), tensor.dtype, bytes_of(tensor), wrapper)

    def empty(self) -> Tensor:
        """Allocate such a tensor on the CPU, with no values yet."""
        if self.wrapper is None:
            return torch.empty(self.shape, dtype=self.dtype, device=CPU)
        kind, facts, strides, members = self.wrapper
        inner = {name: outline.empty() for name, outline in members.items()}
        wrapped: Tensor = kind.__tensor_unflatten__(inner, facts, self.shape, strides)
        return wrapped
