"""The transports for CPU tensors on gloo, whose own collectives are several times slower.

Ranks on one host use shared memory. The block is a file in /dev/shm that never has a name, and the
sockets between the ranks are in Linux's abstract namespace, so nothing is left behind however a
rank ends. Only the same user's processes are let in. The sockets carry the signals: a system call
orders memory on any processor, a waiting rank sleeps, and a dead peer shows as an end of file.

Other ranks use gloo's sends and receives.
"""

import mmap
import os
import secrets
import socket
import struct
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from shardwise._comm import network
from shardwise._comm.control import PeerError, Wait
from shardwise._comm.group import Group
from shardwise._comm.sync import sync_ranks
from shardwise._comm.transport import Bounds, FlatView, ReduceOutput, Transport, Waits, chunks
from shardwise._utils import timeouts
from shardwise._utils.devices import CPU

# More would be no faster, since the same cores do the copying, and each takes two slots.
_IN_FLIGHT = 1
# A rank launches operation n only after it has finished n - IN_FLIGHT - 1, which every peer had
# launched, having itself finished n - 2 * IN_FLIGHT - 2. That slot is free with no word back.
_SLOTS = 2 * _IN_FLIGHT + 2
# The ring then stays in the cache, and fits beside data loaders in Docker's 64 MiB of /dev/shm.
_TOTAL_BYTES = 4 << 20
# Below this, a slot costs more in signals than in bytes.
_SMALLEST_SLOT_BYTES = 256 << 10
# For all ranks' messages of one operation: they then fit in the cache until they are summed.
_STAGING_BYTES = 4 << 20
# Below this, a message costs more in calls than in bytes.
_SMALLEST_MESSAGE_BYTES = 64 << 10
DIRECTORY = "/dev/shm"
# Every two ranks share a socket, and each operation signals on all of a rank's.
_MOST_RANKS = 64
_NUMBER = struct.Struct("q")
_CREDENTIALS = struct.Struct("3i")


