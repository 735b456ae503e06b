"""`p.grad` at stage 2: a tensor of the parameter's shape that stands for the averaged gradient.

It holds no memory. The operations that clipping, loss scaling and logging need go to its owner, and
none of them waits for the device. Any other ends in `refuse`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from shardwise._utils import torch_private

_FIX = (
    "Get the averaged gradient as an ordinary tensor with optimizer.full_grad(param), on every "
    "rank, or keep full gradients with stage=1 under DistributedDataParallel."
)


class Owner(Protocol):
    """One optimizer's sharded gradients, as hooks and handles use them. Parameters go by index."""

    # Each parameter's present handle. Any other is out of date.
    handles: "list[GradientHandle | None]"

    def on_gradient(self, index: int, param: Tensor) -> None: ...
    def snapshot(self, index: int) -> object: ...
    def norm_dtype(self, index: int) -> torch.dtype: ...
    def accumulate(self, index: int, gradient: Tensor) -> None: ...
    def norms(self, indices: Sequence[int], order: float) -> Tensor: ...
    def multiply(self, indices: Sequence[int], factor: float | Tensor) -> None: ...
    def clamp(self, indices: Sequence[int], low: float, high: float) -> None: ...
    def zero(self, indices: Sequence[int]) -> None: ...
    def unscale(self, indices: Sequence[int], found_inf: Tensor, factor: Tensor) -> None: ...


class GradientHandle(Tensor):
    """Stands for one gradient, from the backward pass that begins it until it is cleared."""

    # Slots, since a handle is made for each parameter in each step.
    __slots__ = ("owner", "param_index")
    owner: Owner
    param_index: int
    # Set on an alias.
    origin: "GradientHandle | None" = None
    # Stood for a gradient that turned out not to exist, and reads as zero.
    is_withdrawn = False
    # Set on a copy, which can be read only while the gradient is as it was.
    snapshot: object = None

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = torch_private.operator_name(func)
        if name not in _OPERATIONS:
            refuse(name)
        with torch_private.profiler_label(_LABELS.get(name)):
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

    def require_current(self) -> None:
        origin = self if self.origin is None else self.origin
        if origin is not self.owner.handles[self.param_index] and not origin.is_withdrawn:
            refuse_outdated()
        if self.snapshot is not None and self.snapshot is not self.owner.snapshot(self.param_index):
            refuse_outdated()


torch_private.allow_foreach(GradientHandle)


def make_handle(
    owner: Owner, index: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> GradientHandle:
    handle: GradientHandle = torch_private.storageless_tensor(
        GradientHandle, shape, dtype=dtype, device=device
    )
    handle.owner, handle.param_index = owner, index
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
    shape = handle.shape if shape is None else shape
    alias = make_handle(
        handle.owner, handle.param_index, shape, dtype or handle.dtype, device or handle.device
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
    if copy.snapshot is None:
        copy.snapshot = handle.owner.snapshot(handle.param_index)
    return copy


def _by_owner(tensors: Sequence[Tensor], writing: bool) -> dict[Owner | None, list[Any]]:
    """The handles' indices under their owners, and ordinary tensors under None."""
    found: dict[Owner | None, list[Any]] = {None: []}
    for tensor in tensors:
        if type(tensor) is not GradientHandle:
            found[None].append(tensor)
            continue
        owner, index = tensor.owner, tensor.param_index
        if tensor is not owner.handles[index]:
            tensor.require_current()
            if writing and tensor.snapshot is not None:
                refuse("writing to a copy of it")
        (found.get(owner) or found.setdefault(owner, [])).append(index)
    return found


def _write(tensors: Sequence[Tensor], method: str, plain: Callable[..., Any], *args: Any) -> None:
    """Call that method of each owner for its handles, and `plain` for the ordinary tensors."""
    for owner, members in _by_owner(tensors, writing=True).items():
        if members:
            (plain if owner is None else getattr(owner, method))(members, *args)


def _require_number(value: Any, operation: str) -> None:
    if not isinstance(value, int | float | Tensor):
        refuse(f"{operation} with a {type(value).__name__}")
    if isinstance(value, Tensor) and (
        isinstance(value, GradientHandle) or value.numel() != 1 or value.is_complex()
    ):
        refuse(f"{operation} with a tensor that is not one real number")


def _number(value: Any, operation: str) -> float:
    _require_number(value, operation)
    return float(value)


def _norms(
    tensors: Sequence[Tensor], ord: float = 2, dtype: torch.dtype | None = None
) -> list[Tensor]:
    if not ord > 0:
        refuse(f"a norm of order {ord}")
    results: dict[Owner | None, Sequence[Tensor]] = {}
    for owner, members in _by_owner(tensors, writing=False).items():
        if owner is None:
            results[None] = [torch.linalg.vector_norm(each, ord, dtype=dtype) for each in members]
        else:
            first = next(each for each in tensors if getattr(each, "owner", None) is owner)
            kind = dtype or torch.promote_types(first.dtype, owner.norm_dtype(members[0]))
            values = owner.norms(members, float(ord)).to(first.device, kind.to_real())
            results[owner] = values.unbind()
    if len(whole := max(results.values(), key=len)) == len(tensors):
        return list(whole)
    remaining = {owner: iter(values) for owner, values in results.items()}
    return [next(remaining[t.owner if type(t) is GradientHandle else None]) for t in tensors]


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
    _require_number(factor, "mul_")
    _write(tensors, "multiply", torch_private.foreach_mul_, factor)


def _divide(tensors: Sequence[Tensor], divisor: Any, rounding_mode: str | None = None) -> None:
    if rounding_mode is not None:
        refuse("div_ with a rounding_mode")
    _require_number(divisor, "div_")
    if isinstance(divisor, Tensor) and not divisor.is_cpu:
        wide = torch.promote_types(tensors[0].dtype.to_real(), torch.float32)
        _multiply(tensors, divisor.to(wide).reciprocal())
    else:
        number = float(divisor)
        _multiply(tensors, 1 / number if number else math.copysign(math.inf, number))


def _clamp(tensors: Sequence[Tensor], min: Any = None, max: Any = None) -> None:
    low = -math.inf if min is None else _number(min, "clamp_")
    high = math.inf if max is None else _number(max, "clamp_")
    if not low <= 0 <= high:
        refuse("clamp_ to a range that does not hold 0")
    _write(tensors, "clamp", lambda plain, *bounds: [t.clamp_(*bounds) for t in plain], low, high)


def _fill(tensors: Sequence[Tensor], value: Any = 0) -> None:
    if _number(value, "fill_") != 0:
        refuse("fill_ with anything but 0")
    _write(tensors, "zero", torch_private.foreach_zero_)


def _unscale(tensors: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    _write(tensors, "unscale", torch_private.check_and_unscale_, found_inf, inverse_scale)


def _accumulate(handle: Tensor, gradient: Tensor, alpha: float = 1) -> Tensor:
    if not (isinstance(handle, GradientHandle) and torch_private.is_accumulating_gradient()):
        refuse("add")
    if alpha != 1 or isinstance(gradient, GradientHandle) or not isinstance(gradient, Tensor):
        refuse("add")
    handle.require_current()
    handle.owner.accumulate(handle.param_index, gradient)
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
    "clamp_max_": lambda tensors, max: _clamp(tensors, None, max),
    "zero_": _fill,
    "fill_": _fill,
}
# The stock clips' operations.
_LABELS = dict.fromkeys(
    ("_foreach_norm", "_foreach_mul_", "_foreach_clamp_min_", "_foreach_clamp_max_"),
    "shardwise.clip",
)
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
