"""Steps and control exchanges between hosts that are 1 ms apart, and a model of many such hosts.

A host is a network namespace with one CPU rank. Its only link is a TUN device, whose packets pass
through delay.c. The link's bandwidth is what that relay can copy, on the cores that the ranks use.
It needs Linux with `unshare`, `nsenter`, `ip`, a C compiler and access to /dev/net/tun.
"""

import fcntl
import os
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import measure, namespaces
from benchmarks.models import Workload
from shardwise._comm.control import rounds_of
from shardwise.integration import Ranks

# One way, in seconds.
DELAY = 0.001
# Many small blocks, so that a message for each block shows beside the arithmetic.
WORKLOAD = Workload(trains=True, blocks=24, width=128)
RANKS_A_HOST = 8
MOST_HOSTS = 254
ROUND_TRIP, EXCHANGE = "a TCP round trip", "one control exchange"
ALL_REDUCE, MESSAGE = "gloo's all-reduce of one number", "to send and receive on a Unix socket"

_MODULE, _LINK, _ADDRESS = "benchmarks.latency", "link0", "10.0.0.{}"
_STORE_PORT, _ECHO_PORT = 29500, 29501
# Large packets and a long queue, so that the relay neither limits the ranks nor drops anything.
_LINK_SETTINGS = "mtu 65000 txqueuelen 10000"
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
# Calls are timed in even batches: of two ranks that swap messages, each waits at every other call.
_BATCHES, _CALLS_A_BATCH = 40, 10

# By name, the three quartiles in seconds.
Costs = dict[str, list[float]]


def run(hosts: int, names: Sequence[str], rounds: int) -> tuple[Costs, list[Any]]:
    """The costs of small messages on rank 0, and each rank's `measure.time_steps`."""
    arguments = ["hosts", str(hosts), str(rounds), *names]
    costs, steps = namespaces.run_isolated(_MODULE, *arguments, seconds=hosts * (150 + 15 * rounds))
    if (round_trip := costs[ROUND_TRIP][1]) < 2 * DELAY:
        raise RuntimeError(f"The link is not delayed: a round trip took {round_trip:.6f} s.")
    return costs, steps


@dataclass(frozen=True)
class Model:
    """What an exchange would cost on many hosts, from the seconds that were measured on a few."""

    # Half a round trip; the work of one round of an exchange; and that of a bare local message.
    link: float
    work: float
    message: float

    @classmethod
    def fit(cls, costs: Costs, hosts: int) -> "Model":
        link, rounds = costs[ROUND_TRIP][1] / 2, len(rounds_of(0, hosts))
        return cls(link, max(costs[EXCHANGE][1] / rounds - link, 0), costs[MESSAGE][1])

    def doubling(self, ranks: int) -> tuple[int, float]:
        """The links that shardwise's exchange crosses in turn, and its seconds."""
        rounds = rounds_of(0, ranks)
        links = sum(each.partner >= RANKS_A_HOST for each in rounds)
        return links, links * self.link + len(rounds) * self.work

    def ring(self, ranks: int) -> tuple[int, float]:
        """The hops of gloo's all-reduce, and its seconds."""
        hops = 2 * (ranks - 1)
        return hops, hops // RANKS_A_HOST * self.link + hops * self.message

    def describe(self) -> str:
        return (
            f"A link costs {1000 * self.link:.2f} ms, half the round trip. A round's work costs "
            f"{1000 * self.work:.2f} ms, the rest of the measured exchange.\n"
            f"shardwise: log2(N) rounds for N ranks; log2(N/{RANKS_A_HOST}) cross a link.\n"
            f"gloo: a ring of 2(N - 1) hops of {1e6 * self.message:.1f} microseconds, of which one "
            f"in {RANKS_A_HOST} crosses a link.\nNeither counts congestion or late ranks."
        )


