"""The operations on `p.grad` that do not make it whole: those of clips, loss scalers and autograd.

They are only an optimisation. Each gives NotImplemented for what it cannot serve. Importing this
module puts them in place.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._grads.full_grad import Access
from shardwise._grads.grad_tensor import GradTensor, ReducerLike, empty_like
from shardwise._utils import torch_private

# A larger factor could bring back what has underflowed in the sums of squares, even in float64.
_LARGEST_FACTOR = 1e30


def _by_reducer(tensors: Sequence[Tensor], access: Access) -> dict[ReducerLike | None, list[Any]]:
    """The indices of present handles under their owners, and all else, ordinary, under None."""
    found: dict[ReducerLike | None, list[Any]] = {None: []}
    for tensor in tensors:
        if type(tensor) is not GradTensor:
            found[None].append(tensor)
            continue
        reducer, index = tensor.reducer, tensor.param_index
        if tensor is reducer.grad_tensors[index] or tensor.is_current:
            (found.get(reducer) or found.setdefault(reducer, [])).append(index)
        else:
            found[None].append(tensor.full(access))
    return found


def _write(tensors: Sequence[Tensor], method: str, plain: Callable[..., Any], *args: Any) -> None:
    """Call that method of each owner for its handles, and `plain` for the ordinary tensors."""
    for reducer, operands in _by_reducer(tensors, Access.WRITE).items():
        if operands:
            (plain if reducer is None else getattr(reducer, method))(operands, *args)


def _is_one_number(value: Any) -> bool:
    if type(value) is GradTensor:
        return False
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, int | float)


def _norms(tensors: Sequence[Tensor], ord: Any = 2, dtype: torch.dtype | None = None) -> Any:
    if isinstance(ord, complex) or not ord > 0:
        return NotImplemented
    results: dict[ReducerLike | None, Sequence[Tensor]] = {}
    found = _by_reducer(tensors, Access.READ)
    # Now, since a reduction may change which handles are current.
    reducers = [
        t.reducer if type(t) is GradTensor and (not found[None] or t.is_current) else None
        for t in tensors
    ]
    for reducer, operands in found.items():
        if reducer is None:
            results[None] = [torch.linalg.vector_norm(each, ord, dtype=dtype) for each in operands]
        else:
            first = tensors[reducers.index(reducer)]
            kind = dtype or torch.promote_types(first.dtype, reducer.norm_dtype(operands[0]))
            values = reducer.norms(operands, float(ord)).to(first.device, kind.to_real())
            results[reducer] = values.unbind()
    if len(longest := max(results.values(), key=len)) == len(tensors):
        return list(longest)
    remaining = {reducer: iter(values) for reducer, values in results.items()}
    return [next(remaining[reducer]) for reducer in reducers]


def _norm(
    grad: Tensor,
    ord: Any = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    **options: Any,
) -> Any:
    if (dim and len(dim) < grad.dim()) or "out" in options or not grad.numel():
        return NotImplemented
    norms = _norms([grad], 2 if ord is None else ord, options.get("dtype"))
    if norms is NotImplemented:
        return norms
    return norms[0].reshape([1] * grad.dim()) if keepdim else norms[0]


def _multiply(tensors: Sequence[Tensor], factor: Any) -> Any:
    if not _is_one_number(factor):
        return NotImplemented
    is_on_host = not isinstance(factor, Tensor) or factor.is_cpu
    if is_on_host and _LARGEST_FACTOR < abs(float(factor)) < math.inf:
        return NotImplemented
    return _write(tensors, "multiply", torch_private.foreach_mul_, factor)


def _divide(tensors: Sequence[Tensor], divisor: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is not None or not _is_one_number(divisor):
        return NotImplemented
    if isinstance(divisor, Tensor) and not divisor.is_cpu:
        wide = torch.promote_types(tensors[0].dtype.to_real(), torch.float32)
        return _multiply(tensors, divisor.to(wide).reciprocal())
    return _multiply(tensors, 1 / float(divisor)) if divisor else NotImplemented


def _clamp(tensors: Sequence[Tensor], min: Any = None, max: Any = None) -> Any:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    if not (_is_one_number(low) and _is_one_number(high) and low <= 0 <= high):
        return NotImplemented
    return _write(tensors, "clamp", clamp_each_, float(low), float(high))


def clamp_each_(tensors: Sequence[Tensor], low: float, high: float) -> None:
    for tensor in tensors:
        tensor.clamp_(low, high)


def _zero(tensors: Sequence[Tensor]) -> None:
    _write(tensors, "zero", torch_private.foreach_zero_)


def _unscale(tensors: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    _write(tensors, "unscale", torch_private.check_and_unscale_, found_inf, inverse_scale)


def _is_autograd_adding(grad: Any, gradient: Any, options: dict[str, Any]) -> bool:
    """Or a hook of the script's, which runs inside the same node."""
    return (
        torch_private.is_accumulating_gradient()
        and type(grad) is GradTensor
        and grad.is_current
        and isinstance(gradient, Tensor)
        and type(gradient) is not GradTensor
        and gradient.shape == grad.shape
        and not options
    )


