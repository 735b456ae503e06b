"""Every change that shardwise makes to torch for the whole process.

Importing shardwise changes nothing. An override is installed when its first user takes a lease on
it, tries itself out before that user relies on it, and is undone when its last user closes.
docs/architecture.md lists them for users.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from itertools import product
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise._utils import torch_private
from shardwise._utils.devices import CPU

_lock = threading.RLock()
_installed: "dict[Override, ExitStack]" = {}


class Lease:
    """One user's hold on an override. It lasts until `close`, or until nothing refers to it."""

    def __init__(self, override: "Override", callback: Any) -> None:
        self._override, self.callback = override, callback

    def close(self) -> None:
        """End the lease, and undo the override if no other user has one."""
        self._override.leases.pop(self, None)
        self._override.undo_if_unused()


class Override:
    """One change to torch.

    Invariant: it is installed whenever a lease on it exists, and does nothing while none does. A
    lease that is only dropped undoes nothing, since the garbage collector may run inside the very
    kernel or hook that would be removed. `restore_torch` sees to those at the next `close`.

    Args:
        install: Makes the change, and pushes what undoes it onto the stack.
        works: Tries the installed change out, and tells whether it had its effect.
    """

    def __init__(self, install: Callable[[ExitStack], None], works: Callable[[], bool]) -> None:
        self._install, self._works = install, works
        # In the order of their making.
        self.leases: weakref.WeakKeyDictionary[Lease, None] = weakref.WeakKeyDictionary()
        # None until the first use.
        self.holds: bool | None = None

    def lease(self, callback: Any = None) -> Lease | None:
        """Install the override if need be. Returns None if it does not hold on this torch."""
        with _lock:
            # First, since the collector may end the only other lease at any moment.
            self.leases[lease := Lease(self, callback)] = None
            if self not in _installed and self.holds is not False:
                self._try_to_install()
            return lease if self.holds else None

    def _try_to_install(self) -> None:
        with ExitStack() as undo:
            try:
                self._install(undo)
                with torch_private.without_dispatch_modes(), torch.inference_mode(False):
                    self.holds = self.holds or self._works()
            except (AttributeError, LookupError, RuntimeError, TypeError):  # torch has changed
                self.holds = False
            if self.holds:
                _installed[self] = undo.pop_all()

    def undo_if_unused(self) -> None:
        with _lock:
            if not self.leases and (undo := _installed.pop(self, None)):
                undo.close()

    def callbacks(self) -> list[Any]:
        return list(dict.fromkeys(lease.callback for lease in list(self.leases)))


def restore_torch() -> None:
    """Undo every override that has no user left."""
    for override in list(_installed):
        override.undo_if_unused()


def refuse(what: str, fix: str) -> NoReturn:
    """Raise the error for an override that does not hold, where there is no safe way without it."""
    raise RuntimeError(
        f"On torch {torch.__version__}, shardwise cannot {what}, so the results could be wrong. "
        f"{fix} Or use a version of torch that shardwise's README lists as tested."
    )


class _Reached(Exception):
    """Raised by the callback of a trial, to show that the override called it."""


def _raise_reached(*_: Any, **__: Any) -> NoReturn:
    raise _Reached


def _is_reached(override: Override, *calls: Callable[[Lease], object]) -> bool:
    """Tell whether each of these calls ends in the callback of a lease on `override`."""
    override.leases[lease := Lease(override, _raise_reached)] = None
    try:
        for call in calls:
            with suppress(_Reached):
                call(lease)
                return False
        return True
    finally:
        del override.leases[lease]


def _library(namespace: str, undo: ExitStack) -> torch.library.Library:
    library = torch.library.Library(namespace, "IMPL")
    undo.callback(torch_private.destroy_library, library)
    return library


# torch's clips. The callback is called in their place, with the clip's body as its first argument.


def _clips() -> list[Any]:
    utils = torch.nn.utils
    return [utils.clip_grad_norm_, utils.clip_grad_value_, utils.clip_grads_with_norm_]


