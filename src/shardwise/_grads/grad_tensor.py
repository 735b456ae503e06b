"""`p.grad` at stages 2 and 3: a tensor with no memory, which stands for the averaged gradient.

The operators of clips and loss scalers have fast paths, at the end of this file. Any other operator
gathers the full gradient and runs on that as plain torch, so it is right without being listed.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter, is_
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from shardwise._grads.full_grad import Access
from shardwise._utils import torch_private
from shardwise._utils.dtensors import global_of, local_of
from shardwise._utils.strides import is_dense

_DATA: Any = Tensor.data
STAGE_1 = "use stage=1 under DistributedDataParallel, where p.grad is an ordinary tensor"
AS_NEW = (1, False, False)
# A larger factor could bring back what has underflowed in the sums of squares, even in float64.
_LARGEST_FACTOR = 1e30
# Writes that give the same average whether they come before the averaging or after it.
_LINEAR = frozenset(
    f"{prefix}{name}_"
    for prefix in ("", "_foreach_")
    for name in ("add", "sub", "mul", "div", "copy", "fill", "masked_fill", "addcmul")
)


class ReducerLike(Protocol):
    """What a `GradTensor` needs of its `Reducer`, in reducer.py, which documents these."""

    grad_tensors: "list[GradTensor | None]"
    parameters: Any

    @property
    def is_pipelined(self) -> bool: ...
    def on_alias(self, alias: "GradTensor") -> None: ...
    def is_reduced(self, index: int) -> bool: ...
    def before_use(self, index: int) -> None: ...
    def mark_seen(self) -> None: ...
    def full(self, index: int, access: Access) -> Tensor: ...
    def replace(self, index: int, value: Tensor) -> None: ...
    def converted(self, index: int, dtype: torch.dtype, device: torch.device) -> Tensor | None: ...
    def grad_class(self, index: int) -> "type[GradTensor]": ...
    def to_local(self, index: int, value: Tensor) -> Tensor: ...
    def to_placed(self, index: int, local: Tensor) -> Tensor: ...
    def empty(self, grad: "GradTensor") -> Tensor: ...
    def norm_dtype(self, index: int) -> torch.dtype: ...
    def accumulate(self, index: int, gradient: Tensor) -> None: ...
    def norms(self, indices: Sequence[int], order: float) -> Tensor: ...
    def multiply(self, indices: Sequence[int], factor: float | Tensor) -> None: ...
    def clamp(self, indices: Sequence[int], low: float, high: float) -> None: ...
    def zero(self, indices: Sequence[int]) -> None: ...
    def unscale(self, indices: Sequence[int], found_inf: Tensor, factor: Tensor) -> None: ...


class GradTensor(Tensor):
    """Stands for one gradient, from the backward pass that begins it until it is cleared.

    Invariant: it reads as the gradient only while it is the one that its reducer has put in
    `p.grad`, or an alias of that. One that the script keeps past a clear is never used again, so it
    either has its old `value` or raises, and cannot show a later step's gradient.
    """

    # In slots, so that its `__dict__` holds only what has happened to it since it was made.
    __slots__ = ("param_index", "reducer")
    reducer: ReducerLike
    param_index: int
    # Set on an alias, such as `p.grad.data`.
    origin: "GradTensor | None" = None
    # Set once it no longer stands for the gradient, but for this ordinary tensor.
    value: Tensor | None = None
    # Set on the sum `p.grad + addend` that autograd makes with create_graph=True.
    addend: Tensor | None = None
    # An alias of the full gradient. It keeps memory alive that the script uses by its address.
    pin: Tensor | None = None
    # Stood for a gradient that turned out not to exist, and reads as zero.
    is_withdrawn = False
    # Its strides are those of a tensor of the script's, and need not be its parameter's.
    has_own_strides = False

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @classmethod
    @torch_private.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        fast_path = _FAST_PATHS.get(torch_private.operator_name(func))
        result = fast_path(*args, **(kwargs or {})) if fast_path else NotImplemented
        return (
            _run_on_full_tensors(func, args, kwargs or {}) if result is NotImplemented else result
        )

    @property
    def root(self) -> "GradTensor":
        """The grad tensor that was put in `p.grad`: this one, unless it is an alias."""
        return self if self.origin is None else self.origin

    @property
    def is_current(self) -> bool:
        """Whether it still stands for its parameter's gradient."""
        is_plain = self.value is None and self.addend is None
        return is_plain and self.root is self.reducer.grad_tensors[self.param_index]

    @torch_private.never_compiled
    def full(self, access: Access) -> Tensor:
        """Return the full gradient as a plain tensor or a DTensor, which this is an alias of."""
        if self.addend is not None:
            refuse_in_backward("reading a gradient")
        if self.is_current:
            self.reducer.before_use(self.param_index)
        if self.is_current:  # still, now that clearing has been detected
            if access is not Access.WRITE:
                self.reducer.mark_seen()
            full = self.reducer.full(self.param_index, access)
            return self.reducer.to_placed(self.param_index, full)
        if self.value is None and self.root.is_withdrawn:
            self.value = self.reducer.empty(self).zero_()
        if self.value is None:
            raise RuntimeError(
                "This p.grad was kept from earlier, and the gradient has since been cleared. At "
                "stage 2 it holds no values of its own. Keep p.grad.clone() in its place, or "
                f"{STAGE_1}."
            )
        return self.reducer.to_placed(self.param_index, self.value.detach())

    def alias(self, like: Tensor | None = None) -> "GradTensor":
        alias = make_grad_tensor(self.reducer, self.param_index, self if like is None else like)
        alias.origin = self.root
        return alias

    @property
    def data(self) -> Tensor:
        alias: Tensor = _DATA.__get__(self)
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, GradTensor):
            if self.is_current and value.is_current and _is_same_gradient(self, value):
                _DATA.__set__(self, value)  # at most its dtype or device is new
                return
            value = value.full(Access.SHARE)
        if self.origin is None and self.is_current:
            self.reducer.before_use(self.param_index)
        if self.origin is None and self.is_current:
            if value.shape != self.shape or value.layout != torch.strided:
                _refuse_reshaping("Assigning such a tensor to .data")
            value = value if is_dense(value) else value.contiguous()
            local = self.reducer.to_local(self.param_index, value.detach())
            self.reducer.replace(self.param_index, local)
        else:
            self.value = self.reducer.to_local(self.param_index, value.detach())
        self.has_own_strides = True
        _DATA.__set__(self, make_grad_tensor(self.reducer, self.param_index, value))

    # What torch does not dispatch.

    def __repr__(self) -> str:  # type: ignore[override]
        # Debuggers and tracebacks call this, so it does not raise.
        with suppress(RuntimeError):
            return repr(self.full(Access.READ))
        return f"ShardedGradient(shape={tuple(self.shape)}, {self.dtype}, {self.device})"

    def __format__(self, spec: str) -> str:
        return format(self.full(Access.READ), spec) if spec or not self.shape else repr(self)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self.full(Access.READ))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full(Access.SHARE).__reduce_ex__(protocol)

    def __dlpack__(self, **kwargs: Any) -> Any:
        return self.full(Access.SHARE).__dlpack__(**kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        return self.full(Access.SHARE).numpy(force=force)

    def tolist(self) -> Any:
        return self.full(Access.READ).tolist()

    def apply_(self, callable: Any) -> Tensor:
        self.full(Access.WRITE).apply_(callable)
        return self

    def data_ptr(self) -> int:
        return self._pinned().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        # The compiler only describes the gradient of each parameter that it meets.
        is_described = torch_private.is_being_compiled()
        return super().untyped_storage() if is_described else self._pinned().untyped_storage()

    def is_shared(self) -> bool:
        return self.root.pin is not None and bool(self.root.pin.is_shared())

    def _pinned(self) -> Tensor:
        pin = self.root.pin = self.full(Access.SHARE)
        return pin


def make_grad_tensor(reducer: ReducerLike, index: int, like: Tensor) -> GradTensor:
    """Make a grad tensor with the strides of `like`, by which torch picks a view or a copy."""
    strides = None if like.is_contiguous() or not is_dense(like) else like.stride()
    grad: GradTensor = torch_private.storageless_tensor(
        reducer.grad_class(index), like.shape, strides, dtype=like.dtype, device=like.device
    )
    grad.reducer, grad.param_index = reducer, index
    return grad


def signs_of_use(grads: Sequence[GradTensor]) -> Iterator[tuple[int, bool, bool]]:
    """Yield `AS_NEW` for each grad tensor that nothing in torch holds, and nothing has marked."""
    return zip(
        map(torch_private.use_count, grads),
        map(bool, map(vars, grads)),
        map(attrgetter("requires_grad"), grads),
        strict=True,
    )


@torch.inference_mode(False)
def empty_like(grad: Tensor) -> Tensor:
    """Allocate an ordinary tensor with a grad tensor's shape, strides, dtype and device."""
    shape, strides = grad.shape, grad.stride()
    return torch.empty_strided(shape, strides, dtype=grad.dtype, device=grad.device)


def _is_same_gradient(first: GradTensor, second: GradTensor) -> bool:
    return first.reducer is second.reducer and first.param_index == second.param_index


def _run_on_full_tensors(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator with each grad tensor replaced by its full gradient.

    The operator's schema says which arguments it writes, and its results show which it has aliased.
    """
    name, writes = torch_private.operator_name(operator), torch_private.written_arguments(operator)
    # Collectives and custom operators do not always declare what they write.
    undeclared = Access.READ if torch_private.is_aten(operator) else Access.SHARE
    used: list[tuple[GradTensor, Tensor, bool]] = []

    def unwrap(value: Any, is_written: bool) -> Any:
        is_list = isinstance(value, list | tuple)
        return [one(each, is_written) for each in value] if is_list else one(value, is_written)

    def one(value: Any, is_written: bool) -> Any:
        if not isinstance(value, GradTensor):
            return value
        if is_written and torch.Tag.inplace_view in operator.tags and "resize" not in name:
            _refuse_reshaping(name)
        if is_written and name not in _LINEAR:
            value.reducer.mark_seen()
        used.append((value, value.full(Access.WRITE if is_written else undeclared), is_written))
        return used[-1][1]

    plain_args = map(unwrap, args, writes.values())
    result = operator(
        *plain_args, **{key: unwrap(each, writes[key]) for key, each in kwargs.items()}
    )
    outputs = list(result) if isinstance(result, list | tuple) else [result]
    for grad, full, is_written in used:
        if full.shape != grad.shape:
            _refuse_reshaping(name)
        if is_written:
            outputs = [grad if each is full else each for each in outputs]
        elif any(_is_alias(each, full) for each in outputs):
            grad.full(Access.SHARE)
    return type(result)(outputs) if isinstance(result, list | tuple) else outputs[0]


def _is_alias(value: Any, full: Tensor) -> bool:
    local = local_of(value)
    return type(local) is Tensor and torch_private.is_alias(local, local_of(full))


def _refuse_reshaping(operation: str) -> NoReturn:
    raise RuntimeError(
        f"{operation} would change the shape or the memory of p.grad, which at stage 2 is sharded "
        f"like its parameter. Work on p.grad.clone() and assign the result, or {STAGE_1}."
    )


def refuse_in_backward(what: str) -> NoReturn:
    raise RuntimeError(
        f"At stage 2, {what} cannot run inside a backward pass: the gradients are still being "
        f"reduced. Do it after backward, or {STAGE_1}."
    )


class _NoGraph(torch.autograd.Function):
    """Stands for the graph that create_graph=True gives a gradient, and that averaging loses."""

    @staticmethod
    def forward(context: Any, grad: Tensor, param: Tensor) -> Tensor:
        context.mark_dirty(grad)
        return grad

    @staticmethod
    def backward(context: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(
            "The loss depends on a p.grad from backward(create_graph=True). At stage 2 that is the "
            "average over the ranks, and has no graph. Take the penalty on the result of "
            "torch.autograd.grad(loss, parameters, create_graph=True)."
        )


def forbid_differentiation(grad: Tensor | None, param: Tensor) -> None:
    """Make backward through this gradient raise, where it would silently give zero."""
    _NoGraph.apply(grad, param)  # type: ignore[no-untyped-call]


# The fast paths: the operators of clips, loss scalers and autograd, which need no full gradient.
# They are only an optimisation. Each returns NotImplemented for arguments that it cannot serve.


def _by_reducer(tensors: Sequence[Tensor], access: Access) -> dict[ReducerLike | None, list[Any]]:
    """Sort current grad tensors' indices under their reducers, and ordinary tensors under None."""
    found: dict[ReducerLike | None, list[Any]] = {None: []}
    # As a rule they are all the gradients of one optimizer.
    if tensors and isinstance(first := tensors[0], GradTensor) and _is_each(tensors, first.reducer):
        return {**found, first.reducer: list(range(len(tensors)))}
    for tensor in tensors:
        if not isinstance(tensor, GradTensor):
            found[None].append(tensor)
            continue
        reducer, index = tensor.reducer, tensor.param_index
        if tensor is reducer.grad_tensors[index] or tensor.is_current:
            (found.get(reducer) or found.setdefault(reducer, [])).append(index)
        else:
            found[None].append(tensor.full(access))
    return found


def _is_each(tensors: Sequence[Tensor], reducer: ReducerLike) -> bool:
    current = reducer.grad_tensors
    return len(tensors) == len(current) and all(map(is_, tensors, current))


def _write(tensors: Sequence[Tensor], method: str, plain: Callable[..., Any], *args: Any) -> None:
    """Call that method of each reducer for its grad tensors, and `plain` for ordinary tensors."""
    for reducer, operands in _by_reducer(tensors, Access.WRITE).items():
        if operands:
            (plain if reducer is None else getattr(reducer, method))(operands, *args)


def _is_one_number(value: Any) -> bool:
    if isinstance(value, GradTensor):
        return False
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, int | float)


def _norms(tensors: Sequence[Tensor], ord: Any = 2, dtype: torch.dtype | None = None) -> Any:
    if isinstance(ord, complex) or not ord > 0:
        return NotImplemented
    results: dict[ReducerLike | None, Sequence[Tensor]] = {}
    found = _by_reducer(tensors, Access.READ)
    # Now, since a reduction may change which grad tensors are current.
    reducers: list[ReducerLike | None] = list(found)[1:] * len(tensors)
    if found[None] or len(found) > 2:
        reducers = [
            t.reducer if isinstance(t, GradTensor) and t.is_current else None for t in tensors
        ]
    for reducer, operands in found.items():
        if reducer is None:
            each = (torch.linalg.vector_norm(tensor, ord, dtype=dtype) for tensor in operands)
            results[None] = list(map(global_of, each))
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
    factor = factor if type(factor) in (Tensor, float, int) else global_of(factor)
    is_on_host = not isinstance(factor, Tensor) or factor.is_cpu
    if is_on_host and _LARGEST_FACTOR < abs(float(factor)) < math.inf:
        return NotImplemented
    return _write(tensors, "multiply", torch_private.foreach_mul_, factor)


def _divide(tensors: Sequence[Tensor], divisor: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is not None or not _is_one_number(divisor):
        return NotImplemented
    divisor = divisor if type(divisor) in (Tensor, float, int) else global_of(divisor)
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


def _is_autograd_adding(
    grad: Any, gradient: Any, options: dict[str, Any], in_place: bool = False
) -> bool:
    """Tell whether this addition is AccumulateGrad's, or a hook's that runs inside that node.

    In a pipeline every addition in place counts, since zero-bubble schedules accumulate by hand.
    """
    return (
        isinstance(grad, GradTensor)
        and (torch_private.is_accumulating_gradient() or (in_place and grad.reducer.is_pipelined))
        and grad.is_current
        and isinstance(gradient, Tensor)
        and not isinstance(gradient, GradTensor)
        and gradient.shape == grad.shape
        and not options
    )


def _add_in_place(grad: Any, gradient: Any, *rest: Any, **options: Any) -> Any:
    if rest or not _is_autograd_adding(grad, gradient, options, in_place=True):
        return NotImplemented
    grad.reducer.accumulate(grad.param_index, gradient)
    return grad


def _add(grad: Any, gradient: Any, *rest: Any, **options: Any) -> Any:
    """Serve create_graph's `p.grad + gradient`.

    It counts once autograd puts the result in `p.grad`.
    """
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
    """Serve `model.to(...)` with no gather, since the other ranks may have ended long ago."""
    kind = dtype or grad.dtype, device or grad.device
    param = grad.reducer.converted(grad.param_index, *kind) if grad.is_current else None
    return NotImplemented if param is None else grad.alias(like=param)


def _on_one(operation: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if operation([tensor], *args, **kwargs) is NotImplemented else tensor


def _without_values(factory: Callable[..., Tensor], like: Any, **options: Any) -> Any:
    if "out" in options:
        return NotImplemented
    return like.reducer.to_placed(like.param_index, factory(like.reducer.empty(like), **options))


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
_FAST_PATHS: dict[str, Callable[..., Any]] = {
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