def _add_in_place(grad: Any, gradient: Any, *rest: Any, **options: Any) -> Any:
    if rest or not _is_autograd_adding(grad, gradient, options):
        return NotImplemented
    grad.reducer.accumulate(grad.param_index, gradient)
    return grad


def _add(grad: Any, gradient: Any, *rest: Any, **options: Any) -> Any:
    """It takes effect only if autograd puts the result in `p.grad`, where our hook finds it."""
    if rest or not _is_autograd_adding(grad, gradient, options):
        return NotImplemented
    total = grad.alias()
    total.addend = gradient
    return total


def _alias(grad: GradTensor) -> Any:
    if not grad.is_current:
        return NotImplemented
    grad.reducer.on_alias(alias := grad.alias())
    return alias


def _convert(grad: GradTensor, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    """So `model.to(...)` needs no other rank, which may have ended long ago."""
    kind = dtype or grad.dtype, device or grad.device
    param = grad.reducer.converted(grad.param_index, *kind) if grad.is_current else None
    return NotImplemented if param is None else grad.alias(like=param)


def _on_one(operation: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if operation([tensor], *args, **kwargs) is NotImplemented else tensor


def _without_values(factory: Callable[..., Tensor], like: Tensor, **options: Any) -> Any:
    return NotImplemented if "out" in options else factory(empty_like(like), **options)


def _as_clip(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch_private.profiler_label("shardwise.clip"):
        return operation(*args, **kwargs)


def _clamp_max(tensors: Sequence[Tensor], max: Any) -> Any:
    return _clamp(tensors, None, max)


_IN_PLACE: dict[str, Callable[..., Any]] = {
    "mul_": _multiply,
    "div_": _divide,
    "clamp_": _clamp,
    "clamp_min_": _clamp,
    "clamp_max_": _clamp_max,
    "zero_": _zero,
}
GradTensor.fast_paths = {
    **{name: partial(_on_one, operation) for name, operation in _IN_PLACE.items()},
    "_foreach_norm": partial(_as_clip, _norms),
    "_foreach_mul_": partial(_as_clip, _multiply),
    "_foreach_clamp_min_": partial(_as_clip, _clamp),
    "_foreach_clamp_max_": partial(_as_clip, _clamp_max),
    "_foreach_div_": _divide,
    "_foreach_zero_": _zero,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    "norm": _norm,
    "linalg_vector_norm": _norm,
    "add_": _add_in_place,
    "add": _add,
    "detach": _alias,
    "_to_copy": _convert,
    "zeros_like": partial(_without_values, torch.zeros_like),
    "empty_like": partial(_without_values, torch.empty_like),
}
