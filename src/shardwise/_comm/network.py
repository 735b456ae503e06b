"""Hosts, the choice of a network interface, and the sockets between ranks.

A rank listens on one address only, and admits only callers that know a secret from the c10d store.
Ranks that all share a host use local sockets, and open no port.
"""

import hmac
import ipaddress
import json
import os
import secrets
import socket
import struct
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from shardwise._comm.rendezvous import polls
from shardwise._utils import timeouts, torch_private

# An IP address and a port; or the name of a local socket, and 0.
Address = tuple[str, int]
# What a caller sends first: the secret, and its rank.
HELLO = struct.Struct("<16sq")
# From Linux's sockios.h and if.h.
_GET_ADDRESS, _GET_FLAGS, _UP, _RUNNING = 0x8915, 0x8913, 0x1, 0x40
_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Unreachable(Exception):
    """The ranks cannot connect to one another. `open_links` raises it on all of them."""


class Interface(NamedTuple):
    """Where a rank listens."""

    name: str
    address: str
    chosen_by: str


LOCAL = Interface("lo", "local socket", "one host")


# Hosts.


def host_name() -> str:
    return os.environ.get("NCCL_HOSTID") or socket.gethostname()


def _boot_id() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text() if boot.exists() else socket.gethostname()


def machine_identity() -> int:
    """Return a number that is equal on the ranks that NCCL takes for one host."""
    return zlib.crc32((os.environ.get("NCCL_HOSTID") or host_name() + _boot_id()).encode())


def host_identity() -> int:
    """Return a number that is equal where processes can share memory: one user, one namespace."""
    facts: list[object] = [_boot_id()]
    with suppress(OSError):
        facts += os.readlink("/proc/self/ns/net"), os.geteuid()
    return 1 + zlib.crc32(str(facts).encode())


# Interfaces.


def interfaces() -> list[tuple[str, str]]:
    """Return the name and address of each interface that is up, the likeliest first. Linux only."""
    if sys.platform != "linux":
        return []
    import fcntl

    found, flags = [], {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            request = struct.pack("256s", name.encode())
            with suppress(OSError):  # it has no IPv4 address
                (flags[name],) = struct.unpack_from(
                    "H", fcntl.ioctl(probe, _GET_FLAGS, request), 16
                )
                address = fcntl.ioctl(probe, _GET_ADDRESS, request)[20:24]
                found.append((name, socket.inet_ntoa(address)))
    with suppress(OSError):
        for digits, *_, name in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            if not (ipv6 := ipaddress.IPv6Address(int(digits, 16))).is_link_local:
                found.append((name, str(ipv6)))
    up = (pair for pair in found if flags.get(pair[0], 0) & _UP)
    return sorted(up, key=lambda pair: (_is_loopback(pair[1]), not flags[pair[0]] & _RUNNING))


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def matches_nccl_list(name: str, setting: str) -> bool:
    """Read NCCL_SOCKET_IFNAME: prefixes, or whole names after `=`, all left out after `^`."""
    is_negated, rest = setting.startswith("^"), setting.removeprefix("^")
    entries = [entry.strip().partition(":")[0] for entry in rest.removeprefix("=").split(",")]
    if rest.startswith("="):
        return (name in entries) != is_negated
    return name.startswith(tuple(filter(None, entries))) != is_negated


def _named_interface() -> Interface | None:
    """Return the interface that the environment names, if it names one."""
    readers: dict[str, Callable[[str, str], bool]] = {
        "GLOO_SOCKET_IFNAME": lambda name, setting: name == setting.split(",")[0].strip(),
        "NCCL_SOCKET_IFNAME": matches_nccl_list,
    }
    known = interfaces()
    for variable, matches in readers.items():
        if known and (setting := os.environ.get(variable, "").strip()):
            for name, address in known:
                if matches(name, setting):
                    return Interface(name, address, variable)
            raise Unreachable(
                f"{variable}={setting} matches none of its interfaces, which are "
                f"{', '.join(dict(known))}"
            )
    return None


def _route_to(host: str | None, chosen_by: str) -> Interface | None:
    """Return the interface from which `host` is reached, unless it is loopback. Sends nothing."""
    if not host:
        return None
    with suppress(OSError):
        for family, kind, *_, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                if not _is_loopback(address := probe.getsockname()[0]) and "%" not in address:
                    names = (name for name, each in interfaces() if each == address)
                    return Interface(next(names, "?"), address, chosen_by)
    return None


def _last_resort(other_host: str | None) -> Interface:
    """Choose where nothing is named and the c10d store is on this host, or is a file."""
    if found := (
        _route_to(other_host, "the route to another host")
        or _route_to(socket.gethostname(), "the host's name")
    ):
        return found
    for name, address in interfaces():
        if not (_is_loopback(address) or name.startswith(("docker", "virbr"))):
            return Interface(name, address, "the first interface")
    raise Unreachable("it has no network interface but loopback")


# Sockets.


class _Socket(socket.socket):
    """A socket that lasts as long as its process group, which scripts seldom close."""

    def __del__(self) -> None:
        self.close()


def _new_socket(host: str) -> socket.socket:
    if host.startswith("\0"):
        return tracked(socket.socket(socket.AF_UNIX))
    return tracked(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))


def tracked(link: socket.socket) -> socket.socket:
    """Prepare a socket for small messages, and have forked processes close it."""
    if link.family in (socket.AF_INET, socket.AF_INET6):
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _sockets.add(link := _Socket(link.family, link.type, link.proto, link.detach()))
    return link


