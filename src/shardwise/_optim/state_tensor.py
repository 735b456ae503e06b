"""A tensor in `optimizer.state`: it has the full shape and no memory, and stands for the pieces.

Element-wise writes run on this rank's piece. Views, conversions and element-wise results are only
recorded, so assigning one back needs no gather either. Any other operator gathers the tensor and
runs on that as plain torch, so it is right without being listed.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from shardwise._utils import torch_private

_DATA: Any = Tensor.data
# Element-wise, although torch does not tag them so.
_ALSO_ELEMENTWISE = frozenset({"zero_", "fill_", "copy_", "masked_fill_"})


@dataclass(frozen=True)
class Stored:
    """The tensor under that key of a parameter's state."""

    key: str


@dataclass(frozen=True, eq=False)
class Result:
    """The result of an operator, whose arguments may be expressions too."""

    operator: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    # Which of several results, as of `unbind`.
    place: int | None = None


Expression = Stored | Result


def map_operands(function: Callable[[Any], Any], call: Result) -> Result:
    """Return `call` with `function` applied to every operand that is no `Result` itself."""

    def mapped(value: Any) -> Any:
        return map_operands(function, value) if isinstance(value, Result) else function(value)

    args, kwargs = torch_private.map_leaves(mapped, (call.args, dict(call.kwargs)))
    return Result(call.operator, args, kwargs, call.place)


def operands_of(value: Any) -> list[Any]:
    """Return the operators and the leaves of an expression, depth first."""
    if not isinstance(value, Result):
        return [value]
    leaves = torch_private.leaves((value.args, dict(value.kwargs)))
    return [str(value.operator), *(each for leaf in leaves for each in operands_of(leaf))]


def evaluate(value: Any, entry: Mapping[str, Any]) -> Any:
    """Return an expression's value on that state, which may be full or this rank's pieces."""
    if not isinstance(value, Result):
        return entry[value.key] if isinstance(value, Stored) else value
    args, kwargs = torch_private.map_leaves(
        lambda each: evaluate(each, entry), (value.args, dict(value.kwargs))
    )
    result = value.operator(*args, **kwargs)
    return result if value.place is None else result[value.place]


class StateLike(Protocol):
    """What a `StateTensor` needs of its `UnshardedState`, which documents these."""

    def track(self, tensor: "StateTensor") -> None: ...
    def gather(self, index: int, key: str) -> Tensor: ...
    def edit(self, index: int, key: str, call: Result) -> None: ...
    def assign(self, index: int, key: str, value: Any, keeps_aliases: bool = ...) -> None: ...


