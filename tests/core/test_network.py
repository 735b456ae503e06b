"""How the ranks find one another: the interface, failures, strangers and restarts."""

import os
import socket
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from shardwise._comm import network, rendezvous
from shardwise._unshard import server
from shardwise._utils import timeouts
from shardwise.integration import Ranks
from tests.core.pair import Pair
from tests.core.test_hosts import on_hosts
from tests.core.test_lone_reads import check_everything
from tests.support.graces import graces
from tests.support.launch import forked
from tests.support.null_gpu.namespaces import ADDRESSES, LINK, Namespaces
from tests.support.pool import Pool
from tests.support.reference import this_rank


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("eth", ["eth0", "eth01"]),
        ("=eth0", ["eth0"]),
        ("ib, eth01", ["eth01", "ib0"]),
        ("^docker,lo", ["eth0", "eth01", "ib0"]),
        ("^=eth0,lo,docker0", ["eth01", "ib0"]),
        ("ib0:1,", ["ib0"]),
    ],
)
def test_nccls_lists_of_interfaces(setting, expected):
    names = ["lo", "docker0", "eth0", "eth01", "ib0"]
    assert [name for name in names if network.matches_nccl_list(name, setting)] == expected


def be_host(host, holders, store_path, variables):
    """Train on one of two hosts whose names resolve to loopback, and tell how they connected."""
    for name in [name for name in os.environ if name.startswith(("GLOO_", "NCCL_"))]:
        del os.environ[name]
    os.environ.update(Namespaces().enter(host, holders))
    if host == 0:  # as where the launcher is given this host's name
        os.environ["MASTER_ADDR"] = "localhost"
    if store_path:
        del os.environ["MASTER_ADDR"]
    # The script's own group is told the interface, as NCCL would find it by itself.
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=LINK):
        place = {"rank": host, "world_size": 2, "timeout": timedelta(seconds=60)}
        dist.init_process_group("gloo", store_path and f"file://{store_path}", **place)
    with mock.patch.dict(os.environ, variables):
        found = Ranks("a test").network()
    assert (found.hosts, found.interface, found.address) == (2, LINK, ADDRESSES[host])
    print(f"host {host}: {found.chosen_by}", flush=True)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=LINK), graces(0.02):
        pair = Pair(torch.optim.Adam).train(1)
        if host == 0:
            check_everything(pair)
    dist.barrier()


