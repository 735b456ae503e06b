"""`p.grad` at stage 2: a tensor of the parameter's shape that stands for the averaged gradient.

It holds no memory. The operations that clipping, loss scaling and logging need go to its keeper;
any other raises.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor

from shardwise import _torch_private
from shardwise._gradients.ledger import Indices
from shardwise._transport.group import Numbers

# Handles in one call, from which it pays to look them up together.
_MANY = 4
_FIX = (
    "Get the averaged gradient as an ordinary tensor with optimizer.full_grad(param), on every "
    "rank, or keep full gradients with stage=1 under DistributedDataParallel."
)


class Keeper(Protocol):
    # Each parameter's present handle. Any other is out of date.
    handles: "list[GradientHandle | None]"

    def version(self, index: int) -> int: ...
    def norm_dtype(self, index: int) -> torch.dtype: ...
    def accumulate(self, index: int, gradient: Tensor) -> None: ...
    def norms(self, indices: Indices, order: float) -> Numbers: ...
    def multiply(self, indices: Indices, factor: float) -> None: ...
    def clamp(self, indices: Indices, low: float, high: float) -> None: ...
    def zero(self, indices: Indices) -> None: ...


class GradientHandle(Tensor):
    keeper: Keeper
    index: int  # type: ignore[assignment]
    # Set on an alias.
    origin: "GradientHandle | None" = None
    # Stood for a gradient that turned out not to exist, and reads as zero.
    is_withdrawn = False
    # Set on a copy, which can be read only while the gradient is as it was.
    copied_at: int | None = None

    __torch_function__ = _torch_private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = _torch_private.operator_name(func)
        if name not in _OPERATIONS:
            refuse(name)
        return _OPERATIONS[name](*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedGradient(shape={tuple(self.shape)}, {self.dtype}, {self.device})"

    def __deepcopy__(self, memo: Any) -> NoReturn:
        refuse("deepcopy")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse("pickle")

    def numpy(self, *, force: bool = False) -> NoReturn:
        refuse("numpy")

    def tolist(self) -> NoReturn:
        refuse("tolist")

    def is_current(self) -> bool:
        origin = self if self.origin is None else self.origin
        if origin is not self.keeper.handles[self.index] and not origin.is_withdrawn:
            return False
        return self.copied_at is None or self.copied_at == self.keeper.version(self.index)


_torch_private.allow_foreach(GradientHandle)


def make_handle(keeper: Keeper, index: int, like: Tensor) -> GradientHandle:
    handle = _torch_private.storageless_tensor(GradientHandle, like.shape, like.dtype, like.device)
    handle.keeper, handle.index = keeper, index
    return handle


def refuse(operation: str) -> NoReturn:
    raise RuntimeError(
        f"p.grad is sharded between the ranks (stage 2), and does not support {operation}. {_FIX}"
    )


def refuse_outdated() -> NoReturn:
    raise RuntimeError(
        "This sharded gradient was kept from earlier, or belongs to another parameter. It holds no "
        f"values of its own, and the gradient has since been changed or cleared. {_FIX}"
    )


def _alias(
    handle: GradientHandle,
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> GradientHandle:
    alias = _torch_private.storageless_tensor(
        GradientHandle,
        handle.shape if shape is None else shape,
        dtype or handle.dtype,
        device or handle.device,
    )
    vars(alias).update({"origin": handle, **vars(handle)})
    return alias


def _view(handle: GradientHandle, shape: Sequence[int]) -> GradientHandle:
    return _alias(handle, torch.empty(handle.shape, device="meta").view(shape).shape)


def _copy(
    handle: GradientHandle,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: Any,
) -> GradientHandle:
    if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
        refuse(f"a cast to {dtype}")
    copy = _alias(handle, None, dtype, device)
    if copy.copied_at is None:
        copy.copied_at = handle.keeper.version(handle.index)
    return copy


def _by_keeper(
    tensors: Sequence[Tensor], writing: bool
) -> Iterator[tuple[Keeper, Indices, Sequence[int]]]:
    """For each keeper: its handles' parameters, and their places in `tensors`."""
    if len(tensors) > _MANY and isinstance(first := tensors[0], GradientHandle):
        # Nearly always one optimizer's present handles, which identity alone can tell.
        index_of = dict(zip(map(id, first.keeper.handles), count()))
        known = list(map(index_of.get, map(id, tensors)))
        if None not in known:
            yield first.keeper, np.array(known, dtype=np.intp), range(len(tensors))
            return
    found: dict[Keeper, tuple[list[int], list[int]]] = {}
    for place, tensor in enumerate(tensors):
        if isinstance(tensor, GradientHandle):
            if not tensor.is_current():
                refuse_outdated()
            if writing and tensor.copied_at is not None:
                refuse("writing to a copy of it")
            indices, places = found.get(tensor.keeper) or found.setdefault(tensor.keeper, ([], []))
            indices.append(tensor.index)
            places.append(place)
    for keeper, (indices, places) in found.items():
        yield keeper, np.array(indices, dtype=np.intp), places


def _ordinary(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if type(tensor) is not GradientHandle]


class _LastFactor:
    """Clipping tensor by tensor passes one factor again and again: wait for its device once."""

    tensor: Tensor | None = None
    version = 0
    value = 0.0


