"""The shard server: a thread that answers other ranks' remote reads, whatever the script is doing.

A reader connects when it first needs to. A request is five integers, so the thread unpickles
nothing.
"""

import _thread
import atexit
import json
import multiprocessing.util
import os
import selectors
import socket
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._comm import network
from shardwise._comm.channel import peer_errors
from shardwise._comm.group import Group
from shardwise._comm.late_ranks import END, Status, Watch, own_status
from shardwise._comm.sync import gather_objects
from shardwise._unshard import exits
from shardwise._unshard.message import Message, open_message
from shardwise._unshard.releases import Releases, neighbours_of
from shardwise._utils import timeouts
from shardwise._utils.devices import CPU, on_device
from shardwise._utils.messages import warn_of_wait

# Large enough to hide a message's latency, and small enough to keep pinned.
_CHUNK_BYTES = 4 << 20
# A key, a version and a `Request`; an answer's two sizes; and its outcome.
_REQUEST, _SIZES, _NUMBER = struct.Struct("<5q"), struct.Struct("<2q"), struct.Struct("<q")
# In place of an item, below the kinds in releases.py: a question for this rank's status, and a
# neighbour's notice that it ends in good order.
_STATUS, _GOODBYE = -3, -4
# In place of a count of sync points: one that no rank passes.
_NEVER = 1 << 62
# Connections for reads that a rank keeps open, in each direction, under the usual limit of 1,024.
_MOST_CONNECTIONS = 64


class Outcome(IntEnum):
    """How a request ended."""

    ANSWERED, BEHIND, PAST, NOT_LOADED, FAILED, SILENT, GONE = range(7)


class Request(NamedTuple):
    """What a reader wants of a source. Only the optimizer's state uses the last two."""

    item: int
    base: int = 0
    is_outline: bool = False


class NotLoaded(Exception):
    """Raised by an answer: this rank has yet to load what the reader has."""


@dataclass
class Version:
    """The version of the pieces that a rank serves."""

    # Rises before a change and again after it, so an answer is consistent if this has not moved.
    count: int = 0
    # Rises before this rank alone changes a piece.
    edits: int = 0
    # On a device, the event that follows the last change.
    written: Any = None


@dataclass
class Served:
    """Pieces that this rank serves. `answer` runs in the thread, and must only look at memory."""

    answer: Callable[[Request], Any]
    version: Version


@dataclass
class _Caller:
    """The other end of a connection that the thread reads."""

    # None until it has sent the secret.
    rank: int | None = None
    is_neighbour: bool = False
    has_been_answered: bool = False
    has_said_goodbye: bool = False
    received: bytearray = field(default_factory=bytearray)