def _close_inherited_sockets() -> None:
    # A data loader's worker that kept a socket open would hide its parent's death.
    for link in list(_sockets):
        link.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_sockets)


class Endpoint(NamedTuple):
    """What a rank needs to call the other ranks of its group, and to be called by them."""

    rank: int
    interface: Interface
    secret: bytes

    def listen(self) -> tuple[socket.socket, Address]:
        host = self.interface.address
        if self.interface is LOCAL:  # only Linux has abstract sockets, which leave no file behind
            host = f"\0shardwise-{secrets.token_hex(8)}" if sys.platform == "linux" else "127.0.0.1"
        listener, is_local = _new_socket(host), host.startswith("\0")
        listener.bind(host if is_local else (host, 0))
        listener.listen(socket.SOMAXCONN)
        return listener, (host, 0 if is_local else listener.getsockname()[1])

    def connect(self, address: Address, timeout: float) -> socket.socket:
        host, port = address
        with ExitStack() as on_failure:
            link = on_failure.enter_context(_new_socket(host))
            link.settimeout(timeout)
            link.connect((host, port) if port else host)
            link.sendall(HELLO.pack(self.secret, self.rank))
            on_failure.pop_all()
        return link

    def caller(self, hello: bytes) -> int | None:
        """Return the rank that sent this greeting, or None for a stranger."""
        secret, rank = HELLO.unpack(hello)
        return rank if hmac.compare_digest(secret, self.secret) else None

    def accept(self, listener: socket.socket, links: dict[int, socket.socket]) -> None:
        """Add the next rank that calls to `links`. It returns soon even if none does."""
        listener.settimeout(timeouts.ACCEPT)
        with suppress(TimeoutError, ConnectionError), ExitStack() as on_failure:
            link = on_failure.enter_context(tracked(listener.accept()[0]))
            link.settimeout(timeouts.GREETING)
            if (rank := self.caller(receive(link, HELLO.size))) is not None:
                links[rank] = link
                on_failure.pop_all()


def receive(link: socket.socket, count: int) -> bytes:
    receive_into(link, memoryview(data := bytearray(count)))
    return bytes(data)


def receive_into(link: socket.socket, buffer: memoryview) -> None:
    """Fill `buffer`. The socket's timeout limits each silence, and not the whole."""
    while len(buffer):
        if not (count := link.recv_into(buffer)):
            raise ConnectionResetError
        buffer = buffer[count:]


def open_links(
    store: Any, rank: int, size: int, partners: Collection[int], secret: bytes
) -> tuple[Endpoint, dict[int, socket.socket]]:
    """Connect this rank to its partners. Collective, just after a barrier; `store` must be empty.

    Invariant: all ranks return, or all raise `Unreachable` within a minute. One `compare_set` keeps
    the first verdict: that of a rank which failed, or of the last which succeeded. A rank reads a
    few keys, and one for each partner.
    """
    deadline = time.monotonic() + timeouts.CONNECT
    links: dict[int, socket.socket] = {}

    def require_going(what: str) -> None:
        if store.check(["verdict"]) or time.monotonic() > deadline:
            raise Unreachable(f"it waited {timeouts.CONNECT:g} s for {what}")

    def await_key(key: str, what: str) -> None:
        for _ in polls(float("inf"), pollers=size):
            if store.check([key]):
                return
            require_going(what)

    where = f"rank {rank} on {host_name()}"
    try:
        interface = _choose_interface(store, size, await_key)
        where += f" listens on {interface.name} ({interface.address}), by {interface.chosen_by}"
        endpoint = Endpoint(rank, interface, secret)
        listener, address = endpoint.listen()
        with listener:
            store.set(f"address/{rank}", json.dumps(address))
            for partner in (each for each in partners if each < rank):
                await_key(f"address/{partner}", f"the address of rank {partner}")
                host, port = json.loads(store.get(f"address/{partner}"))
                left = max(deadline - time.monotonic(), timeouts.ACCEPT)
                try:
                    links[partner] = endpoint.connect((host, port), left)
                except OSError as error:
                    raise Unreachable(
                        f"it cannot reach rank {partner} at {host}: {error}"
                    ) from None
            while missing := [each for each in partners if each not in links]:
                require_going(f"rank {missing[0]} to connect")
                endpoint.accept(listener, links)
        if store.add("connected", 1) == size:
            store.compare_set("verdict", "", "connected")
        # Longer than the others wait, since one that fails knows the cause.
        left = deadline + 2 * timeouts.GREETING - time.monotonic()
        any(store.check(["verdict"]) for _ in polls(left, pollers=size))
        failure = "it has connected, but some other rank has not answered"
    except (Unreachable, OSError) as error:
        failure = str(error)
    verdict = store.compare_set("verdict", "", f"{where}: {failure}").decode()
    store.delete_key(f"address/{rank}")
    if verdict == "connected":
        return endpoint, links
    for link in links.values():
        link.close()
    raise Unreachable(verdict)


def _choose_interface(store: Any, size: int, await_key: Callable[[str, str], None]) -> Interface:
    """Choose where to listen. A host's name is a poor guide, as it often resolves to loopback."""
    own_host = f"host/{host_identity()}"
    store.add(own_host, 1)
    routed = _route_to(torch_private.store_host(store), "the route to the store")
    if routed:
        store.set("routed", routed.address)
    if store.add("counted", 1) == size:
        store.set("all counted", "")
    await_key("all counted", "the other ranks")
    if store.add(own_host, 0) == size:
        return LOCAL
    return (
        _named_interface()
        or routed
        or _last_resort(store.get("routed").decode() if store.check(["routed"]) else None)
    )
