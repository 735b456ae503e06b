"""The classes that a stage-3 `Parameter` takes on, and tensors that hold a placeholder for data.

A parameter stays the same object. While it is sharded its data is a placeholder, and
`__torch_function__` unshards it for any operation that is not known to read no values.

A few of torch's functions, such as `torch.tensor`, get past `__torch_function__`. So a placeholder
is marked as lazily negated, which makes torch copy it before any kernel reads it, and that copy
raises. Code that takes its address finds NaN.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from shardwise._utils import overrides, torch_private

_UNREADABLE = (
    "A sharded parameter was used in a way that shardwise cannot see, as by torch.tensor(p), "
    "other.data = p, other.set_(p), TorchScript, or saved-tensor hooks inside a block. Pass "
    "p.detach() in its place, or do this inside shardwise.full_parameters(model)."
)
DATA: Any = Tensor.data
_VIEW_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"})
_WITHOUT_VALUES = frozenset(
    {"size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "get_device"}
    | {"is_floating_point", "is_complex", "is_signed", "is_inference", "is_conj", "is_shared"}
    | {"requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"}
    | {"_is_view", "has_names", "__dir__"}
)
_OF_LAYOUT = frozenset({"stride", "is_contiguous", "dim_order", "storage_offset", "is_neg"})
_ALIKE = frozenset({f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn")})
_OF_KIND = frozenset(
    {"new_empty", "new_zeros", "new_ones", "new_full", "_has_compatible_shallow_copy_type"}
)
_CONVERSIONS = frozenset({"to", "cpu", "cuda", "float", "double", "half", "bfloat16"})
# The memory is then used by its address, which nothing shows.
_ADDRESSES = frozenset({"data_ptr", "untyped_storage", "storage", "_typed_storage"})
_OF_MEMORY = _ADDRESSES | {"stride"}
# Functions that autocast runs in 16 bits. A weight that only these use need not travel in more.
_AUTOCAST = frozenset(
    {nn.functional.linear, torch.addmm, torch.mm, torch.bmm, torch.matmul, Tensor.matmul}
    | {getattr(torch, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)}
)
# Takes a deferred tensor, and returns the one whose memory and class it is to take.
Read = Callable[[Tensor], Tensor]


def placeholder(like: Tensor, device: torch.device) -> Tensor:
    """Return a tensor of that shape and dtype which takes one element, and raises if it is read."""
    element = like.new_full((), torch.nan, device=device)
    lease = overrides.NEGATED_COPY.lease(_refuse_read) or overrides.refuse(
        "see every use of a sharded weight", "Use stage=2."
    )
    setattr(element.untyped_storage(), overrides.BEFORE_COPY, lease)
    return torch_private.negated_lazily(element.expand(like.shape))


def _refuse_read(tensor: Tensor) -> NoReturn:
    raise RuntimeError(_UNREADABLE)


class WeightLike(Protocol):
    """What a parameter needs of its `Weight`, in weight.py."""

    # On the meta device, with the strides of the full weight.
    meta: Tensor
    is_pinned: bool
    is_exporting: bool

    @staticmethod
    def using(weights: Sequence[Any], is_shared: bool) -> AbstractContextManager[None]: ...
    @staticmethod
    def call_rounded(weights: Sequence[Any], call: Callable[[], Tensor]) -> Tensor | None: ...
    def need_exact(self) -> None: ...
    def assign(self, value: Tensor) -> None: ...
    def state_dict_entry(self) -> Tensor: ...
    def on_copy(self, param: nn.Parameter) -> None: ...


class UnshardedParameter(nn.Parameter):
    """A stage-3 parameter while it has its full data. Operations on it run at full speed."""

    sharded_weight: WeightLike

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # as in `type(p)(value)`

    @property
    @torch_private.never_compiled
    def data(self) -> Tensor:
        """An alias of the data.

        Its writes move no version counter, so the weight is checksummed while it lives.
        """
        is_shared = not torch_private.is_being_compiled()
        with self.sharded_weight.using([self.sharded_weight], is_shared):
            alias: Tensor = DATA.__get__(self)
        return alias

    @data.setter
    @torch_private.never_compiled
    def data(self, value: Tensor) -> None:
        if value is not self:
            self.sharded_weight.assign(value.data)

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:  # torch does not dispatch it
        plain: list[Any] = [
            each.detach() if isinstance(each, UnshardedParameter) else each for each in args
        ]
        with self.sharded_weight.using([self.sharded_weight], is_shared=False):
            return Tensor.set_(self, *plain, **kwargs)

    def _as_plain(self) -> nn.Parameter:
        return nn.Parameter(self.detach(), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        memo[id(self)] = plain = copy.deepcopy(self._as_plain())
        self.sharded_weight.on_copy(plain)
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self._as_plain()
        vars(plain).update(item for item in vars(self).items() if item[0] != "sharded_weight")
        return plain.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_plain())


class ShardedParameter(UnshardedParameter):
    """A stage-3 parameter while its data is a placeholder."""

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        (name, needs_values), kwargs = read_call(func), kwargs or {}
        if func in _AUTOCAST and "out" not in kwargs and set(types) <= {cls, Tensor}:
            weights = [x.sharded_weight for x in (*args, *kwargs.values()) if type(x) is cls]
            result = (
                weights[0].call_rounded(weights, lambda: func(*args, **kwargs)) if weights else None
            )
            if result is not None:
                return result
        # The compiler gets the placeholder's own strides, since its guards read those in C++.
        is_described = name in _OF_MEMORY and torch_private.is_being_compiled()
        if is_described:
            args[0].sharded_weight.need_exact()  # or each use would break the graph
        if not needs_values or is_described:
            with torch_private.without_torch_function():
                return func(*args, **kwargs)
        if func is torch.autograd.grad:
            return _gradients(*args, **kwargs)
        if args and type(param := args[0]) is ShardedParameter:
            result = _without_gather(name, func, param, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        return _run_on_full_tensors(name, func, args, kwargs)


def read_call(func: Any) -> tuple[str, bool]:
    """Return the name of a tensor function or attribute, and whether it may need the values."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        name = getattr(func.__self__, "__name__", "")
        return name, name in _VIEW_ATTRIBUTES
    return name, name not in _WITHOUT_VALUES


