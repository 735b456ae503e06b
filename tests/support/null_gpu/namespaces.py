"""Two hosts that are network namespaces, joined by one link and by nothing else.

It needs Linux with `unshare`, `nsenter` and `ip`, and no privileges.
"""

import contextlib
import ctypes
import os
import socket
import subprocess

LINK = "link0"
ADDRESSES = ("10.0.0.1", "10.0.0.2")


class Namespaces:
    """For `run(hosts=...)`. Each host's name resolves to loopback, as it does on Ubuntu.

    `variables` are all that the ranks are told about the network, besides the store's address.
    """

    hosts = 2

    def __init__(self, **variables):
        self._variables = variables

    @contextlib.contextmanager
    def opened(self):
        """Gives the id of a process on each host."""
        with (
            _holder("unshare", "--user", "--map-root-user", "--net", "--uts") as first,
            _holder(*_inside(first), "unshare", "--net", "--uts") as second,
        ):
            _ip(first, f"link add {LINK} type veth peer name {LINK} netns {second}")
            for holder, address in zip((first, second), ADDRESSES, strict=True):
                _ip(holder, f"address add {address}/24 dev {LINK}")
                _ip(holder, f"link set {LINK} up")
                _ip(holder, "link set lo up")
            yield first, second

    def enter(self, host, holders):
        """Called in a rank, before it has threads. Returns its environment variables."""
        setns = ctypes.CDLL(None, use_errno=True).setns
        for kind in ("user", "net", "uts"):
            with open(f"/proc/{holders[host]}/ns/{kind}") as namespace:
                if setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"Could not enter the {kind} namespace")
        socket.sethostname("localhost")
        return {
            "MASTER_ADDR": ADDRESSES[0],
            "MASTER_PORT": "29500",
            # Real hosts would differ in their names and boot ids.
            "NCCL_HOSTID": f"host-{host}",
            **self._variables,
        }


@contextlib.contextmanager
def _holder(*command):
    """A process that keeps its namespaces until its input is closed, at the latest as we end."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, "sh", "-c", "echo && exec cat"], **pipes) as process:
        if not os.read(process.stdout.fileno(), 1):
            raise RuntimeError(f"Could not make a namespace with `{' '.join(command)}`.")
        yield process.pid


def _inside(holder):
    return "nsenter", f"--target={holder}", "--user", "--net", "--preserve-credentials"


def _ip(holder, command):
    subprocess.run([*_inside(holder), "ip", *command.split()], check=True, timeout=60)
