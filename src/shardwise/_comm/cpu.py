"""A socket between each two ranks of a host, and a block of memory that they share.

The block is a file in /dev/shm that never has a name, and the sockets are in Linux's abstract
namespace, so nothing is left behind however a rank ends. Only the same user's processes are let in.
The sockets carry the signals: a system call orders memory on any processor, a waiting rank sleeps,
and a dead peer shows as an end of file.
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
from pathlib import Path

import numpy as np
from torch import Tensor

from shardwise._comm.channel import PeerError, ReduceOp, Wait
from shardwise._comm.group import Group
from shardwise._comm.sync import fingerprint, sync_ranks

DIRECTORY = "/dev/shm"
# All ranks have just met, so a longer silence means that one of them has failed.
_CONNECT_SECONDS = 30.0
# Every two ranks share a socket, and each operation signals on all of a rank's.
_MOST_RANKS = 64
_NUMBER = struct.Struct("q")
_CREDENTIALS = struct.Struct("3i")
_open_links: "weakref.WeakSet[HostLinks]" = weakref.WeakSet()


class Unavailable(Exception):
    """These ranks cannot share memory. Raised on every rank together."""


class HostLinks:
    """This rank's socket to each peer."""

    def __init__(self, group: Group, peers: dict[int, socket.socket], closing: ExitStack) -> None:
        self._rank, self._timeout, self.peers = group.rank, group.timeout, peers
        self.close = weakref.finalize(self, closing.close)
        _open_links.add(self)

    def exchange(self, message: bytes, read: Callable[[list[bytes]], None]) -> Wait:
        """Send to all. The result waits for theirs, and gives `read` everyone's, in rank order."""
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

    def all_reduce(self, tensor: Tensor, op: ReduceOp) -> Wait | None:
        """In a tenth of gloo's time. None for more bytes than a socket is sure to buffer twice."""
        values, operator = tensor.numpy(), np.add if op == "sum" else np.maximum

        def combine(messages: list[bytes]) -> None:
            rows = np.frombuffer(b"".join(messages), values.dtype).reshape(-1, *values.shape)
            with np.errstate(all="ignore"):
                operator.reduce(rows, axis=0, out=values)

        return self.exchange(values.tobytes(), combine) if 0 < values.nbytes <= 64 << 10 else None


def _close_inherited_links() -> None:
    # A data loader's worker that kept a socket open would hide its parent's death.
    for links in list(_open_links):
        links.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_links)


def connect(group: Group) -> HostLinks:
    """Collective. Each phase ends in a vote, so the ranks succeed or give up together."""
    if group.size > _MOST_RANKS:
        raise Unavailable(f"there are more than {_MOST_RANKS} ranks")
    host = host_identity() if sys.platform == "linux" else 0  # only Linux has abstract sockets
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
                link = on_failure.enter_context(listener.accept()[0])
                link.settimeout(_CONNECT_SECONDS)
                if _is_same_user(link):
                    peers[_NUMBER.unpack(link.recv(_NUMBER.size))[0]] = link
        return HostLinks(group, peers, on_failure.pop_all())


def sync_over_local_sockets(group: Group) -> None:
    """Collective. On one host they then take sockets, which outlive a failure of the data's."""
    if group.is_joined_by_gloo and group.control.shortcut is None:
        with suppress(Unavailable):
            group.control.shortcut = connect(group).all_reduce


def share_memory(group: Group, links: HostLinks, nbytes: int) -> mmap.mmap:
    """Collective. Rank 0 makes the block, and passes it on over the sockets."""
    with ExitStack() as temporary:
        with _failing_together(
            group, f"{DIRECTORY} is missing or has under {2 * nbytes >> 20} MiB free"
        ):
            block = _allocate(nbytes, temporary) if group.rank == 0 else -1
            for link in links.peers.values() if group.rank == 0 else ():
                socket.send_fds(link, [b"\0"], [block])
        with _failing_together(group, "the block could not be mapped"):
            if group.rank != 0:
                (block,) = socket.recv_fds(links.peers[0], 1, 1)[1]
                temporary.callback(os.close, block)
            memory = mmap.mmap(block, nbytes)
    return memory


@contextmanager
def _failing_together(group: Group, reason: str) -> Iterator[None]:
    has_failed = True
    with suppress(OSError, ValueError, struct.error):
        yield
        has_failed = False
    if sync_ranks(group, "sharing memory", has_failed=has_failed).highest("has_failed"):
        raise Unavailable(reason)


def _new_socket() -> socket.socket:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.settimeout(_CONNECT_SECONDS)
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


def machine_identity() -> int:
    """Equal on one machine, even between containers, whose host names differ."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return fingerprint(boot.read_text() if boot.exists() else socket.gethostname())


def host_identity() -> int:
    """Equal where processes can share memory: one user's, in one network namespace."""
    with suppress(OSError):
        network = os.readlink("/proc/self/ns/net")
        return 1 + fingerprint([machine_identity(), network, os.geteuid()])
    return 1 + machine_identity()
