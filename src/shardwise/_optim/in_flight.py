"""Guards on parameters whose all-gather may be in flight. The first use of one waits, and lifts it.

The parameter's class shows any use from Python. A few constructors, such as `torch.tensor`, get
past that, as TorchScript and C++ do. So it is also marked as lazily negated, which shows in torch's
dispatcher. Its values are not negated: the mark is taken off before a kernel can act on it.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shardwise._comm.side_stream import run_on_side_stream
from shardwise._stage3.parameter import read_call
from shardwise._utils import overrides, torch_private


class Gathers(Protocol):
    """One optimizer's gathers in flight. Waiting releases the parameters."""

    def wait(self) -> None: ...
    def wait_for(self, params: Sequence[Tensor]) -> None: ...


_GRAD: Any = Tensor.grad
gathers: "weakref.WeakSet[Gathers]" = weakref.WeakSet()


def can_guard(param: Tensor) -> bool:
    """Tell whether a parameter can be guarded. A complex one has negated views of its own."""
    return type(param) is nn.Parameter and not param.is_complex()


def lease_guards(device: torch.device) -> dict[str, overrides.Lease] | None:
    """Return the marks that `guard` needs, or None if torch's dispatcher would not show a use."""
    needed = {
        overrides.BEFORE_COPY: overrides.NEGATED_COPY,
        overrides.BEFORE_ALIAS: overrides.NEGATED_ALIAS,
        "shardwise_before_assignment": overrides.negated_assignment(device),
    }
    leases = {name: lease for name, each in needed.items() if (lease := each.lease(_before_kernel))}
    if len(leases) < len(needed):
        return None
    if lease := overrides.NEW_PARAMETER.lease(_InFlightParameter):
        leases["shardwise_new_parameter"] = lease
    return leases


def guard(params: Sequence[Tensor], marks: dict[str, overrides.Lease]) -> None:
    """Make the next use of each parameter wait for its gather."""
    for param in params:
        # They stay on the storage, since a view may take the negation with it.
        vars(param.untyped_storage()).update(marks)
        torch_private.mark_negated(param, True)
        param.__class__ = _InFlightParameter


def unmark(param: Tensor) -> None:
    """Take the marks off a released parameter's storage, which nothing else may be viewing."""
    marks = vars(param.untyped_storage())
    for name in [name for name, value in marks.items() if isinstance(value, overrides.Lease)]:
        del marks[name]


def release(tensors: Iterable[Any]) -> None:
    for tensor in tensors:
        torch_private.mark_negated(tensor, False)
        if tensor.__class__ is _InFlightParameter:
            tensor.__class__ = nn.Parameter  # type: ignore[assignment]


def _wait_for_all() -> None:
    for each in list(gathers):
        each.wait()


def _before_kernel(tensor: Tensor) -> None:
    _wait_for_all()
    _release_orphans([tensor])


def _release_orphans(tensors: Sequence[Tensor]) -> None:
    """Release tensors that no optimizer knows of, after all that is on the side stream."""
    for device in {tensor.device for tensor in tensors}:
        run_on_side_stream(device, lambda: None)()
    release(tensors)


class _InFlightParameter(nn.Parameter):
    """A parameter while it is guarded."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # as in `type(p)(value)`

    # A model's `zero_grad` uses these for every parameter, and dispatch costs five times as much.

    @property
    def grad(self) -> Any:
        with torch_private.without_torch_function():
            return _GRAD.__get__(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        with torch_private.without_torch_function():
            _GRAD.__set__(self, value)

    @classmethod
    @torch_private.never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        (name, needs_values), kwargs = read_call(func), kwargs or {}
        if not (needs_values or name == "data") or torch_private.is_being_compiled():
            with torch_private.without_torch_function():
                return func(*args, **kwargs)
        params = [each for each in torch_private.leaves((args, kwargs)) if type(each) is cls]
        if not params:  # they are in an object that cannot be looked into
            _wait_for_all()
            with torch_private.without_torch_function():
                return func(*args, **kwargs)
        for each in list(gathers):
            each.wait_for(params)
        _release_orphans([param for param in params if type(param) is cls])
        return func(*args, **kwargs)