class StateTensor(Tensor):
    """An expression over one parameter's state.

    Invariant: it reads as the plain optimizer's tensor would, or raises. An alias of a stored
    tensor follows that. A copy gets its `value` before anything that it depends on changes.
    """

    state: StateLike
    param_index: int
    expression: Expression
    is_copy: bool
    # Set once it no longer stands for the pieces, but for this ordinary tensor.
    value: Tensor | None = None
    # The script has assigned another tensor in place of the one that it is an alias of.
    is_replaced = False

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @classmethod
    @torch_private.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Under inference_mode, operators such as `reshape` and `to` arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        for route in _without_values, _record, _edit_pieces:
            if (result := route(func, args, kwargs)) is not NotImplemented:
                return result
        return _run_on_full_tensors(func, args, kwargs)

    @property
    def keys(self) -> list[str]:
        """The keys of the stored tensors that it depends on."""
        return [each.key for each in operands_of(self.expression) if isinstance(each, Stored)]

    @property
    def is_elementwise(self) -> bool:
        """Whether it still stands for pieces that are cut like the stored ones."""
        is_view = not self.is_copy and isinstance(self.expression, Result)
        return self.value is None and not (self.is_replaced or is_view)

    def full(self, gathered: dict[Any, Tensor] | None = None) -> Tensor:
        """Return its value as an ordinary tensor. Aliases share what is in `gathered`."""
        if self.value is not None:
            return self.value
        if self.is_replaced:
            refuse_replaced("tensor")
        gathered = {} if gathered is None or self.is_copy else gathered
        state, index = self.state, self.param_index
        for key in self.keys:
            if (state, index, key) not in gathered:
                gathered[state, index, key] = state.gather(index, key).to(self.device, copy=True)
        full: Tensor = evaluate(self.expression, {k: gathered[state, index, k] for k in self.keys})
        self.value = full if self.is_copy else None
        return full

    @property
    def data(self) -> Tensor:
        alias: Tensor = _DATA.__get__(self)
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(self.expression, Stored) and self.is_elementwise and not self.is_copy:
            self.state.assign(self.param_index, self.expression.key, value, keeps_aliases=True)
        else:
            self.value = value.full() if isinstance(value, StateTensor) else value.detach()
        _DATA.__set__(self, _storageless(value, value.device))

    # What torch does not dispatch.

    def __repr__(self) -> str:  # type: ignore[override]
        return "<replaced optimizer state>" if self.is_replaced else repr(self.full())

    def __format__(self, spec: str) -> str:
        return format(self.full(), spec)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self.full())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.full().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.full().numpy(force=force)
        if self.value is None:  # a write could not reach the pieces
            array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, **_: Any) -> Any:
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __dlpack__(self, **kwargs: Any) -> Any:
        return self.with_own_memory("DLPack").__dlpack__(**kwargs)

    def data_ptr(self) -> int:
        return self.with_own_memory("data_ptr").data_ptr()

    def apply_(self, callable: Any) -> Tensor:
        return self.copy_(self.full().apply_(callable))

    def with_own_memory(self, use: str) -> Tensor:
        """Return its value for a use that may write unseen, which only a copy allows."""
        if self.value is None and not self.is_copy:
            raise RuntimeError(
                f"{use} needs the memory of a tensor in optimizer.state, which is sharded. Use a "
                "clone() of it, or this rank's pieces in optimizer.local_optimizer.state."
            )
        return self.full()


@torch.inference_mode(False)
def _storageless(like: Tensor, device: torch.device) -> StateTensor:
    tensor: StateTensor = torch_private.storageless_tensor(
        StateTensor, like.shape, like.stride(), dtype=like.dtype, device=device
    )
    return tensor


def make_state_tensor(
    state: StateLike,
    index: int,
    expression: Expression,
    like: Tensor,
    device: torch.device,
    is_copy: bool = False,
) -> StateTensor:
    tensor = _storageless(like, device)
    tensor.state, tensor.param_index = state, index
    tensor.expression, tensor.is_copy = expression, is_copy
    state.track(tensor)
    return tensor