def is_sharded(param: Tensor) -> bool:
    """Tell whether this is a parameter that stage 3 has sharded."""
    return type(param) in (ShardedParameter, UnshardedParameter)


def _without_gather(
    name: str, func: Any, param: ShardedParameter, rest: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Serve a call that needs only the weight's shape or type, or return NotImplemented."""
    weight = param.sharded_weight
    if name in _OF_LAYOUT:
        return func(weight.meta, *rest, **kwargs)
    if name in _ALIKE:
        return func(
            weight.meta, *rest, **{**kwargs, "device": kwargs.get("device") or param.device}
        )
    if name in _OF_KIND:
        return func(_sample(param), *(_sample(x) if is_sharded(x) else x for x in rest), **kwargs)
    if name == "detach" and weight.is_exporting:
        return weight.state_dict_entry()
    if name == "copy_" and rest and rest[0] is param:
        return param
    if name in _CONVERSIONS and "memory_format" not in kwargs:
        with torch_private.hidden_from_checkpointing():
            sample = _sample(param)
            return param if func(sample, *rest, **kwargs) is sample else NotImplemented
    return NotImplemented


def _sample(param: Tensor) -> Tensor:
    with torch_private.hidden_from_checkpointing():
        return torch.empty(0, dtype=param.dtype, device=param.device)


def _run_on_full_tensors(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a function with every sharded parameter among its arguments unsharded."""
    found = (
        each for each in torch_private.leaves((args, kwargs)) if type(each) is ShardedParameter
    )
    if not (weights := list(dict.fromkeys(each.sharded_weight for each in found))):
        raise TypeError(
            f"{name} was given a sharded parameter inside an object that shardwise cannot look "
            "into. Pass it in a list, or call this inside shardwise.full_parameters(model)."
        )
    with weights[0].using(weights, torch_private.may_write_unseen(func) or name in _ADDRESSES):
        for weight in weights:
            weight.is_pinned |= name in _ADDRESSES
        return func(*args, **kwargs)


def _gradients(
    outputs: Any, inputs: Sequence[Any], *rest: Any, materialize_grads: bool = False, **options: Any
) -> tuple[Tensor | None, ...]:
    """Serve `torch.autograd.grad`, whose backward pass must not run with dispatch turned off."""

    def edge(each: Any) -> Any:
        with torch_private.without_torch_function():
            return get_gradient_edge(each) if is_sharded(each) else each

    grad: Callable[..., tuple[Tensor | None, ...]] = torch.autograd.grad
    found = grad(outputs, list(map(edge, inputs)), *rest, **options)
    return tuple(
        torch.zeros_like(each, requires_grad=True) if own is None and materialize_grads else own
        for each, own in zip(inputs, found, strict=True)
    )


class _Deferred(Tensor):
    """A tensor that stands for a weight's values, and gathers them at its next use."""

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, needs_values = read_call(func)
        found = [each for each in torch_private.leaves((args, kwargs)) if type(each) is cls]
        if not (found and (needs_values or name in ("data", "requires_grad_"))):
            with torch_private.without_torch_function():
                return func(*args, **(kwargs or {}))
        for each in found:
            fill(each)
        return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return fill(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return fill(self).__reduce_ex__(protocol)


@torch.inference_mode(False)
def deferred(like: Tensor, device: torch.device, read: Read) -> Tensor:
    """Return a new deferred tensor, which gets its values from `read`."""
    tensor = placeholder(like, device)
    vars(tensor)["read"], tensor.__class__ = read, _Deferred
    return tensor


@torch.inference_mode(False)
def defer(tensor: Tensor, read: Read) -> None:
    """Make an existing tensor deferred. It stays the same object, and gives up its memory."""
    tensor.__class__ = Tensor
    _swap(tensor, placeholder(tensor.detach(), tensor.device))
    vars(tensor)["read"], tensor.__class__ = read, _Deferred


def is_deferred(tensor: Tensor) -> bool:
    return type(tensor) is _Deferred


@torch.inference_mode(False)
def fill(tensor: Any) -> Any:
    """Turn a deferred tensor back into an ordinary one, and return it."""
    if is_deferred(tensor):
        value = vars(tensor)["read"](tensor)
        del vars(tensor)["read"]
        kind, tensor.__class__, value.__class__ = type(value), Tensor, Tensor
        _swap(tensor, value)
        tensor.__class__ = kind
    return tensor


def _swap(tensor: Tensor, new: Tensor) -> None:
    torch_private.swap_tensors(tensor, new.detach().requires_grad_(tensor.requires_grad))