class SharedMemoryTransport(Transport):
    """Each rank writes into a small ring of slots in shared memory, which the others read.

    A bucket crosses in chunks of one slot, with one copy in and one out.
    """

    name = "shared_memory"
    IN_FLIGHT = _IN_FLIGHT

    def __init__(self, group: Group) -> None:
        """Connect the ranks. Collective; raises `Unavailable` on every rank or on none."""
        super().__init__(group)
        slot_bytes = max(_TOTAL_BYTES // (_SLOTS * group.size), _SMALLEST_SLOT_BYTES)
        # A slot has a row for each peer.
        self._row_bytes = slot_bytes // (group.size - 1) // 64 * 64
        self._links = connect(group)
        nbytes = _SLOTS * group.size * (group.size - 1) * self._row_bytes
        self._memory = share_memory(group, self._links, nbytes)
        self._peers = [peer for peer in range(group.size) if peer != group.rank]
        self._launched = 0
        self._rings: dict[torch.dtype, list[tuple[Tensor, ...]]] = {}

    def _next_slots(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """Return the next operation's slots, by the rank that writes each."""
        if dtype not in self._rings:
            with torch.inference_mode(False):
                ring = torch.frombuffer(self._memory, dtype=dtype).view(_SLOTS, self.group.size, -1)
                self._rings[dtype] = [slots.unbind() for slots in ring]
        self._launched += 1
        return self._rings[dtype][self._launched % _SLOTS]

    def _publish(self, kind: str, bounds: Bounds, read_peers: Callable[[], None]) -> None:
        signature = f"{kind} {bounds[-1]:20}".encode()
        self._in_flight.append((self._links.exchange(signature, _require_equal), read_peers))

    def reduce_scatter(self, source: FlatView, bounds: Bounds, total: ReduceOutput) -> Waits:
        rank, width = self.group.rank, self._row_bytes // source.dtype.itemsize
        for offset, ranges in chunks(bounds, width):
            yield from self.drain(self.IN_FLIGHT)
            slots, terms = self._next_slots(source.dtype), [source.read(*ranges[rank])]
            for row, peer in enumerate(self._peers):
                source.copy(*ranges[peer], slots[rank][row * width :] if row else slots[rank])
                start = (rank - (rank > peer)) * width
                terms.append(slots[peer][start : start + terms[0].numel()])
            self._publish("reduce", bounds, partial(total.deliver, offset, terms))

    def all_gather(self, flat: FlatView, bounds: Bounds) -> Waits:
        for _, ranges in chunks(bounds, len(self._peers) * self._row_bytes // flat.dtype.itemsize):
            yield from self.drain(self.IN_FLIGHT)
            slots = self._next_slots(flat.dtype)
            flat.copy(*ranges[self.group.rank], slots[self.group.rank])
            theirs = ((*ranges[peer], slots[peer]) for peer in self._peers)
            segments = [(start, slot[: stop - start]) for start, stop, slot in theirs]
            self._publish("gather", bounds, partial(flat.write, *segments))

    def abandon(self) -> None:
        super().abandon()
        self._links.close()  # peers then fail at once, not at their timeout


def _require_equal(signatures: list[bytes]) -> None:
    if len(set(signatures)) > 1:
        raise PeerError("the ranks are in different operations")


class PointToPointTransport(Transport):
    """Each rank sends every other rank its shard, and sums what it receives."""

    name = "point_to_point"
    # gloo sends only once it has heard of the matching receive, so a short queue keeps stalling.
    IN_FLIGHT = 6

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._channel = group.data(CPU)
        # Each rank starts with another peer, so that no rank is sent to by all at once.
        self._peers = [(group.rank + step) % group.size for step in range(1, group.size)]
        self._row_bytes = max(_STAGING_BYTES // group.size // 64 * 64, _SMALLEST_MESSAGE_BYTES)
        # Outgoing and incoming rows, by rank, for each operation in flight.
        with torch.inference_mode(False):
            shape = (self.IN_FLIGHT + 1, 2, group.size, self._row_bytes)
            self._staging = cycle(torch.empty(shape, dtype=torch.uint8, device=CPU).unbind())

    def reduce_scatter(self, source: FlatView, bounds: Bounds, total: ReduceOutput) -> Waits:
        for offset, ranges in chunks(bounds, self._row_bytes // source.dtype.itemsize):
            yield from self.drain(self.IN_FLIGHT)
            outgoing, incoming = next(self._staging).view(source.dtype)
            parts = [source.read(*ranges[rank], outgoing[rank]) for rank in range(len(ranges))]
            own = parts[self.group.rank]
            receives = {peer: incoming[peer, : own.numel()] for peer in self._peers}
            wait = self._channel.exchange({peer: parts[peer] for peer in self._peers}, receives)
            wait.watch()  # now, so that a hook with a timeout finds it over
            terms = [own, *receives.values()]
            self._in_flight.append((wait, partial(total.deliver, offset, terms)))

    def all_gather(self, flat: FlatView, bounds: Bounds) -> Waits:
        for _, ranges in chunks(bounds, self._row_bytes // flat.dtype.itemsize):
            views = [flat.view(*each) for each in ranges]
            # Any number may be in flight that need no staging.
            if any(view is None for view in views):
                yield from self.drain(self.IN_FLIGHT)
                outgoing, incoming = next(self._staging).view(flat.dtype)
            own = views[self.group.rank]
            own = flat.copy(*ranges[self.group.rank], outgoing[0]) if own is None else own
            receives, staged = {}, []
            for peer in self._peers:
                start, stop = ranges[peer]
                if (target := views[peer]) is None:
                    target = incoming[peer, : stop - start]
                    staged.append((start, target))
                receives[peer] = target
            wait = self._channel.exchange(dict.fromkeys(self._peers, own), receives)
            self._in_flight.append((wait, partial(flat.write, *staged)))


class Unavailable(Exception):
    """These ranks cannot share memory. Raised on every rank together."""


class HostLinks:
    """This rank's local socket to each other rank of the host."""

    def __init__(self, group: Group, peers: dict[int, socket.socket], closing: ExitStack) -> None:
        self._rank, self._timeout, self.peers = group.rank, group.timeout, peers
        self.close = weakref.finalize(self, closing.close)

    def exchange(self, message: bytes, read: Callable[[list[bytes]], None]) -> Wait:
        """Send to all peers. The `Wait` gives `read` every rank's message, in rank order."""
        for peer, link in self.peers.items():
            try:
                link.send(message, socket.MSG_NOSIGNAL)
            except OSError as error:
                raise PeerError(f"rank {peer} is gone") from error
        return partial(self._receive, {self._rank: message}, list(self.peers), read)

    def _receive(
        self,
        messages: dict[int, bytes],
        missing: list[int],
        read: Callable[[list[bytes]], None],
        timeout: float | None = None,
    ) -> bool:
        while missing:
            peer, seconds = missing[-1], self._timeout if timeout is None else timeout
            try:
                if self.peers[peer].gettimeout() != seconds:
                    self.peers[peer].settimeout(seconds)
                messages[peer] = self.peers[peer].recv(len(messages[self._rank]))
            except (TimeoutError, BlockingIOError):
                if timeout is not None:
                    return False
                raise PeerError(f"rank {peer} was silent for {self._timeout:g} s") from None
            except OSError:
                messages[peer] = b""
            if not messages[missing.pop()]:
                raise PeerError(f"rank {peer} is gone")
            if not missing:
                read([messages[rank] for rank in sorted(messages)])
        return True


def connect(group: Group) -> HostLinks:
    """Open a socket between each two ranks. Collective; all ranks succeed or raise together."""
    if group.size > _MOST_RANKS:
        raise Unavailable(f"there are more than {_MOST_RANKS} ranks")
    # Only Linux has abstract sockets.
    host = network.host_identity() if sys.platform == "linux" else 0
    facts = {"host": host, "token": secrets.randbits(52), "rank": group.rank}
    sync_point = sync_ranks(group, "sharing memory", **facts)
    # The ranks of a simulated group are not there.
    if (
        sync_point.differs("host")
        or not sync_point.highest("host")
        or not sync_point.differs("rank")
    ):
        raise Unavailable("the ranks are not one user's processes on one Linux host")
    prefix, unreachable = (
        f"\0shardwise-{int(sync_point.highest('token')):x}-",
        "their sockets failed",
    )
    peers: dict[int, socket.socket] = {}
    with ExitStack() as temporary, ExitStack() as on_failure:
        with _failing_together(group, unreachable):
            listener = temporary.enter_context(_new_socket())
            listener.bind(f"{prefix}{group.rank}")
            listener.listen(group.size)
        with _failing_together(group, unreachable):
            for lower in range(group.rank):
                peers[lower] = on_failure.enter_context(_new_socket())
                peers[lower].connect(f"{prefix}{lower}")
                if not _is_same_user(peers[lower]):
                    raise PermissionError
                peers[lower].send(_NUMBER.pack(group.rank))
            while len(peers) < group.size - 1:
                link = on_failure.enter_context(network.tracked(listener.accept()[0]))
                link.settimeout(timeouts.LOCAL_CONNECT)
                if _is_same_user(link):
                    peers[_NUMBER.unpack(link.recv(_NUMBER.size))[0]] = link
        return HostLinks(group, peers, on_failure.pop_all())


def share_memory(group: Group, links: HostLinks, nbytes: int) -> mmap.mmap:
    """Map one block of memory on all ranks. Collective; rank 0 makes it and passes it on."""
    with ExitStack() as temporary:
        with _failing_together(
            group, f"{DIRECTORY} is missing or has under {2 * nbytes >> 20} MiB free"
        ):
            block = _allocate(nbytes, temporary) if group.rank == 0 else -1
            if group.rank == 0:
                for link in links.peers.values():
                    socket.send_fds(link, [b"\0"], [block])
        with _failing_together(group, "the block could not be mapped"):
            if group.rank != 0:
                (block,) = socket.recv_fds(links.peers[0], 1, 1)[1]
                temporary.callback(os.close, block)
            memory = mmap.mmap(block, nbytes)
    return memory


@contextmanager
def _failing_together(group: Group, reason: str) -> Iterator[None]:
    """Raise `Unavailable` on all ranks if the block fails on any. Collective."""
    has_failed = True
    with suppress(OSError, ValueError, struct.error):
        yield
        has_failed = False
    if sync_ranks(group, "sharing memory", has_failed=has_failed).highest("has_failed"):
        raise Unavailable(reason)


def _new_socket() -> socket.socket:
    link = network.tracked(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    link.settimeout(timeouts.LOCAL_CONNECT)
    return link


def _is_same_user(link: socket.socket) -> bool:
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def _allocate(nbytes: int, cleanup: ExitStack) -> int:
    # Data loaders need /dev/shm too, so take at most half of what is free.
    space = os.statvfs(DIRECTORY)
    if space.f_bavail * space.f_frsize < 2 * nbytes:
        raise OSError
    block = os.open(DIRECTORY, os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600)
    cleanup.callback(os.close, block)
    # Reserved now: a page that could not be had later would be a SIGBUS.
    os.posix_fallocate(block, 0, nbytes)
    return block
