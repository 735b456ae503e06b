"""A job starts where each host's name resolves to loopback and only NCCL_SOCKET_IFNAME is set."""

import os
import socket
import warnings

import pytest

from tests.null_gpu.models import train
from tests.support import null_gpu
from tests.support.null_gpu.namespaces import LINK

# NCCL takes a prefix of the interface's name.
HOSTS = null_gpu.Namespaces(NCCL_SOCKET_IFNAME=LINK[:-1])


def train_on_hosts(options):
    assert socket.gethostbyname(socket.gethostname()).startswith("127.")
    assert "GLOO_SOCKET_IFNAME" not in os.environ
    # A fallback that sends control messages through the device warns, and names this.
    warnings.filterwarnings("error", "(?s).*SOCKET_IFNAME")
    train(options, depth=2, steps=4)
    return os.readlink("/proc/self/ns/net")


@pytest.mark.parametrize("options", [{"ddp": {}}, {"stage": 2}, {"stage": 3}], ids=str)
def test_a_job_trains(options):
    report = null_gpu.run(train_on_hosts, options, hosts=HOSTS, races=True, timeout=60)
    assert len({*report.results, os.readlink("/proc/self/ns/net")}) == 3
    report.assert_no_deadlock()
    assert report.host_waits_in(3) == []
