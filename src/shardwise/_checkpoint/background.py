"""The thread that finishes an asynchronous save."""

import atexit
import concurrent.futures.thread  # noqa: F401 (see `_finish_at_exit`)
import contextlib
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

from shardwise._comm.store_barrier import Ranks, for_a_thread

from .files import CheckpointError
from .folder import Draft

_log = logging.getLogger("shardwise")


class _Saving(Future[None]):
    """A future that knows whether anyone has asked how it ended."""

    def __init__(self, path: str) -> None:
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


def start(ranks: Ranks, draft: Draft, work: Callable[[Ranks], None]) -> Future[None]:
    ranks, path = for_a_thread(ranks, draft.name), str(draft.path)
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
        del _running[:1]
        if not future.was_asked and (error := future.exception()) is not None:
            raise CheckpointError(
                f"The earlier asynchronous save to {future.path} failed: {error}"
            ) from error


class _FailingExit:
    """Ends the process with status 1 when it is collected."""

    def __del__(self, leave: Callable[[int], object] = os._exit) -> None:
        leave(1)


def _finish_at_exit() -> None:
    """It runs before thread pools are shut, which the drivers of object stores need."""
    try:
        finish()
    except CheckpointError as error:
        print(f"shardwise: Exiting with status 1. {error}", file=sys.stderr, flush=True)
        # An exit handler cannot set the status. Python clears `sys` last, so this lets the
        # script's own handlers run and its files close. A forked process never gets that far.
        vars(sys)["_shardwise_exit"] = _FailingExit()
        if multiprocessing.parent_process():
            print(end="", flush=True)
            os._exit(1)


with contextlib.suppress(RuntimeError):  # the first save may itself be an exit handler's
    threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
atexit.register(_finish_at_exit)  # for a thread that saves after the main one has ended
if hasattr(os, "register_at_fork"):  # a data loader's worker has no such thread to wait for
    os.register_at_fork(after_in_child=_running.clear)
