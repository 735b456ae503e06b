"""Saved-tensor hooks by which autograd keeps a reference to a weight, and not its memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from shardwise._stage3.parameter import is_sharded
from shardwise._utils import torch_private
from shardwise._utils.devices import autocast_dtype

# Given a weight and the dtype that is wanted: a tensor in whose storage it lies, and its offset.
Read = Callable[[Any, torch.dtype], tuple[Tensor, int]]


class InUse(Protocol):
    """A weight that is unsharded just now."""

    param: Any
    # The addresses of its memory.
    span: range
    used_as: set[torch.dtype]

    @property
    def device(self) -> torch.device: ...


class _Reference(NamedTuple):
    """What is saved in place of a view of a weight, or of its conversion to `dtype`."""

    weight: Any
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    version: int


class SavedWeights:
    """Replaces saved views of some weights by references, which backward resolves by `read`.

    So a block's buffer can be freed after its forward pass. Other tensors go to the hooks that were
    in force, such as activation checkpointing's.

    Checkpointing counts what it is given, in the forward pass and again when it recomputes. A block
    is entered both times, but a weight that had a full copy the first time may be gathered for a
    single operation the second. So these hooks `defer` for such an operation, and pass the weight
    on too.
    """

    def __init__(self, weights: Sequence[InUse], read: Read, defer: bool) -> None:
        self._outer, self._read = torch_private.saved_tensor_hooks(), read
        outer = getattr(self._outer[0], "__self__", None) if self._outer else None
        self._is_on_foreign = self._outer is not None and not isinstance(outer, SavedWeights)
        self._has_foreign: bool = self._is_on_foreign or getattr(outer, "_has_foreign", False)
        self._weights = () if defer and self._has_foreign else weights
        self._casts = bool(weights) and autocast_dtype(weights[0].device) is not None

    def in_force(self) -> saved_tensors_hooks:
        return saved_tensors_hooks(self._pack, self._unpack)

    def stand_in(self) -> None:
        """Take the place of another's hooks, until that ends them.

        An `autograd.Function` saves a parameter after its last operation on it, and hooks that kept
        the parameter itself would give backward a placeholder.
        """
        if self._is_on_foreign:
            hooks = self.in_force()
            hooks.__exit__()
            hooks.__enter__()

    @torch_private.never_intercepted
    def _pack(self, tensor: Tensor) -> Any:
        if is_sharded(tensor):  # itself, it would hold a placeholder by then
            tensor = tensor.detach()
        if type(tensor) is Tensor and (reference := self._refer_to(tensor)):
            return reference
        if self._outer is not None:
            return (self._outer[0](tensor),)
        # Detached, or an output would keep its own node alive.
        kept = tensor if tensor.is_leaf else tensor.detach()
        return kept, torch_private.write_count(tensor)

    def _refer_to(self, tensor: Tensor) -> _Reference | None:
        if not (self._weights and torch_private.has_storage(tensor)):
            return None
        if torch_private.is_unwritten(tensor):  # a buffer, whose address would count as a write
            return None
        address = tensor.data_ptr()
        leaf: Any = None
        if self._casts:
            base = torch_private.view_base(tensor)
            leaf = torch_private.cast_leaf(tensor if base is None else base)
        for weight in self._weights:
            if address not in weight.span and leaf is None:
                continue
            param: Any = weight.param
            if address in weight.span and tensor.dtype == param.dtype:
                offset = (address - weight.span.start) // tensor.itemsize
            elif leaf is param and tensor.device == param.device and _is_alike(tensor, param):
                offset = int(tensor.storage_offset())
            else:
                continue
            weight.used_as.add(tensor.dtype)
            version = torch_private.write_count(param)
            return _Reference(weight, tensor.dtype, tensor.shape, tensor.stride(), offset, version)
        return None

    @torch_private.never_intercepted
    def _unpack(self, saved: Any) -> Tensor:
        if type(saved) is _Reference:
            return self._resolve(saved)
        if self._outer is not None:
            return self._outer[1](saved[0])
        return _require_unchanged(*saved)

    @torch_private.never_compiled
    def _resolve(self, saved: _Reference) -> Tensor:
        with torch_private.without_torch_function():
            _require_unchanged(saved.weight.param, saved.version)
        memory, offset = self._read(saved.weight, saved.dtype)
        if memory.dtype != saved.dtype:
            shape, strides, *_ = saved.weight.kind
            memory, offset = memory.as_strided(shape, strides, offset).to(saved.dtype), 0
        # With a version counter of its own, since the same values may be gathered there again.
        return memory.as_strided(saved.shape, saved.strides, offset + saved.offset).data


def _is_alike(cast: Tensor, param: Tensor) -> bool:
    base = torch_private.view_base(cast)
    return bool((cast if base is None else base).stride() == param.stride())


def _require_unchanged(tensor: Tensor, version: int) -> Tensor:
    """Raise if a saved tensor was written. Autograd leaves this to whoever hooks what it saves."""
    if (now := torch_private.write_count(tensor)) != version:
        raise RuntimeError(
            "A tensor that backward needs has been modified by an inplace operation: one of shape "
            f"{tuple(tensor.shape)} was saved at version {version}, and is now at version {now}."
        )
    return tensor
