"""One block of memory shared by the ranks of a host, and a socket between each two of them.

The block is a file in /dev/shm that never has a name, and the sockets are in Linux's abstract
namespace, so nothing is left behind however a rank ends. Only the same user's processes are given
the block. The sockets carry the signals: a system call orders memory on any processor, a waiting
rank sleeps, and a dead peer shows as an end of file.
"""

import mmap
import os
import secrets
import socket
import struct
import sys
import weakref
import zlib
from contextlib import ExitStack
from pathlib import Path

from shardwise._transport.group import Group, PeerError

DIRECTORY = "/dev/shm"
_CONNECT_SECONDS = 30.0
_NUMBER = struct.Struct("q")
_CREDENTIALS = struct.Struct("3i")
_open_links: "weakref.WeakSet[HostLinks]" = weakref.WeakSet()


class Unavailable(Exception):
    """Raised on every rank together."""


class HostLinks:
    def __init__(self, memory: mmap.mmap, peers: dict[int, socket.socket], timeout: float) -> None:
        self.memory = memory
        self._peers = peers
        self._timeout = timeout
        for link in peers.values():
            link.settimeout(timeout)
        self.close = weakref.finalize(self, _close_all, list(peers.values()))
        _open_links.add(self)

    def announce(self, signature: int) -> None:
        message = _NUMBER.pack(signature)
        for peer, link in self._peers.items():
            try:
                link.send(message, socket.MSG_NOSIGNAL)
            except OSError as error:
                raise PeerError(f"rank {peer} is gone") from error

    def expect(self, signature: int) -> None:
        """Wait until every peer has announced the same."""
        for peer, link in self._peers.items():
            try:
                message = link.recv(_NUMBER.size)
            except TimeoutError:
                raise PeerError(f"rank {peer} was silent for {self._timeout:g} s") from None
            except OSError:
                message = b""
            if not message:
                raise PeerError(f"rank {peer} is gone")
            if message != _NUMBER.pack(signature):
                raise PeerError(f"rank {peer} is in another operation")


def _close_all(links: list[socket.socket]) -> None:
    for link in links:
        link.close()


def _close_inherited_links() -> None:
    # A data loader's worker that kept a socket open would hide its parent's death.
    for links in list(_open_links):
        links.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_links)


def connect(group: Group, nbytes: int) -> HostLinks:
    """Collective. Each phase ends in a vote, so the ranks succeed or give up together."""
    host = _host_identity()
    highest, negated_lowest, token = group.all_reduce([host, -host, secrets.randbits(52)], "max")
    if highest != -negated_lowest or highest == 0:
        raise Unavailable("the ranks are not one user's processes on one Linux host")
    addresses = [f"\0shardwise-{int(token):x}-{rank}" for rank in range(group.size)]

    with ExitStack() as temporary, ExitStack() as on_failure:
        block = -1
        try:
            listener = temporary.enter_context(_new_socket())
            listener.bind(addresses[group.rank])
            listener.listen(group.size)
            if group.rank == 0:
                block = _allocate(nbytes, temporary)
            ready = True
        except OSError:
            ready = False
        _vote(group, ready, f"{DIRECTORY} is missing or has under {2 * nbytes >> 20} MiB free")

        peers: dict[int, socket.socket] = {}
        try:
            for lower in range(group.rank):
                peers[lower] = on_failure.enter_context(_new_socket())
                peers[lower].connect(addresses[lower])
                if not _is_same_user(peers[lower]):
                    raise PermissionError
                peers[lower].send(_NUMBER.pack(group.rank))
            while len(peers) < group.size - 1:
                link = on_failure.enter_context(listener.accept()[0])
                link.settimeout(_CONNECT_SECONDS)
                if _is_same_user(link):
                    peers[_NUMBER.unpack(link.recv(_NUMBER.size))[0]] = link
            if group.rank == 0:
                for link in peers.values():
                    socket.send_fds(link, [b"\0"], [block])
            else:
                (block,) = socket.recv_fds(peers[0], 1, 1)[1]
                temporary.callback(os.close, block)
            memory = mmap.mmap(block, nbytes)
        except (OSError, ValueError, struct.error):
            ready = False
        _vote(group, ready, "the ranks could not reach one another's local sockets")
        on_failure.pop_all()
    return HostLinks(memory, peers, group.timeout)


def _vote(group: Group, ready: bool, reason: str) -> None:
    if group.all_reduce([not ready], "max")[0]:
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


def _host_identity() -> int:
    """Equal where abstract sockets connect; 0 where there are none."""
    if sys.platform != "linux":
        return 0
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        network = os.readlink("/proc/self/ns/net")
    except OSError:
        return 0
    return 1 + zlib.crc32(f"{boot} {network} {os.geteuid()}".encode())