def refuse_replaced(what: str) -> NoReturn:
    raise RuntimeError(
        f"This {what} was kept from optimizer.state, and another has since been assigned in its "
        "place. The state is sharded, so it holds no values of its own. Keep a copy.deepcopy of it."
    )


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _on_meta(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator without values, which gives its result's layout, or its usual error."""
    args, kwargs = torch_private.map_tensors(_meta, (args, kwargs))
    return operator(*args, **kwargs)


def _is_cut_like(value: Any, first: StateTensor) -> bool:
    return (
        isinstance(value, StateTensor)
        and value.is_elementwise
        and (value.state, value.param_index) == (first.state, first.param_index)
        and value.shape == first.shape != ()
    )


def _is_elementwise(operator: Any) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    name = torch_private.operator_name(operator)
    is_listed = name in _ALSO_ELEMENTWISE or (name.startswith("_foreach_") and name.endswith("_"))
    return (torch.Tag.pointwise in operator.tags or is_listed) and not is_random


def _without_values(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Serve `zeros_like`, `new_zeros` and their kind."""
    name = torch_private.operator_name(operator)
    if not (name.endswith("_like") or name.startswith("new_")) or "out" in kwargs:
        return NotImplemented
    return operator(torch.empty_like(_meta(args[0]), device=args[0].device), *args[1:], **kwargs)


def _record(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return a view, a conversion or an element-wise result as a new state tensor."""
    name, operands = torch_private.operator_name(operator), torch_private.leaves((args, kwargs))
    first = next(each for each in operands if isinstance(each, StateTensor))
    others = [each for each in operands if isinstance(each, Tensor) and each is not first]
    if first.value is not None or first.is_replaced or torch_private.writes_any(operator):
        return NotImplemented

    def make(expression: Expression, like: Tensor, is_copy: bool, device: Any = None) -> Tensor:
        place = first.state, first.param_index
        return make_state_tensor(*place, expression, like, device or first.device, is_copy)

    def recorded(place: int | None = None) -> Result:
        call = Result(operator, args, kwargs, place)
        return map_operands(lambda x: x.expression if isinstance(x, StateTensor) else x, call)

    if operator.is_view and not (first.is_copy or others):
        if name in ("detach", "alias"):
            return make(first.expression, first, False)
        views = _on_meta(operator, args, kwargs)
        if isinstance(views, Tensor):
            return make(recorded(), views, False)
        return [make(recorded(place), view, False) for place, view in enumerate(views)]
    if name == "_to_copy" and first.is_elementwise:
        like = _on_meta(operator, args, {**kwargs, "device": None, "pin_memory": None})
        device = torch.empty(0, device=kwargs.get("device") or first.device).device
        if like.stride() == first.stride() and (like.dtype, device) != (first.dtype, first.device):
            cast = Result(operator, (first.expression,), {"dtype": like.dtype})
            return make(first.expression if like.dtype == first.dtype else cast, like, True, device)
    # `clone` is how a script asks for an ordinary tensor.
    elif name != "clone" and _is_elementwise(operator):
        are_alike = all(_is_cut_like(each, first) for each in (first, *others))
        if are_alike and isinstance(like := _on_meta(operator, args, kwargs), Tensor):
            return make(recorded(), like, True)
    return NotImplemented


def _edit_pieces(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an element-wise operator that writes its first argument, on this rank's pieces."""
    writes = list(torch_private.written_arguments(operator).values())
    if not (_is_elementwise(operator) and writes[0] and sum(writes) == 1):
        return NotImplemented
    if isinstance(targets := args[0], list | tuple) and len(targets) > 1:  # a foreach operator
        for place in range(len(targets)):
            operator(*([x[place]] if isinstance(x, list | tuple) else x for x in args), **kwargs)
        return None
    target = targets[0] if isinstance(targets, list | tuple) else targets
    if not (isinstance(target, StateTensor) and target.is_elementwise) or target.is_copy:
        return NotImplemented
    if target is targets:
        _on_meta(operator, args, kwargs)  # so that ranks which hold no piece refuse it too

    def operand(value: Any) -> Any:
        if value is target or _is_cut_like(value, target):
            return value.expression
        return value.full() if isinstance(value, StateTensor) else value

    call = map_operands(operand, Result(operator, args, kwargs))
    target.state.edit(target.param_index, target.keys[0], call)
    return target if target is targets else None


def _run_on_full_tensors(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator on gathered tensors, and put what it writes back into the pieces."""
    if not torch_private.is_aten(operator):  # so it need not declare what it writes
        for each in torch_private.leaves((args, kwargs)):
            if isinstance(each, StateTensor):
                each.with_own_memory(str(operator))
    writes = torch_private.written_arguments(operator)
    gathered: dict[Any, Tensor] = {}
    written: list[tuple[StateTensor, Tensor]] = []

    def unwrap(name: str, value: Any) -> Any:
        def one(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, StateTensor):
                return tensor
            full = tensor.full(gathered)
            written.extend([(tensor, full)] if writes[name] else [])
            return full

        return torch_private.map_tensors(one, value)

    result = operator(
        *map(unwrap, writes, args), **{name: unwrap(name, each) for name, each in kwargs.items()}
    )
    for tensor, full in written:
        if (full.shape, full.stride()) != (tensor.shape, tensor.stride()) and (
            full.shape != tensor.shape or torch.Tag.inplace_view in operator.tags
        ):
            raise RuntimeError(
                f"{operator} would change the shape of a tensor in optimizer.state, which is "
                "sharded like its parameter. Work on a clone() of it."
            )
        if tensor.value is None:
            key, state = tensor.keys[0], tensor.state
            whole = gathered[state, tensor.param_index, key]
            state.edit(tensor.param_index, key, copy_into(key, whole))
    originals = {id(full): tensor for tensor, full in written}
    return torch_private.map_tensors(lambda each: originals.get(id(each), each), result)


def copy_into(key: str, value: Tensor) -> Result:
    return Result(Tensor.copy_, (Stored(key), value), {})
