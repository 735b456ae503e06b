"""The shard server: a thread that answers other ranks' remote reads, whatever the script is doing.

Requests have a gloo group of their own. One timeout closes a whole gloo group, so limits are kept
outside it. A request is three integers, so the thread unpickles nothing.
"""

import _thread
import atexit
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._unshard.message import Message, open_message
from shardwise._utils import timeouts, torch_private
from shardwise._utils.devices import CPU, on_device

_NEVER = timedelta(seconds=timeouts.NEVER)
# Large enough to hide a message's latency, and small enough to keep pinned.
_CHUNK_BYTES = 4 << 20
_REQUEST_TAG, _ANSWER_TAG, _UNUSED_TAG = range(3)
# In place of an item: the sender will read no more under this key.
_RELEASE = -2


class Outcome(IntEnum):
    """How a request ended."""

    ANSWERED, BEHIND, PAST, FAILED, SILENT, GONE = range(6)


@dataclass
class Version:
    """The version of the pieces that a rank serves."""

    # Rises before a change and again after it, so an answer is consistent if this has not moved.
    count: int = 0
    # On a device, the event that follows the last change.
    written: Any = None


@dataclass
class Served:
    """Pieces that this rank serves. `answer` runs in the thread, and must only look at memory."""

    answer: Callable[[int], Any]
    version: Version
    releases: int = 0


@dataclass
class _Request:
    """One remote read. Its own thread completes it, even if the reader has given up."""

    outcome: Outcome = Outcome.SILENT
    message: tuple[Tensor, int] | None = None
    last_heard: float = field(default_factory=time.monotonic)


