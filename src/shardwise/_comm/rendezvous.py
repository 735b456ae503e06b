"""A barrier and an exchange through the c10d store, which need no connection between the ranks.

In the barrier, rank 0 posts a fresh token, the other ranks sign it, and rank 0 posts the verdict.
No rank keeps a count, so a failed call leaves nothing that could fall out of step. Nor does a
restarted job, for which torchrun keeps the store.
"""

import json
import math
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from shardwise._utils import timeouts

_CALL = "shardwise/barrier"


class Call(NamedTuple):
    """What rank 0 posts. It is the one key that stays in the store."""

    token: str = ""
    # Empty once the verdict is in.
    operation: str = ""
    # The last call that all ranks signed. No later one can replace it before all have read it.
    completed: str = ""
    is_flagged: bool = False


def polls(timeout: float, pause: float = 0.0005, pollers: int = 1) -> Iterator[None]:
    """Yield at growing intervals until `timeout` has passed.

    Callers poll, since a blocking wait would hold the c10d store's connection against other
    threads. Many `pollers` pause for longer, so that together they do not swamp the store.
    """
    deadline, longest = time.monotonic() + timeout, max(0.05, pollers * 1e-4)
    pause = max(pause, pollers * 1e-5)
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, longest)
        yield


def barrier(
    store: Any,
    rank: int,
    size: int,
    operation: str,
    gives_up: Callable[[], bool],
    flag: bool = False,
) -> Call | None:
    """Wait until every rank has come for `operation`. Returns None if this or rank 0 gives up.

    The result has a token that no earlier call had, and tells whether any rank set its `flag`.
    """
    if rank == 0:
        return _lead(store, size, operation, gives_up, flag)
    return _follow(store, size, operation, gives_up, flag)


def _posted(store: Any) -> Call:
    return Call(*json.loads(store.get(_CALL))) if store.check([_CALL]) else Call()


def _lead(
    store: Any, size: int, operation: str, gives_up: Callable[[], bool], flag: bool
) -> Call | None:
    token = secrets.token_hex(8)
    call = _posted(store)._replace(token=token)
    try:
        store.set(_CALL, json.dumps(call._replace(operation=operation)))
        for _ in polls(math.inf):
            signatures = store.add(f"{_CALL}/{token}", 0)
            if signatures % size == size - 1:
                call = Call(token, "", token, signatures >= size or flag)
                return call
            if gives_up():
                break
        return None
    finally:
        store.delete_key(f"{_CALL}/{token}")
        store.set(_CALL, json.dumps(call._replace(operation="")))


def _follow(
    store: Any, size: int, operation: str, gives_up: Callable[[], bool], flag: bool
) -> Call | None:
    signed, signature = None, 1 + size * flag  # so one counter holds both sums
    for _ in polls(math.inf, pollers=size):
        call = _posted(store)
        if call.completed == signed:
            return call._replace(token=signed)
        if call.token == signed and not call.operation:
            store.delete_key(f"{_CALL}/{signed}")  # in case this rank signed too late
            return None
        if call.token != signed and call.operation == operation:
            store.add(f"{_CALL}/{call.token}", signature)
            signed = call.token
        if gives_up():
            break
    if signed is not None:
        store.add(f"{_CALL}/{signed}", -signature)
    return None


def exchange(
    store: Any,
    rank: int,
    size: int,
    prefix: str,
    timeout: float,
    value: bytes,
    combine: Callable[[bytes, bytes], bytes],
) -> bytes | None:
    """Do `Control.exchange` under an unused `prefix`. Returns None on a timeout.

    Values are combined up a binomial tree, so no rank reads more than log2(size) keys.
    """

    def read(key: str, pollers: int) -> bytes | None:
        is_there = any(store.check([key]) for _ in polls(timeout, pollers=pollers))
        return bytes(store.get(key)) if is_there else None

    distance, result_key = 1, f"{prefix}/0"
    while rank % (2 * distance) == 0 and rank + distance < size:
        if (theirs := read(key := f"{prefix}/{rank + distance}", 1)) is None:
            return None
        store.delete_key(key)
        value, distance = combine(value, theirs), 2 * distance
    store.set(f"{prefix}/{rank}", value)
    result = read(result_key, size) if rank else value
    with suppress(RuntimeError):  # the store's host may leave once all have read
        if result is not None and store.add(prefix, 1) == size:
            store.delete_key(prefix)
            store.delete_key(result_key)
        if rank == 0:
            any(not store.check([result_key]) for _ in polls(timeouts.STORE_HOST_LINGER))
    return result
