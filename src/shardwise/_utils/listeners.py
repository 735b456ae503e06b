"""Telling a launcher that something has been sharded, in a program that it does not control."""

from collections.abc import Callable

_listeners: list[Callable[[object], None]] = []


def on_sharding(listener: Callable[[object], None]) -> None:
    """Call `listener` with each sharded optimizer after its first update, when it has its state.

    It is also called with each model that `shard_parameters` has sharded.
    """
    _listeners.append(listener)


def announce(subject: object) -> None:
    for listener in _listeners:
        listener(subject)
