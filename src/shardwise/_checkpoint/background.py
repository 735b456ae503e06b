"""The thread that finishes an asynchronous save."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from .errors import CheckpointError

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


def start(path: Path, work: Callable[[], None]) -> Future[None]:
    future = _Saving(path)
    future.set_running_or_notify_cancel()  # one rank cannot back out alone

    def run() -> None:
        try:
            work()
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
