"""The thread that finishes an asynchronous save."""

import contextlib
import json
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count
from pathlib import Path
from typing import Any

from shardwise._comm import Ranks, named, peer_errors, polls

from .files import CheckpointError
from .folder import Draft

# Rank 0 may host the store, so it stays this long for the others to read from it.
_PARTING_SECONDS = 10.0
_log = logging.getLogger("shardwise")


class _Saving(Future[None]):
    """A future that knows whether anyone has asked how it ended."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.was_asked = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_asked = True
        return error


_running: list[tuple[threading.Thread, _Saving]] = []


class _ThreadRanks(Ranks):
    """Gathers through the store, as a thread's collective could pair with one of training's."""

    def __init__(self, ranks: Ranks, save_name: str) -> None:
        vars(self).update(vars(ranks))
        self._prefixes = (f"shardwise/checkpoint/{save_name}/{number}" for number in count())
        self._store, self._timeout = self._group.store, self._group.timeout

    def gather(self, value: Any) -> list[Any]:
        store, prefix = self._store, next(self._prefixes)
        keys = [f"{prefix}/{rank}" for rank in range(self.size)]
        with named(self.operation), peer_errors():
            store.set(keys[self.rank], json.dumps(value))
            have_come = any(store.check(keys) for _ in polls(self._timeout))
            values = list(map(json.loads, store.multi_get(keys))) if have_come else []
        if not have_come:
            raise CheckpointError(
                f"{self.operation} waited {self._timeout:g} s, the process group's timeout, for "
                "the other ranks. A rank has died, or the disk is slower than that."
            )
        with contextlib.suppress(RuntimeError):  # the store's host may leave once all have read
            for key in [prefix, *keys] if store.add(prefix, 1) == self.size else ():
                store.delete_key(key)
            if self.rank == 0:
                any(not store.check(keys[-1:]) for _ in polls(_PARTING_SECONDS))
        return values


def start(ranks: Ranks, draft: Draft, work: Callable[[Ranks], None]) -> Future[None]:
    ranks, path = _ThreadRanks(ranks, draft.name) if ranks.size > 1 else ranks, draft.path
    future = _Saving(path)
    future.set_running_or_notify_cancel()  # one rank cannot back out alone

    def run() -> None:
        try:
            work(ranks)
        except BaseException as error:
            _log.error("The asynchronous save to %s failed: %s", path, error)
            future.set_exception(error)
        else:
            future.set_result(None)

    # Not a daemon, so that a script that ends at once still finishes its save.
    thread = threading.Thread(target=run, name="shardwise-save", daemon=False)
    thread.start()
    _running.append((thread, future))
    return future


def finish() -> None:
    """Wait for the save in flight, and raise its failure if nobody has seen it."""
    while _running:
        thread, future = _running[0]
        thread.join()
        del _running[0]
        if not future.was_asked and (error := future.exception()) is not None:
            raise CheckpointError(
                f"The earlier asynchronous save to {future.path} failed: {error}"
            ) from error
