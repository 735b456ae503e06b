"""The thread that writes and commits an asynchronous save.

Training cannot change what the thread writes, because those are CPU copies made before
`save_checkpoint` returned. The thread reaches the other ranks through the c10d store, because a
collective from this thread could pair with one of training's.

At most one save is in flight, since every save and load calls `finish` before it touches a file. A
failure cannot go unnoticed: if the script never asks the future for it, the next save or load
raises it, or else the process exits with status 1.
"""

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
    """A future that records whether the script has retrieved its outcome."""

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
    """Run `work` in a new thread, and return a future for its outcome.

    `work` is passed a copy of `ranks` that communicates through the c10d store.
    """
    ranks, path = for_a_thread(ranks, draft.name), str(draft.path)
    future = _Saving(path)
    # A running future cannot be cancelled. The other ranks would wait for a rank that cancelled.
    future.set_running_or_notify_cancel()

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
    """An object that ends the process with status 1 when it is garbage-collected."""

    def __del__(self, leave: Callable[[int], object] = os._exit) -> None:
        leave(1)


def _finish_at_exit() -> None:
    """Wait for the save in flight, and make the exit status 1 if it failed unnoticed.

    This must run before Python shuts down thread pools, which the drivers of object stores need.
    Threading's exit handlers run in reverse order, so `concurrent.futures.thread` is imported, and
    registers its handler, before this one is registered.
    """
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


# Registering fails during shutdown, as when an exit handler makes the process's first save.
with contextlib.suppress(RuntimeError):
    threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
atexit.register(_finish_at_exit)  # for a thread that saves after the main one has ended
if hasattr(os, "register_at_fork"):  # a data loader's worker has no such thread to wait for
    os.register_at_fork(after_in_child=_running.clear)