class ShardServer:
    """This rank's end of the remote reads in one process group: it serves, and it asks.

    Invariant: a rank keeps its pieces until every other rank has released them, so a slow reader is
    never cut off by a rank that drops its optimizer or ends. A rank releases when it does either,
    or when it enters a sync point after another has dropped the data. The thread launches no
    kernel and allocates nothing on the device, so it can answer while the script sits in a
    collective.
    """

    def __init__(self, group: Group, endpoint: network.Endpoint) -> None:
        """Listen, and connect to this rank's neighbours in the tree of releases. Collective."""
        self._endpoint, self._pid = endpoint, os.getpid()
        self._sync_state, self._timeout = group.sync_state, group.timeout
        self._group, self._script = group.detached(), threading.get_ident()
        neighbours = neighbours_of(group.rank, group.size)
        self._links: dict[int, socket.socket] = {}
        with peer_errors():
            self._listener, address = endpoint.listen()
            self._addresses = gather_objects(group, address)
            group.restart_script_collectives()
            self._connect_tree(neighbours)
        self._releases = Releases(neighbours, self._tell, self._on_first, self._on_all_others)
        # By key, until every other rank has released them.
        self._served: dict[int, Served] = {}
        # The keys that this rank has not released, and so may still read.
        self._held: set[int] = set()
        # Releases that wait for the thread, and the pair of sockets that wakes it.
        self._to_release: deque[tuple[int, int]] = deque()
        self._bell, self._ringer = map(network.tracked, socket.socketpair())
        self._ringer.setblocking(False)
        self._listener.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._bell, selectors.EVENT_READ)
        for rank, link in self._links.items():
            self._watch(link, _Caller(rank, is_neighbour=True))
        # Open connections for reads, the least recently used first: of other ranks, and to them.
        self._readers: dict[socket.socket, None] = {}
        self._servers: dict[int, socket.socket] = {}

        self._lock, self._asking = threading.RLock(), threading.Lock()
        # The thread runs while any key is open.
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._is_closing = self._has_lost_a_rank = False
        self._staging: dict[torch.device, tuple[Tensor, Any]] = {}
        this = weakref.ref(self)
        self._sync_state.can_ask = lambda: bool((live := this()) and not live._is_idle.is_set())
        self._sync_state.ask = lambda peer: (live := this()) and live._ask_status(peer)
        exits.watch_exit()
        _open.add(self)
        if multiprocessing.parent_process():  # such a process may never run `atexit`
            multiprocessing.util.Finalize(None, _end, exitpriority=-1)

    def _connect_tree(self, neighbours: list[int]) -> None:
        deadline = time.monotonic() + self._timeout
        for parent in (rank for rank in neighbours if rank < self._endpoint.rank):
            self._links[parent] = self._endpoint.connect(self._addresses[parent], self._timeout)
        while missing := set(neighbours) - self._links.keys():
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank {min(missing)} has not connected")
            self._endpoint.accept(self._listener, self._links)

    def register(self, key: int, served: Served, device: torch.device) -> None:
        self.expect(device)
        with self._lock:
            self._served[key] = served
            self._held.add(key)
            self._releases.add(key)
            if self._is_idle.is_set():
                self._is_idle.clear()
                _thread.start_new_thread(self._serve, ())

    def expect(self, device: torch.device) -> None:
        """Allocate staging for `device` before any request, as pinning may wait for the device."""
        self._staging_for(device)

    def holds(self, key: int) -> bool:
        return key in self._held

    def release(self, key: int, is_ending: bool = False) -> None:
        """Tell the other ranks that this one will read `key` no more. Safe from a finalizer."""
        if self._pid == os.getpid() and key in self._held:
            self._held.discard(key)
            self._to_release.append((key, _NEVER if is_ending else self._sync_state.count))
            self._wake()

    def _wake(self) -> None:
        with suppress(OSError):  # it is awake already, or closed
            self._ringer.send(b"\0")

    # Asking.

    def read_from(
        self, peer: int, key: int, version: int, request: Request, name: str
    ) -> tuple[Outcome, Any]:
        """Make one remote read of the data that messages call `name`."""

        def read(link: socket.socket) -> tuple[Outcome, Any]:
            try:
                link.settimeout(min(timeouts.WARNING, self._timeout))
                link.recv(1, socket.MSG_PEEK)
            except TimeoutError:
                if self._timeout <= timeouts.WARNING:
                    raise
                warn_of_wait(self._group.rank, f"rank {peer}", f"a read of {name}", self._timeout)
            link.settimeout(self._timeout)
            outline_bytes, total = _SIZES.unpack(network.receive(link, _SIZES.size))
            received = torch.empty(total, dtype=torch.uint8, device=CPU)
            network.receive_into(link, received.numpy().data)
            outcome = Outcome(_receive_number(link))
            is_complete = outcome in (Outcome.ANSWERED, Outcome.FAILED)
            return outcome, (received, outline_bytes) if is_complete else None

        try:
            outcome, message = self._ask(peer, _pack(key, version, request), read, self._timeout)
        except OSError as error:
            return Outcome.SILENT if isinstance(error, TimeoutError) else Outcome.GONE, None
        return outcome, message and open_message(*message)

    def _ask_status(self, peer: int) -> Status | None:
        def read(link: socket.socket) -> Status:
            return Status(*json.loads(network.receive(link, _receive_number(link))))

        if self._is_idle.is_set():  # and so are the other ranks' threads
            return None
        try:
            status: Status = self._ask(peer, _pack(0, 0, Request(_STATUS)), read, timeouts.ANSWER)
        except ConnectionError:
            raise
        except OSError:
            return None
        return status

    def _ask(
        self, peer: int, request: bytes, read: Callable[[socket.socket], Any], limit: float
    ) -> Any:
        """Send a request, and `read` the answer. Only a connection that is left clean is kept."""
        with self._asking:
            kept = self._servers.pop(peer, None)
            link = kept or self._endpoint.connect(self._addresses[peer], limit)
            try:
                link.settimeout(limit)
                link.sendall(request)
                answer = read(link)
            except BaseException as error:
                link.close()
                # The other rank may have closed an old connection, and so does a fork.
                if not kept or not isinstance(error, OSError) or isinstance(error, TimeoutError):
                    raise
            else:
                self._servers[peer] = link
                if len(self._servers) > _MOST_CONNECTIONS:
                    self._servers.pop(next(iter(self._servers))).close()
                return answer
        return self._ask(peer, request, read, limit)

    # The thread.

    def _serve(self) -> None:
        while True:
            while self._to_release:
                key, count = self._to_release.popleft()
                if key in self._releases.open:
                    self._releases.release(key, count)
            with self._lock:
                if self._is_closing or not self._releases.open:
                    self._is_idle.set()
                    return
            for ready, _ in self._selector.select():
                if ready.fileobj is self._bell:
                    self._bell.recv(4096)
                elif ready.fileobj is self._listener:
                    self._admit()
                elif isinstance(ready.fileobj, socket.socket) and ready.fileobj.fileno() >= 0:
                    self._read(ready.fileobj, ready.data)

    def _watch(self, link: socket.socket, caller: _Caller) -> None:
        self._selector.register(link, selectors.EVENT_READ, caller)

    def _admit(self) -> None:
        with suppress(OSError):  # it has hung up
            self._watch(link := network.tracked(self._listener.accept()[0]), _Caller())
            self._readers[link] = None
        if len(self._readers) > _MOST_CONNECTIONS:
            # Not one that has yet to be answered, as when all ranks call at once.
            callers = ((link, self._selector.get_key(link).data) for link in self._readers)
            if used := next((link for link, caller in callers if caller.has_been_answered), None):
                self._drop(used)

    def _drop(self, link: socket.socket) -> None:
        self._selector.unregister(link)
        self._readers.pop(link, None)
        link.close()

    def _read(self, link: socket.socket, caller: _Caller) -> None:
        """Read what has arrived of one message, and act on it if that is all."""
        size = network.HELLO.size if caller.rank is None else _REQUEST.size
        try:
            link.settimeout(self._timeout)
            if not (data := link.recv(size - len(caller.received))):
                raise ConnectionResetError
            caller.received += data
            if len(caller.received) == size:
                message, caller.received = bytes(caller.received), bytearray()
                self._act_on(message, link, caller)
        except (OSError, RuntimeError):  # a reader that has gone, or a device that has failed
            self._drop(link)
            if caller.is_neighbour and not caller.has_said_goodbye:
                self._on_lost_rank()

    def _act_on(self, message: bytes, link: socket.socket, caller: _Caller) -> None:
        if caller.rank is None:
            caller.rank = self._endpoint.caller(message)
            if caller.rank is None:
                raise ConnectionRefusedError
            return
        key, number, item, base, is_outline = _REQUEST.unpack(message)
        if item == _GOODBYE:
            caller.has_said_goodbye = True
        elif caller.is_neighbour:
            self._releases.hear(caller.rank, key, item, number)
        else:
            if item == _STATUS:
                status = json.dumps(own_status(self._group, caller.rank, self._script)).encode()
                link.sendall(_NUMBER.pack(len(status)) + status)
            else:
                self._answer(link, key, number, Request(item, base, bool(is_outline)))
            caller.has_been_answered, self._readers[link] = True, self._readers.pop(link)

    # Releases.

    def _tell(self, neighbour: int, key: int, kind: int, count: int) -> None:
        with suppress(OSError):  # it has gone
            self._links[neighbour].sendall(_pack(key, count, Request(kind)))

    def _on_first(self, key: int, count: int) -> None:
        # A rank that goes on to a sync point which the sender will miss has no more use for it.
        self._sync_state.call_after(key, count, partial(self.release, key))

    def _on_all_others(self, key: int) -> None:
        del self._served[key]

    def _on_lost_rank(self) -> None:
        """Pass the news on. No release can then be complete, so no rank lingers for one."""
        self._has_lost_a_rank = True
        for link in self._links.values():
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    # Answering.

    def _answer(self, link: socket.socket, key: int, wanted: int, request: Request) -> None:
        if (served := self._served.get(key)) is None:
            raise ConnectionRefusedError
        count, edits = served.version.count, served.version.edits
        outcome = Outcome.ANSWERED if count == wanted else Outcome.BEHIND  # or past: see the end
        try:
            message = Message(served.answer(request) if outcome is Outcome.ANSWERED else None)
        except NotLoaded:
            outcome, message = Outcome.NOT_LOADED, Message(None)
        except Exception as error:
            outcome, message = Outcome.FAILED, Message(f"{type(error).__name__}: {error}")
        link.sendall(_SIZES.pack(message.outline_bytes, message.total_bytes))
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
                link.sendall(chunk.numpy().data)
        outcome = outcome if served.version.edits == edits else Outcome.BEHIND
        link.sendall(_NUMBER.pack(Outcome.PAST if served.version.count > wanted else outcome))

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

    # Ending.

    def _end_script(self) -> bool:
        """Release everything. Returns False if other ranks may be stuck in what this one began."""
        self._sync_state.has_ended = True
        for key in list(self._held):
            self.release(key, is_ending=True)
        is_changing = any(each.version.count % 2 for each in list(self._served.values()))
        return not (is_changing or self._group.may_leave_others_stuck)

    def _watch_others(self) -> Watch:
        return Watch(self._group, END, "the end of the script").pause_first()

    @property
    def _is_needed(self) -> bool:
        return not (self._is_idle.is_set() or self._has_lost_a_rank)

    def _close(self, has_failed: bool) -> None:
        """End the thread: one that was inside torch when the interpreter ends would abort it."""
        self._is_closing = True
        self._wake()
        self._is_idle.wait(timeouts.SERVER_THREAD_END)
        self._listener.close()
        for neighbour, link in self._links.items():
            if not has_failed:
                self._tell(neighbour, 0, _GOODBYE, 0)
            link.close()


def _pack(key: int, number: int, request: Request) -> bytes:
    return _REQUEST.pack(key, number, *request)


def _receive_number(link: socket.socket) -> int:
    return int(_NUMBER.unpack(network.receive(link, _NUMBER.size))[0])


_open: "weakref.WeakSet[ShardServer]" = weakref.WeakSet()


@atexit.register
def _end() -> None:
    """At exit, go on serving while other ranks run. After a failure, leave at once.

    A rank also leaves if another waits for it in the script's own collective, which then fails as
    it would have without shardwise.
    """
    ours = [each for each in _open if each._pid == os.getpid()]
    _open.clear()
    has_failed = exits.has_failed() or not all(each._end_script() for each in ours)
    try:
        watches = {each: each._watch_others() for each in ours}
        while not has_failed and (needed := [each for each in ours if each._is_needed]):
            needed[0]._is_idle.wait(timeouts.ACCEPT)
            has_failed = any(watches[each].gives_up() for each in needed)
    finally:
        for each in ours:
            each._close(has_failed)