def _run_hosts(count: int, arguments: Sequence[str]) -> int:
    """Make the hosts and their relay, and run a rank on each. All end with this process."""
    hosts = [namespaces.new_host() for _ in range(count)]
    devices = [_attach(host, _ADDRESS.format(1 + rank)) for rank, host in enumerate(hosts)]
    with tempfile.TemporaryDirectory() as folder:
        relay = f"{folder}/delay"
        subprocess.run(["cc", "-O2", Path(__file__).with_name("delay.c"), "-o", relay], check=True)
        subprocess.Popen([relay, str(round(DELAY * 1e9)), *map(str, devices)], pass_fds=devices)
    environment = {
        **os.environ,
        "WORLD_SIZE": str(count),
        "MASTER_ADDR": _ADDRESS.format(1),
        "MASTER_PORT": str(_STORE_PORT),
        "GLOO_SOCKET_IFNAME": _LINK,
        "OMP_NUM_THREADS": "1",
    }
    ranks = [
        subprocess.Popen(
            [*namespaces.enter(host), sys.executable, "-m", _MODULE, "rank", *arguments],
            env={**environment, "RANK": str(rank), "NCCL_HOSTID": f"host-{rank}"},
        )
        for rank, host in enumerate(hosts)
    ]
    # The relay and the hosts never end by themselves, so any child that fails ends the job.
    for _ in ranks:
        if os.wait()[1]:
            return 1
    return 0


def _attach(host: int, address: str) -> int:
    """Give a host its link, and return the descriptor of the link's other end."""
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", _LINK.encode(), _IFF_TUN | _IFF_NO_PI))
    subprocess.run(["ip", "link", "set", _LINK, "netns", str(host)], check=True)
    for command in (
        f"addr add {address}/24 dev {_LINK}",
        f"link set {_LINK} {_LINK_SETTINGS} up",
        "link set lo up",
    ):
        subprocess.run([*namespaces.enter(host), "ip", *command.split()], check=True)
    return device


def _run_rank(rounds: int, names: Sequence[str]) -> None:
    dist.init_process_group("gloo")
    ranks, number = Ranks("the latency benchmark"), torch.zeros(1)
    costs = {
        ROUND_TRIP: _round_trip(ranks.rank),
        EXCHANGE: _quartiles(ranks.barrier),
        ALL_REDUCE: _quartiles(lambda: dist.all_reduce(number)),
        MESSAGE: _local_message(),
    }
    steps = ranks.gather(measure.time_steps(torch.device("cpu"), WORKLOAD, names, rounds))
    if ranks.rank == 0:
        namespaces.hand_back([costs, steps])
    dist.barrier()
    time.sleep(100 * DELAY)  # so that no rank closes a connection that another still waits on
    os._exit(0)  # some peers' threads do not shut down cleanly


def _quartiles(call: Callable[[], object]) -> list[float]:
    seconds = []
    for _ in range(_BATCHES):
        start = time.perf_counter()
        for _ in range(_CALLS_A_BATCH):
            call()
        seconds.append((time.perf_counter() - start) / _CALLS_A_BATCH)
    return statistics.quantiles(seconds, n=4)


def _round_trip(rank: int) -> list[float]:
    """Time one byte from rank 0 to rank 1 and back, on plain sockets. Only rank 0 has a result."""
    with socket.create_server((_ADDRESS.format(1 + rank), _ECHO_PORT)) as server:
        dist.barrier()
        if rank == 0:
            with socket.create_connection((_ADDRESS.format(2), _ECHO_PORT)) as peer:
                return _quartiles(lambda: (peer.send(b"x"), peer.recv(1)))
        if rank == 1:
            with server.accept()[0] as peer:
                while byte := peer.recv(1):
                    peer.send(byte)
    return []


def _local_message() -> list[float]:
    sender, receiver = socket.socketpair()
    with sender, receiver:
        return _quartiles(lambda: (sender.send(bytes(1024)), receiver.recv(1024)))


if __name__ == "__main__":
    if sys.argv[1] == "hosts":
        sys.exit(_run_hosts(int(sys.argv[2]), sys.argv[3:]))
    _run_rank(int(sys.argv[2]), sys.argv[3:])
