"""Finding live objects that nothing of ours refers to."""

import gc
from collections.abc import Iterator
from itertools import chain, compress, repeat, starmap
from typing import Any, TypeVar

_T = TypeVar("_T")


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