class ShardServer:
    """This rank's end of the remote reads in one process group: it serves, and it asks.

    Invariant: a rank keeps its pieces until every other rank has released them, so a slow reader is
    never cut off by a rank that drops its optimizer or ends. A rank releases when it does either,
    or when it enters a sync point that a rank which has released will miss. The thread launches no
    kernel and allocates nothing on the device, so it can answer while the script sits in a
    collective.
    """

    def __init__(self, group: Group) -> None:
        """Open the gloo group for requests. Collective."""
        self._backend, self._pid = group.new_gloo(), os.getpid()
        self._peers = [rank for rank in range(group.size) if rank != group.rank]
        self._sync_state = group.sync_state
        # By key, until every other rank has released them. The thread runs while there are any.
        self._served: dict[int, Served] = {}
        # The keys that this rank has not released, and so may still read.
        self._held: set[int] = set()
        self._lock, self._asking = threading.RLock(), threading.Lock()
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._last_asked = 0.0
        # One for each thread that is inside the backend.
        self._calls: set[threading.Event] = set()
        self._telling: list[threading.Event] = []
        self._staging: dict[torch.device, tuple[Tensor, Any]] = {}
        _open.add(self)
        if multiprocessing.parent_process():  # such a process may never run `atexit`
            multiprocessing.util.Finalize(None, _end, exitpriority=-1)

    def register(self, key: int, served: Served, device: torch.device) -> None:
        self.expect(device)
        with self._lock:
            self._served[key] = served
            self._held.add(key)
            if self._is_idle.is_set():
                self._is_idle.clear()
                self._in_thread(self._serve)

    def expect(self, device: torch.device) -> None:
        """Allocate staging for `device` before any request, as pinning may wait for the device."""
        self._staging_for(device)

    def holds(self, key: int) -> bool:
        return key in self._held

    def release(self, key: int) -> None:
        """Tell the other ranks that this one will read `key` no more. Safe from a finalizer."""
        if self._pid == os.getpid() and key in self._held:
            self._held.discard(key)
            count = self._sync_state.count
            told = self._in_thread(lambda: self._tell_released(key, count, _NEVER))
            self._telling = [told, *(each for each in self._telling if not each.is_set())]

    def _tell_released(self, key: int, count: int, limit: timedelta) -> None:
        message, sends = _integers(key, _RELEASE, count), []
        for peer in self._peers:
            with suppress(RuntimeError):  # it has gone
                sends.append(self._backend.send([message], peer, _REQUEST_TAG))
        for send in sends:
            with suppress(RuntimeError):
                send.wait(limit)

    def _in_thread(self, function: Callable[[], None]) -> threading.Event:
        """Run `function` in a new thread, and return the event of its end.

        It uses `_thread`, since a finalizer must not take the locks of `threading.Thread`.
        """
        ended = threading.Event()

        def run() -> None:
            try:
                function()
            finally:
                self._calls.discard(ended)
                ended.set()

        self._calls.add(ended)
        _thread.start_new_thread(run, ())
        return ended

    def _send(self, tensor: Tensor, peer: int, tag: int = _ANSWER_TAG) -> None:
        self._backend.send([tensor], peer, tag).wait(_NEVER)

    def _receive(self, tensor: Tensor, peer: int) -> Tensor:
        self._backend.recv([tensor], peer, _ANSWER_TAG).wait(_NEVER)
        return tensor

    # Asking.

    def read_from(self, peer: int, key: int, item: int, version: int) -> tuple[Outcome, Any]:
        pending, request = _Request(), _integers(key, item, version)
        ended = self._in_thread(lambda: self._fetch(pending, peer, request))
        while not ended.wait(pending.last_heard + timeouts.REMOTE_SILENCE - time.monotonic()):
            if time.monotonic() >= pending.last_heard + timeouts.REMOTE_SILENCE:
                return Outcome.SILENT, None
        is_complete = pending.outcome in (Outcome.ANSWERED, Outcome.FAILED)
        return pending.outcome, open_message(
            *pending.message
        ) if pending.message and is_complete else None

    def _fetch(self, pending: _Request, peer: int, request: Tensor) -> None:
        try:
            with self._asking:
                self._send(request, peer, _REQUEST_TAG)
                outline_bytes, total = self._receive(_integers(0, 0), peer).tolist()
                received = torch.empty(total, dtype=torch.uint8, device=CPU)
                for start in range(0, total, _CHUNK_BYTES):
                    self._receive(received[start : start + _CHUNK_BYTES], peer)
                    pending.last_heard = time.monotonic()
                pending.message = received, outline_bytes
                pending.outcome = Outcome(int(self._receive(_integers(0), peer)))
        except RuntimeError:
            pending.outcome = Outcome.GONE

    # Answering.

    def _serve(self) -> None:
        request = _integers(0, 0, 0)
        while True:
            with self._lock:
                if not self._served:
                    self._is_idle.set()
                    return
            try:
                arrival = self._backend.recv_anysource([request], _REQUEST_TAG)
                arrival.wait(_NEVER)
            except RuntimeError:  # the group is closed
                self._served.clear()
                continue
            key, item, number = request.tolist()
            if item == _RELEASE:
                self._on_release(key, number)
            else:
                with suppress(RuntimeError):  # the reader has gone
                    self._answer(torch_private.source_rank(arrival), key, item, number)

    def _on_release(self, key: int, count: int) -> None:
        self._served[key].releases += 1
        if self._served[key].releases == len(self._peers):
            del self._served[key]
        # A rank that goes on to a sync point which the sender will miss has no more use for it.
        self._sync_state.call_after(key, count, partial(self.release, key))

    def _answer(self, peer: int, key: int, item: int, wanted: int) -> None:
        served = self._served[key]
        count = served.version.count
        outcome = Outcome.ANSWERED if count == wanted else Outcome.BEHIND  # or past: see the end
        try:
            message = Message(served.answer(item) if outcome is Outcome.ANSWERED else None)
        except Exception as error:
            outcome, message = Outcome.FAILED, Message(f"{type(error).__name__}: {error}")
        self._send(_integers(message.outline_bytes, message.total_bytes), peer)
        if served.version.written is not None:  # the host waits, as offloaded pieces lie there
            served.version.written.synchronize()
        staging, stream = self._staging_for(message.device)
        module = torch.get_device_module(message.device)
        with on_device(message.device), module.stream(stream) if stream else nullcontext():
            if stream and served.version.written is not None:
                served.version.written.wait(stream)
            for chunk in message.chunks(staging):
                if stream:
                    stream.synchronize()
                self._send(chunk, peer)
                self._last_asked = time.monotonic()
        self._send(_integers(Outcome.PAST if served.version.count > wanted else outcome), peer)

    def _staging_for(self, device: torch.device) -> tuple[Tensor, Any]:
        if device not in self._staging:
            is_pinned = device != CPU
            with on_device(device), torch.inference_mode(False):
                buffer = torch.empty(
                    _CHUNK_BYTES, dtype=torch.uint8, device=CPU, pin_memory=is_pinned
                )
                stream = torch.get_device_module(device).Stream() if is_pinned else None
            self._staging[device] = buffer, stream
        return self._staging[device]

    # Ending. No thread may be started any more.

    def _release_all(self, seconds: float) -> None:
        while self._held:
            self._tell_released(
                self._held.pop(), self._sync_state.count, timedelta(seconds=seconds)
            )
        for told in self._telling:
            told.wait(seconds)

    def _linger(self, since: float) -> None:
        while (
            left := max(since, self._last_asked) + timeouts.REMOTE_SILENCE - time.monotonic()
        ) > 0:
            if self._is_idle.wait(left):
                return

    def _close(self) -> None:
        """Close the connections: a thread that woke inside gloo at exit would abort the process."""
        if self._have_threads_ended():
            return
        for peer in self._peers:  # a wait that times out closes every connection
            with suppress(RuntimeError):
                self._backend.recv([_integers(0)], peer, _UNUSED_TAG).wait(timedelta(seconds=1e-3))
        self._have_threads_ended()  # all but one that waits for a request, which cannot come now

    def _have_threads_ended(self) -> bool:
        deadline = time.monotonic() + timeouts.SERVER_THREADS_END
        while self._calls and time.monotonic() < deadline:
            time.sleep(0.002)
        return not self._calls


_open: "weakref.WeakSet[ShardServer]" = weakref.WeakSet()


@atexit.register
def _end() -> None:
    """At exit, go on serving until no rank will ask. After an exception, leave at once."""
    error = sys.exc_info()[1]  # multiprocessing calls this while it is still on its way
    has_failed = hasattr(sys, "last_value") or bool(getattr(error, "code", error is not None))
    ours, now = [each for each in _open if each._pid == os.getpid()], time.monotonic()
    _open.clear()
    try:
        for each in ours:
            each._release_all(
                timeouts.RELEASE_AFTER_FAILURE if has_failed else timeouts.REMOTE_SILENCE
            )
        if not has_failed:
            for each in ours:
                each._linger(now)
    finally:
        for each in ours:
            each._close()


def _integers(*values: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.int64, device=CPU)