HOST = """
import ast, sys
from tests.core.test_network import be_host
be_host(*ast.literal_eval(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("has_file_store", "variables", "expected"),
    [
        (False, {}, ["the route to another host", "the route to the store"]),
        (False, {"NCCL_SOCKET_IFNAME": "^docker"}, ["NCCL_SOCKET_IFNAME"] * 2),
        (True, {}, ["the first interface"] * 2),
    ],
    ids=["nothing set", "NCCL's list", "a file for a store"],
)
def test_two_hosts_choose_the_link(tmp_path, has_file_store, variables, expected):
    (script := tmp_path / "host.py").write_text(HOST)
    store = str(tmp_path / "store") if has_file_store else None
    with Namespaces().opened() as holders, ThreadPoolExecutor(2) as threads:
        arguments = (repr((host, holders, store, variables)) for host in range(2))
        runs = list(threads.map(lambda each: forked(script, each, timeout=100), arguments))
    for host, done in enumerate(runs):
        assert f"host {host}: {expected[host]}" in done.stdout


def run_one_host():
    dist.barrier(group := dist.new_group())
    before = {each.laddr for each in psutil.Process().net_connections("inet")}
    pair = Pair(options={"process_group": group}).train(1)
    after = {each.laddr for each in psutil.Process().net_connections("inet")}
    return Ranks("a test", pair.optimizer.process_group).network()[2:], after - before


def test_ranks_of_one_host_open_no_port(pool2):
    found = ("lo", "local socket", "one host")
    assert pool2.run(run_one_host) == [(found, set())] * 2


def cannot_connect(fault):
    """Only rank 2 has the fault."""
    if this_rank() != 2:
        return mock.patch.object(timeouts, "CONNECT", 3600)  # so these hear of it, or hang
    if fault == "no such interface":
        return mock.patch.object(network, "interfaces", return_value=[("other0", "127.0.0.1")])
    return mock.patch.object(network.Endpoint, "connect", side_effect=OSError("No route to host"))


def run_unreachable(fault, cause):
    group = dist.new_group()
    with on_hosts([0, 1, 2]), cannot_connect(fault), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        with pytest.raises(RuntimeError, match=rf"rank 2 on .*{cause}.*NCCL_SOCKET_IFNAME"):
            Ranks("a test", group).network()
    assert ["each step waits" in str(each.message) for each in said] == [True]
    Pair(options={"process_group": group}).train(2)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (
            "no such interface",
            "GLOO_SOCKET_IFNAME=lo matches none of its interfaces, which are other0",
        ),
        ("no route", r"cannot reach rank 0 at 127\.0\.0\.1: No route to host"),
    ],
)
def test_all_ranks_learn_why_one_cannot_connect_and_still_train(pool3, fault, cause):
    pool3.run(run_unreachable, fault, cause)


def test_a_rank_that_is_never_called_gives_up():
    with (
        mock.patch.object(timeouts, "CONNECT", 0.05),
        mock.patch.object(network, "_choose_interface", return_value=network.LOCAL),
        pytest.raises(network.Unreachable, match=r"waited 0\.05 s for rank 1 to connect"),
    ):
        network.open_links(dist.HashStore(), 0, 2, [1], b"s" * 16)


def run_wrong_secret():
    pair = Pair(torch.optim.Adam).train(1)
    source = pair.optimizer._engine.state.source
    ours = source._server
    other = ours._endpoint._replace(secret=b"x" * 16)
    with other.connect(ours._addresses[1 - this_rank()], 60) as link:
        try:
            link.sendall(server._pack(source.key, source.version, server.Request(0)))
            answer = link.recv(1)
        except ConnectionError:
            answer = b""
    check_everything(pair)
    return answer


def test_the_shard_server_answers_no_caller_without_the_secret(pool2):
    assert pool2.run(run_wrong_secret) == [b"", b""]


def run_few_connections():
    with mock.patch.object(server, "_MOST_CONNECTIONS", 1), graces(0.02):
        pair = Pair(torch.optim.Adam, options={"process_group": dist.new_group()}).train(1)
        ours = pair.optimizer._engine.state.source._server
        assert not ours._servers and not ours._readers
        for reader in range(4):
            dist.barrier()
            if this_rank() == reader:
                check_everything(pair)
        dist.barrier()
    return len(ours._servers), len(ours._readers)


def test_connections_for_reads_are_made_at_need_and_are_bounded(pool4):
    assert all(out == 1 and into <= 2 for out, into in pool4.run(run_few_connections))


def run_attempt(port, attempt, ending):
    """One run of a job whose store outlives it. The script's own group gets new keys."""
    rank, size = this_rank(), dist.get_world_size()
    kept = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=60))
    dist.destroy_process_group()
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(attempt, kept), rank=rank, world_size=size
    )
    with mock.patch("shardwise._utils.torch_private.group_store", return_value=kept):
        if ending == "dies in the barrier":
            with mock.patch.object(rendezvous.time, "sleep", lambda _: os._exit(1)):
                Pair() if rank == 0 else None
        elif ending == "dies connecting":
            with mock.patch.object(socket.socket, "listen", lambda *_: os._exit(1)):
                Pair()
        else:
            Pair(torch.optim.Adam, options={"transport": "native"}).train(1).check_state()


def test_a_job_restarts_on_the_store_of_one_that_died_or_had_another_size():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    store = dist.TCPStore("127.0.0.1", port, **options)
    attempts = [(3, "ends"), (2, "dies connecting"), (2, "dies in the barrier"), (2, "ends")]
    for number, (size, ending) in enumerate(attempts):
        with Pool(size) as pool:
            may_die = range(size) if ending != "ends" else ()
            pool.run(run_attempt, port, str(number), ending, may_die=may_die)
    assert store.check(["shardwise/barrier"])
