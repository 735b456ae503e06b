"""The heap: finding live objects that nothing of ours refers to, and returning freed memory."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from itertools import chain, compress, repeat, starmap
from typing import Any, TypeVar

_T = TypeVar("_T")


def release_freed_memory() -> None:
    """Give the system the pages of freed tensors that glibc keeps between lasting allocations."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def live_instances(kind: type[_T], like: object = None) -> list[_T]:
    """Return the instances that the collector knows; and those frozen, if `like` is frozen."""
    if like is None or not gc.is_tracked(like):
        return _visible(kind)
    # Not `gc.get_freeze_count()`, which walks all that is hidden.
    found = _visible((kind, type(like)))
    if any(each is like for each in found):
        return [each for each in found if issubclass(type(each), kind)]
    gc.unfreeze()
    try:
        gc.collect()
        return _visible(kind)
    finally:
        gc.freeze()


def _visible(kind: type | tuple[type, ...]) -> list[Any]:
    # A thread that is building a tuple fails if anything else refers to it. So the list of all
    # objects is filled, searched and emptied within one call, in which no other thread can run.
    objects: list[Any] = []
    fill: Iterator[Any] = filter(None, map(objects.extend, starmap(gc.get_objects, [()])))
    search = compress(objects, map(issubclass, map(type, objects), repeat(kind)))
    return list(chain(fill, search, iter(objects.clear, None)))
