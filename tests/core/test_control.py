"""The control channel, the exchange through the store, and releases, with threads for ranks."""

import math
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from operator import add
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardwise._comm import network, rendezvous
from shardwise._comm.control import FakeControl, PeerError, SocketControl, rounds_of
from shardwise._unshard.releases import Releases, neighbours_of

SIZES = [2, 3, 4, 6, 7, 8, 13]


def connected(size, timeout=60):
    links = [{} for _ in range(size)]
    for rank in range(size):
        for other in {each.partner for each in rounds_of(rank, size)} - links[rank].keys():
            links[rank][other], links[other][rank] = map(network.tracked, socket.socketpair())
    return [SocketControl(rank, size, links[rank], timeout) for rank in range(size)]


def on_each(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items, timeout=120))


@pytest.mark.parametrize("size", SIZES)
def test_all_ranks_get_the_values_in_the_order_of_the_ranks(size):
    # Empty, short, and longer than a socket buffers.
    values = [bytes([rank]) * (0, 5, 1 << 20)[rank % 3] for rank in range(size)]

    def exchange(control):
        return [control.combined(each[control.rank], add) for each in (values, values[::-1])]

    expected = [b"".join(values), b"".join(values[::-1])]
    assert on_each(exchange, connected(size)) == [expected] * size


@pytest.mark.parametrize("size", SIZES)
def test_all_ranks_get_the_same_bits_of_a_sum(size):
    terms = torch.randn(size, 100, generator=torch.Generator().manual_seed(0))
    sums = terms.clone()
    on_each(lambda control: control.all_reduce(sums[control.rank], "sum")(None), connected(size))
    assert (sums == sums[0]).all()
    torch.testing.assert_close(sums[0], terms.sum(0))


@pytest.mark.parametrize("size", [1, *SIZES, 1000])
def test_a_fake_group_has_every_rank_once(size):
    assert FakeControl(0, size).combined(b"a", add) == b"a" * size


@pytest.mark.parametrize("size", [500, 3000, 4096])
def test_a_rank_has_log_n_partners_and_its_first_are_on_its_host(size):
    every = [rounds_of(rank, size) for rank in range(size)]
    assert max(map(len, every)) <= math.log2(size) + 2
    crossings = (sum(r.partner // 8 != rank // 8 for r in own) for rank, own in enumerate(every))
    assert max(crossings) <= math.ceil(math.log2(size / 8)) + (size != 4096)


def interrupted_in_a_receive():
    """As by Ctrl-C, which only the main thread gets."""
    real, main = network._Socket.recv, threading.current_thread()

    def interrupted(link, count):
        if threading.current_thread() is main:
            raise KeyboardInterrupt
        return real(link, count)

    return mock.patch.object(network._Socket, "recv", interrupted)


@pytest.mark.parametrize("how", ["timeout", "interrupt"])
def test_a_rank_that_has_stopped_waiting_still_passes_messages_on(how):
    first, *others = connected(6)
    exchange = first.exchange(b"0", add)
    if how == "timeout":
        assert not exchange(0) and first.awaited_rank == 1
    else:
        with interrupted_in_a_receive(), pytest.raises(KeyboardInterrupt):
            exchange(None)
    results = on_each(lambda control: control.combined(b"%d" % control.rank, add), others)
    assert results == [b"012345"] * 5
    assert exchange(None) and exchange.value == b"012345"


def test_every_rank_hears_of_one_that_is_gone():
    *living, dead = connected(8)
    for link in dead._links.values():
        link.close()

    def fails(control):
        with pytest.raises(PeerError, match="rank 7 has exited, or was killed"):
            control.combined(b"", add)

    on_each(fails, living)


def test_a_silent_rank_is_named_after_the_timeout():
    waiting, _silent = connected(2, timeout=0.05)
    with pytest.raises(PeerError, match=r"rank 1 was silent for 0\.05 s"):
        waiting.combined(b"", add)


@pytest.mark.parametrize("size", [2, 5, 16])
def test_the_exchange_through_the_store_reads_log_n_keys_and_leaves_none(size):
    store = dist.HashStore()

    def exchange(rank):
        own = mock.Mock(wraps=store)
        result = rendezvous.exchange(own, rank, size, "prefix", 60, bytes([rank]), add)
        return result, own.get.call_count

    results, reads = zip(*on_each(exchange, range(size)), strict=True)
    assert set(results) == {bytes(range(size))}
    assert max(reads) <= math.ceil(math.log2(size)) and store.num_keys() == 0


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("seed", range(5))
def test_pieces_are_freed_exactly_when_all_other_ranks_have_released_them(size, seed):
    generator, links = random.Random(seed), {}
    released, freed, heard = set(), set(), set()

    def build(rank):
        def free(key):
            assert released >= set(range(size)) - {rank}
            freed.add(rank)

        def send(neighbour, *message):
            links.setdefault((rank, neighbour), []).append(message)

        releases = Releases(neighbours_of(rank, size), send, lambda *_: heard.add(rank), free)
        releases.add(7)
        return releases

    def deliver(count):
        while count and (busy := [link for link, messages in links.items() if messages]):
            (sender, receiver), count = generator.choice(busy), count - 1
            ranks[receiver].hear(sender, *links[sender, receiver].pop(0))

    ranks = [build(rank) for rank in range(size)]
    *first, last = generator.sample(range(size), size)
    for rank in first:
        released.add(rank)
        ranks[rank].release(7, 0)
        deliver(generator.randrange(4))
    deliver(-1)
    assert freed == {last} and last in heard
    released.add(last)
    ranks[last].release(7, 0)
    deliver(-1)
    assert freed == set(range(size)) and not any(each.open for each in ranks)
