"""Other names for a weight's memory: the entries of a state dict, and tensors from before sharding.

In plain PyTorch these show every step, and a write to one is a write to the weight. Keeping their
memory up to date would cost a gather in every step. So when the weight changes they are deferred,
and only one that is used again gathers.
"""

import gc
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._stage3.parameter import Read, defer, fill, is_deferred, read_call
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU
from shardwise._utils.heap import live_instances

_storage_of = torch_private.storage_id


class Aliases:
    """The tensors that stand for one weight, each with the function that reads its values again."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], Read]] = {}

    def add(self, tensor: Tensor, read: Read) -> None:
        self._known = {id(each): (weakref.ref(each), again) for each, again in self._live()}
        self._known[id(tensor)] = weakref.ref(tensor), read

    def _live(self) -> list[tuple[Tensor, Read]]:
        pairs = ((reference(), read) for reference, read in self._known.values())
        return [(tensor, read) for tensor, read in pairs if tensor is not None]

    def on(self, memory: Tensor) -> list[tuple[Tensor, Read]]:
        """Return the aliases that live on that tensor's storage."""
        filled = (pair for pair in self._live() if not is_deferred(pair[0]))
        return [pair for pair in filled if torch_private.is_alias(pair[0], memory)]

    def defer(self, memory: Tensor) -> None:
        """Defer the aliases that live on that tensor's storage."""
        for tensor, read in self.on(memory):
            defer(tensor, read)

    def release(self) -> None:
        """Fill and forget all aliases, since the weight gets new memory and they keep the old."""
        for tensor, _ in self._live():
            fill(tensor)
        self._known.clear()


class HostEntry(Tensor):
    """A state dict's entry, or a view of one, whose weight is on an accelerator.

    It lies on the CPU already. But `cpu()` is how scripts take a snapshot, so that still copies.
    """

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = read_call(func)[0], kwargs or {}
        if set(types) - {cls, Tensor}:  # a sharded or deferred one, which must be unsharded first
            return NotImplemented
        with torch_private.without_torch_function():
            if args and type(args[0]) is cls and _leaves_the_device(name, args, kwargs):
                return func(args[0].clone(), *args[1:], **kwargs)
            result = func(*args, **kwargs)
            is_view = type(result) is Tensor and args and type(args[0]) is cls
            if is_view and name != "_base" and torch_private.is_alias(result, args[0]):
                result.__class__ = cls
        return result

    def _plain(self) -> Tensor:
        with torch_private.without_torch_function():
            return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._plain().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)


def _leaves_the_device(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Tell whether this call would copy a tensor from an accelerator to the CPU."""
    if name != "to":
        return name in ("cpu", "numpy", "__array__")
    given = (*args[1:], *kwargs.values())
    places = (each.device if isinstance(each, Tensor) else each for each in given)
    return any(isinstance(at, str | torch.device) and torch.device(at) == CPU for at in places)


def full_copies_beside(full_copy: Tensor) -> Any:
    """Return the full copies that lie in the same storage, as the parts of a flat vector do."""
    return vars(full_copy.untyped_storage()).setdefault("full_copies", WeakIdKeyDictionary())


def count_as_full_copy(full_copy: Tensor) -> None:
    """Keep a full copy from counting as a view of its neighbours, unless it overlaps one."""
    beside = full_copies_beside(full_copy)
    if not any(_overlap(_span(full_copy), _span(other)) for other in beside):
        beside[full_copy] = None


def tensors_on(
    full_copies: Sequence[Tensor], ours: Iterable[object]
) -> list[list[tuple[Tensor, bool]]]:
    """Find the script's tensors that overlap each full copy, and whether each can be deferred."""
    skipped = set(map(id, ours))
    by_storage: dict[int, tuple[Tensor, ...]] = {_storage_of(each): () for each in full_copies}
    for tensor in live_instances(Tensor, like=full_copies[0]):
        is_plain = type(tensor) in (Tensor, nn.Parameter) and torch_private.has_storage(tensor)
        is_theirs = is_plain and tensor.layout == torch.strided and id(tensor) not in skipped
        if is_theirs and _storage_of(tensor) in by_storage:
            by_storage[_storage_of(tensor)] += (tensor,)
    # An array's memory is held by a tensor that only the array refers to. It must stay as it is.
    has_arrays = not all(full_copy.untyped_storage().resizable() for full_copy in full_copies)
    containers = [*live_instances(dict), *live_instances(list)] if has_arrays else []
    contained = set(map(id, gc.get_referents(*containers)))
    del containers
    found: list[list[tuple[Tensor, bool]]] = []
    for full_copy in full_copies:
        own, may_be_array = _span(full_copy), not full_copy.untyped_storage().resizable()
        found.append([])
        for tensor in by_storage[_storage_of(full_copy)]:
            if _overlap(own, span := _span(tensor)):
                is_inside = own.start <= span.start and span.stop <= own.stop
                is_safe = not may_be_array or id(tensor) in contained
                found[-1].append((tensor, is_inside and is_safe and _can_defer(tensor, full_copy)))
    return found


def _overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)


def _span(tensor: Tensor) -> range:
    """Return the range of a tensor's bytes in its storage."""
    if not tensor.numel():
        return range(0)
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    start = int(tensor.storage_offset()) * tensor.itemsize
    return range(start, start + (last + 1) * tensor.itemsize)


def _can_defer(tensor: Tensor, full_copy: Tensor) -> bool:
    """Tell whether a tensor is nothing but a place in the weight: no graph, gradient or cast."""
    if type(tensor) is not Tensor or tensor.dtype != full_copy.dtype or tensor.is_conj():
        return False
    with suppress(RuntimeError):  # autograd objects to some views that were written to
        return tensor.grad_fn is None and tensor.grad is None and not tensor.is_neg()
    return False
