"""`p.grad` at stage 2: a tensor of the parameter's shape that stands for the averaged gradient.

It holds no memory. Any operation on it runs as plain torch on the whole gradient, which its owner
provides; `fast_paths.py` spares a few that.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, NoReturn, Protocol

import torch
from torch import Tensor

from shardwise._grads.full_grad import Access
from shardwise._grads.stock_hooks import Listener
from shardwise._utils import torch_private
from shardwise._utils.strides import is_dense

_DATA: Any = Tensor.data
STAGE_1 = "use stage=1 under DistributedDataParallel, where p.grad is an ordinary tensor"


class ReducerLike(Listener, Protocol):
    """One optimizer's sharded gradients, as hooks and handles use them. Parameters go by index."""

    # Each parameter's present handle. Any other is out of date.
    grad_tensors: "list[GradTensor | None]"

    def on_gradient(self, index: int, param: Tensor) -> None: ...
    def on_other_gradient(self, param: Tensor) -> None: ...
    def on_alias(self, alias: "GradTensor") -> None: ...
    def is_reduced(self, index: int) -> bool: ...
    def reduce_accumulated(self, indices: Sequence[int]) -> None: ...
    def full(self, index: int, access: Access) -> Tensor: ...
    def replace(self, index: int, value: Tensor) -> None: ...
    def converted(self, index: int, dtype: torch.dtype, device: torch.device) -> Tensor | None: ...
    def refresh_views(self, indices: Sequence[int]) -> None: ...
    def norm_dtype(self, index: int) -> torch.dtype: ...
    def accumulate(self, index: int, gradient: Tensor) -> None: ...
    def norms(self, indices: Sequence[int], order: float) -> Tensor: ...
    def multiply(self, indices: Sequence[int], factor: float | Tensor) -> None: ...
    def clamp(self, indices: Sequence[int], low: float, high: float) -> None: ...
    def zero(self, indices: Sequence[int]) -> None: ...
    def unscale(self, indices: Sequence[int], found_inf: Tensor, factor: Tensor) -> None: ...


class GradTensor(Tensor):
    """Stands for one gradient, from the backward pass that begins it until it is cleared."""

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
    # An alias of the whole gradient, which keeps memory that is used by its address in place.
    pin: Tensor | None = None
    # Stood for a gradient that turned out not to exist, and reads as zero.
    is_withdrawn = False
    # By operator name. Each gives NotImplemented for arguments that it cannot serve.
    fast_paths: ClassVar[dict[str, Callable[..., Any]]] = {}

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @classmethod
    @torch_private.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        fast_path = cls.fast_paths.get(torch_private.operator_name(func))
        result = fast_path(*args, **(kwargs or {})) if fast_path else NotImplemented
        return (
            _run_on_full_tensors(func, args, kwargs or {}) if result is NotImplemented else result
        )

    @property
    def root(self) -> "GradTensor":
        """The handle that was put in `p.grad`."""
        return self if self.origin is None else self.origin

    @property
    def is_current(self) -> bool:
        is_plain = self.value is None and self.addend is None
        return is_plain and self.root is self.reducer.grad_tensors[self.param_index]

    @torch_private.never_compiled
    def full(self, access: Access) -> Tensor:
        """The ordinary tensor that this is an alias of."""
        if self.addend is not None:
            refuse_in_backward("reading a gradient")
        if self.is_current:
            self.reducer.reduce_accumulated([self.param_index])
        if self.is_current:  # still, now that clearing has been noticed
            return self.reducer.full(self.param_index, access)
        if self.value is None and self.root.is_withdrawn:
            self.value = empty_like(self).zero_()
        if self.value is None:
            raise RuntimeError(
                "This p.grad was kept from earlier, and the gradient has since been cleared. At "
                "stage 2 it holds no values of its own. Keep p.grad.clone() in its place, or "
                f"{STAGE_1}."
            )
        return self.value.detach()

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
            self.reducer.reduce_accumulated([self.param_index])
        if self.origin is None and self.is_current:
            if value.shape != self.shape or value.layout != torch.strided:
                _refuse_reshaping("Assigning such a tensor to .data")
            value = value if is_dense(value) else value.contiguous()
            self.reducer.replace(self.param_index, value.detach())
        else:
            self.value = value.detach()
        _DATA.__set__(self, make_grad_tensor(self.reducer, self.param_index, value))

    # What torch does not dispatch.

    def __repr__(self) -> str:  # type: ignore[override]
        # Debuggers and tracebacks call this, so it neither raises nor begins a reduction.
        with suppress(RuntimeError):
            if not self.is_current or self.reducer.is_reduced(self.param_index):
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
    """With the strides of the whole gradient, by which torch chooses between a view and a copy."""
    strides = None if like.is_contiguous() or not is_dense(like) else like.stride()
    grad: GradTensor = torch_private.storageless_tensor(
        GradTensor, like.shape, strides, dtype=like.dtype, device=like.device
    )
    grad.reducer, grad.param_index = reducer, index
    return grad


def is_as_new(grad: GradTensor, param: Tensor) -> bool:
    """Whether nothing in torch holds it, and nothing has marked it."""
    is_used = torch_private.use_count(grad) > 1 or vars(grad) or grad.requires_grad
    return not is_used and grad.stride() == param.stride()


@torch.inference_mode(False)
def empty_like(grad: Tensor) -> Tensor:
    shape, strides = grad.shape, grad.stride()
    return torch.empty_strided(shape, strides, dtype=grad.dtype, device=grad.device)


def _is_same_gradient(first: GradTensor, second: GradTensor) -> bool:
    return first.reducer is second.reducer and first.param_index == second.param_index


def _run_on_full_tensors(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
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
        elif any(type(each) is Tensor and torch_private.is_alias(each, full) for each in outputs):
            grad.full(Access.SHARE)
    return type(result)(outputs) if isinstance(result, list | tuple) else outputs[0]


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
    _NoGraph.apply(grad, param)  # type: ignore[no-untyped-call]