def _number(value: Any, operation: str) -> float:
    if not isinstance(value, Tensor):
        if not isinstance(value, int | float):
            refuse(f"{operation} with a {type(value).__name__}")
        return float(value)
    if isinstance(value, GradientHandle) or value.numel() != 1 or value.is_complex():
        refuse(f"{operation} with a tensor that is not one real number")
    if value.is_cpu or value.is_inference():
        return float(value)
    version = _torch_private.tensor_version(value)
    if _LastFactor.tensor is not value or _LastFactor.version != version:
        _LastFactor.tensor, _LastFactor.version, _LastFactor.value = value, version, float(value)
    return _LastFactor.value


def _norms(
    tensors: Sequence[Tensor], ord: float = 2, dtype: torch.dtype | None = None
) -> list[Tensor]:
    if not ord > 0:
        refuse(f"a norm of order {ord}")
    results: list[Any] = [None] * len(tensors)
    for keeper, indices, places in _by_keeper(tensors, writing=False):
        first = tensors[places[0]]
        kind = dtype or torch.promote_types(first.dtype, keeper.norm_dtype(int(indices[0])))
        values = torch.from_numpy(keeper.norms(indices, float(ord))).to(kind.to_real())
        scalars = values.to(first.device, non_blocking=True).unbind()
        if len(places) == len(tensors):
            return list(scalars)
        for place, value in zip(places, scalars, strict=True):
            results[place] = value
    return [
        torch.linalg.vector_norm(tensor, ord, dtype=dtype) if result is None else result
        for tensor, result in zip(tensors, results, strict=True)
    ]


def _norm(
    handle: GradientHandle,
    ord: float | None = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if dim and len(dim) < handle.dim():
        refuse("a norm over some dimensions only")
    (norm,) = _norms([handle], 2 if ord is None else ord, dtype)
    return norm.reshape([1] * handle.dim()) if keepdim else norm


def _multiply(tensors: Sequence[Tensor], factor: Any) -> None:
    if isinstance(factor, list):
        for tensor, each in zip(tensors, factor, strict=True):
            _multiply([tensor], each)
        return
    number = _number(factor, "mul_")
    for keeper, indices, _ in _by_keeper(tensors, writing=True):
        keeper.multiply(indices, number)
    if others := _ordinary(tensors):
        _torch_private.foreach_mul_(others, factor)


def _divide(tensors: Sequence[Tensor], divisor: Any, rounding_mode: str | None = None) -> None:
    if rounding_mode is not None:
        refuse("div_ with a rounding_mode")
    number = _number(divisor, "div_")
    _multiply(tensors, 1 / number if number else math.copysign(math.inf, number))


def _clamp(tensors: Sequence[Tensor], min: Any = None, max: Any = None) -> None:
    low = -math.inf if min is None else _number(min, "clamp_")
    high = math.inf if max is None else _number(max, "clamp_")
    if not low <= 0 <= high:
        refuse("clamp_ to a range that does not hold 0")
    for keeper, indices, _ in _by_keeper(tensors, writing=True):
        keeper.clamp(indices, low, high)
    for tensor in _ordinary(tensors):
        tensor.clamp_(low, high)


def _clamp_max(tensors: Sequence[Tensor], max: Any) -> None:
    _clamp(tensors, None, max)


def _zero(tensors: Sequence[Tensor]) -> None:
    for keeper, indices, _ in _by_keeper(tensors, writing=True):
        keeper.zero(indices)
    for tensor in _ordinary(tensors):
        tensor.zero_()


def _fill(tensors: Sequence[Tensor], value: Any) -> None:
    if _number(value, "fill_") != 0:
        refuse("fill_ with anything but 0")
    _zero(tensors)


def _unscale(tensors: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    factor = _number(inverse_scale, "unscaling")
    for keeper, indices, _ in _by_keeper(tensors, writing=True):
        if not np.isfinite(keeper.norms(indices, 2.0)).all():
            found_inf.fill_(1)
        keeper.multiply(indices, factor)
    if others := _ordinary(tensors):
        _torch_private.check_and_unscale_(others, found_inf, inverse_scale)


def _accumulate(handle: Tensor, gradient: Tensor, alpha: float = 1) -> Tensor:
    if not (isinstance(handle, GradientHandle) and _torch_private.is_accumulating_gradient()):
        refuse("add")
    if alpha != 1 or isinstance(gradient, GradientHandle) or not isinstance(gradient, Tensor):
        refuse("add")
    if not handle.is_current():
        refuse_outdated()
    handle.keeper.accumulate(handle.index, gradient)
    return handle


def _on_one(operation: Callable[..., None]) -> Callable[..., Tensor]:
    def apply(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        operation([tensor], *args, **kwargs)
        return tensor

    return apply


def _like(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def make(handle: GradientHandle, **kwargs: Any) -> Tensor:
        dtype, device = kwargs.get("dtype") or handle.dtype, kwargs.get("device") or handle.device
        return factory(handle.shape, dtype=dtype, device=device)

    return make


_IN_PLACE: dict[str, Callable[..., None]] = {
    "mul_": _multiply,
    "div_": _divide,
    "clamp_": _clamp,
    "clamp_min_": _clamp,
    "clamp_max_": _clamp_max,
    "zero_": _zero,
    "fill_": _fill,
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _on_one(operation) for name, operation in _IN_PLACE.items()},
    **{f"_foreach_{name}": operation for name, operation in _IN_PLACE.items()},
    "detach": _alias,
    "alias": _alias,
    "view": _view,
    "clone": _copy,
    "_to_copy": _copy,
    "zeros_like": _like(torch.zeros),
    "empty_like": _like(torch.empty),
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "_foreach_norm": _norms,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "add_": _accumulate,
    # With create_graph=True autograd adds out of place.
    "add": _accumulate,
}