def _wrap_clips(undo: ExitStack) -> None:
    """Replace the body in each clip's `no_grad` closure, since scripts import the clips by name."""

    def call(body: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for callback in CLIPS.callbacks():
            body = partial(callback, body)
        return body(*args, **kwargs)

    for clip in _clips():
        for cell in clip.__closure__:
            if (body := cell.cell_contents) is clip.__wrapped__:
                undo.callback(setattr, cell, "cell_contents", body)
                cell.cell_contents = torch_private.never_compiled(partial(call, body))


def _clips_work() -> bool:
    return _is_reached(CLIPS, *(partial(clip, []) for clip in _clips()))


CLIPS = Override(_wrap_clips, _clips_work)


def name_of_clip(body: Any) -> str:
    """Return the name of the clip whose body a callback was given, under any other callbacks."""
    return name_of_clip(body.args[0]) if isinstance(body, partial) else str(body.__name__)


# GradScaler's unscale, on a list that has a DTensor. The callback gets DTensor's own handler, the
# list, the flag and the factor.


def _wrap_dtensor_unscale(undo: ExitStack) -> None:
    operator = torch_private.check_and_unscale_operator
    stock = (handlers := torch_private.dtensor_handlers())[operator]

    def handler(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        def call(*each: Any) -> None:
            stock(operator, each, kwargs)

        for callback in DTENSOR_UNSCALE.callbacks()[:1]:
            return callback(call, *args)  # type: ignore[no-any-return]
        return call(*args)

    undo.callback(handlers.__setitem__, operator, stock)
    handlers[operator] = handler


# Where it has no effect, torch raises on such a list, so it needs no trial.
DTENSOR_UNSCALE = Override(_wrap_dtensor_unscale, lambda: True)


# Swaps of tensors, as `model.to(...)` makes of each DTensor. The callback then gets each tensor.


def _wrap_swaps(undo: ExitStack) -> None:
    def swap(*tensors: Tensor) -> None:
        stock(*tensors)
        for callback, tensor in product(SWAPS.callbacks(), tensors):
            callback(tensor)

    stock = torch_private.replace_swap(swap)
    undo.callback(torch_private.replace_swap, stock)


def _swaps_work() -> bool:
    first, second = (torch.empty(1, device=CPU) for _ in range(2))
    return _is_reached(SWAPS, lambda _: torch.utils.swap_tensors(first, second))


SWAPS = Override(_wrap_swaps, _swaps_work)


@cache
def foreach_support(cls: type[Tensor]) -> Override:
    """Return the override by which torch's clips dispatch once for a list of `cls`."""

    def install(undo: ExitStack) -> None:
        torch_private.foreach_types().append(cls)
        undo.callback(torch_private.foreach_types().remove, cls)

    def works() -> bool:
        sample = torch_private.storageless_tensor(cls, (1,), dtype=torch.float32, device=CPU)
        return torch_private.has_foreach_support(sample)

    return Override(install, works)


# `nn.Parameter(p)`, which torch refuses if `p` is of a subclass and `p.detach()` is not. The
# callback is a subclass of ours that stands for a plain parameter.


def _wrap_new_parameter(undo: ExitStack) -> None:
    original = vars(nn.Parameter)["__new__"]

    def new(cls: type, data: Any = None, requires_grad: bool = True) -> Any:
        if issubclass(type(data), tuple(NEW_PARAMETER.callbacks())):
            data = data.detach()
        return original(cls, data, requires_grad)

    undo.callback(setattr, nn.Parameter, "__new__", original)
    nn.Parameter.__new__ = staticmethod(new)  # type: ignore[method-assign]


def _new_parameter_works() -> bool:
    sample = nn.Parameter(torch.empty(1, device=CPU))
    sample.__class__ = type("Sample", (nn.Parameter,), {})
    NEW_PARAMETER.leases[lease := Lease(NEW_PARAMETER, type(sample))] = None
    try:
        return type(nn.Parameter(sample)) is nn.Parameter
    finally:
        del NEW_PARAMETER.leases[lease]


NEW_PARAMETER = Override(_wrap_new_parameter, _new_parameter_works)


# A hook before the `step` of every optimizer that is not sharded. The callback gets the optimizer.


@torch_private.never_compiled
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not hasattr(type(optimizer), "local_optimizer"):
        for callback in PLAIN_STEP.callbacks():
            callback(optimizer)


def _hook_steps(undo: ExitStack) -> None:
    undo.enter_context(register_optimizer_step_pre_hook(_before_step))


def _step_hook_works() -> bool:
    optimizer = torch.optim.SGD([torch.zeros(1, device=CPU)])
    hooks = torch_private.global_step_pre_hooks()
    # Ours goes first for the trial, which so ends before any hook of the script's sees it.
    ours = [key for key, hook in hooks.items() if hook is _before_step][-1]
    hooks.move_to_end(ours, last=False)
    try:
        return _is_reached(PLAIN_STEP, lambda _: optimizer.step())
    finally:
        hooks.move_to_end(ours)


PLAIN_STEP = Override(_hook_steps, _step_hook_works)


# Kernels for tensors that are marked as lazily negated. torch copies such a tensor before any
# kernel reads it, however the kernel was reached, so the mark shows uses that `__torch_function__`
# does not. A user puts its lease on a storage, under one of these names, and the callback gets each
# marked tensor of that storage. The kernels therefore last as long as any tensor that needs them.
BEFORE_COPY, BEFORE_ALIAS = "shardwise_before_copy", "shardwise_before_alias"
# All that `other.data = tensor` dispatches. Being composite, it ends at autograd's key if it can.
_ASSIGNING_DATA = "_has_compatible_shallow_copy_type"


def _intercept(names: list[str], key: str, attribute: str, undo: ExitStack) -> None:
    def kernel(operator: Any, below: Any, keys: Any, *args: Any) -> Any:
        with torch_private.without_torch_function():
            for arg in args:
                is_marked = (
                    isinstance(arg, Tensor) and arg.is_neg() and torch_private.has_storage(arg)
                )
                if is_marked and (lease := getattr(arg.untyped_storage(), attribute, None)):
                    lease.callback(arg)
            return operator.redispatch(keys & below, *args)

    library = _library("aten", undo)
    for name in names:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        # Only a backend has ever seen an assignment, and some have a kernel of their own for it.
        last_skipped = "BackendSelect" if name == _ASSIGNING_DATA else "Negative"
        below = torch_private.dispatch_keys_after(last_skipped)
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore"
            )  # that this replaces a kernel, which only passes through
            library.impl(name, partial(kernel, operator, below), key, with_keyset=True)


def _marked(lease: Lease, attribute: str, device: torch.device = CPU) -> Tensor:
    tensor = nn.Parameter(torch.empty(1, dtype=torch.float32, device=device))
    setattr(tensor.untyped_storage(), attribute, lease)
    torch_private.mark_negated(tensor, True)
    return tensor


def _copy_kernels_work() -> bool:
    other = torch.empty(1, dtype=torch.float32, device=CPU)
    return _is_reached(
        NEGATED_COPY,
        lambda lease: _marked(lease, BEFORE_COPY).detach().sum(),
        lambda lease: other.set_(_marked(lease, BEFORE_COPY).detach()),  # type: ignore[call-overload]
    )


def _alias_kernels_work() -> bool:
    return _is_reached(
        NEGATED_ALIAS,
        lambda lease: _marked(lease, BEFORE_ALIAS).detach(),
        lambda lease: torch.ops.aten.alias(_marked(lease, BEFORE_ALIAS)),
    )


# `set_` counts as a copy, since it would take the memory and drop the mark.
NEGATED_COPY = Override(
    partial(_intercept, ["copy_", "set_.source_Tensor"], "Negative", BEFORE_COPY),
    _copy_kernels_work,
)
NEGATED_ALIAS = Override(
    partial(_intercept, ["detach", "alias", _ASSIGNING_DATA], "Negative", BEFORE_ALIAS),
    _alias_kernels_work,
)
_assignments: dict[str, Override] = {}


def negated_assignment(device: torch.device) -> Override:
    """Return the override that adds `other.data = tensor` on that backend to NEGATED_ALIAS."""

    def install(undo: ExitStack) -> None:
        _intercept([_ASSIGNING_DATA], torch_private.autograd_key(device.type), BEFORE_ALIAS, undo)

    def assign(lease: Lease) -> None:
        torch.empty(1, dtype=torch.float32, device=device).data = _marked(
            lease, BEFORE_ALIAS, device
        )

    override = Override(install, lambda: _is_reached(_assignments[device.type], assign))
    return _assignments.setdefault(device.type, override)


# Kernels that refuse c10d's collectives, under a dispatch key that torch itself never turns on.
# Other operators fall through that key, and so cost no more.
_SPARE_KEY = "TESTING_ONLY_GenericMode"
_thread = threading.local()


def _guard_collectives(undo: ExitStack) -> None:
    def kernel(*_: Any, **__: Any) -> NoReturn:
        _thread.has_tried_collective = True
        raise RuntimeError("No collective may run here.")

    _library("_", undo).fallback(torch.library.fallthrough_kernel, _SPARE_KEY)
    libraries: dict[str, torch.library.Library] = {}
    for operator in torch_private.operator_names():
        namespace, _, name = operator.partition("::")
        if "c10d" in namespace or namespace == "symm_mem":
            if namespace not in libraries:
                libraries[namespace] = _library(namespace, undo)
            libraries[namespace].impl(name, kernel, _SPARE_KEY)


def _collective_guard_works() -> bool:
    with torch_private.including_dispatch_key(_SPARE_KEY):
        tensor = torch.zeros(1, device=CPU)
        with suppress(RuntimeError):
            torch_private.wait_tensor(tensor)
    return bool(vars(_thread).pop("has_tried_collective", False))


COLLECTIVES = Override(_guard_collectives, _collective_guard_works)


@contextmanager
def without_collectives(error: Callable[[], Exception]) -> Iterator[None]:
    """Make a collective on this thread raise before it starts, and again at the end if caught.

    The caller holds a lease on COLLECTIVES.
    """
    try:
        with torch_private.including_dispatch_key(_SPARE_KEY):
            yield
    finally:
        if vars(_thread).pop("has_tried_collective", False):
            raise error()


@cache
def _attribute(name: str, value: Any) -> Override:
    def install(undo: ExitStack) -> None:
        setattr(Tensor, name, value)
        undo.callback(delattr, Tensor, name)

    return Override(install, lambda: getattr(torch.empty(0, device=CPU), name) is value)


def add_tensor_attribute(name: str, value: Any) -> Lease:
    """Give every tensor that attribute, for as long as the result is kept and not closed.

    It is for an adapter whose original puts attributes on tensors that other libraries read.
    """
    override = _attribute(name, value)
    if override not in _installed and hasattr(Tensor, name):
        raise ValueError(f"torch.Tensor has an attribute {name!r} already.")
    return override.lease() or refuse(f"set Tensor.{name}", "Use the original library.")
