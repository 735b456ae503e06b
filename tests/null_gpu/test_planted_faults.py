"""The null GPU finds faults that are planted in plain PyTorch, and none where they are mended."""

import os
import socket
import tempfile
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor

from tests.null_gpu.models import train
from tests.support import null_gpu


def ones(size=256):
    return torch.ones(size, device="cuda")


def test_ddp_is_clean():
    report = null_gpu.run(train, {"ddp": {}}, collective="all_reduce", races=True)
    report.assert_no_deadlock()
    assert len(report.calls) > 100
    assert report.races == report.host_waits_in(3, 4, 5) == []
    assert report.messages["4"] == {0: 0, 1: 0}


def test_ddp_is_clean_where_a_rank_leaves_out_the_head():
    options = {"ddp": {"find_unused_parameters": True}}
    job = {"collective": "all_reduce", "left_out": "the head", "odd_steps": [3]}
    null_gpu.run(train, options, **job).assert_no_deadlock()


def reduce_in_opposite_orders(between):
    """Two communicators, which rank 1 uses in the other order."""
    groups = [dist.group.WORLD, dist.new_group()]
    dist.all_reduce(ones(), group=groups[1])
    first, second = groups[:: -1 if dist.get_rank() else 1]
    work = dist.all_reduce(ones(), group=first, async_op=True)
    if between == "the stream waits":
        work.wait()
    elif between == "the host waits":
        with torch.cuda.stream(side := torch.cuda.Stream()):
            work.wait()
        side.synchronize()
    dist.all_reduce(ones(), group=second, async_op=True)


@pytest.mark.parametrize("between", ["the stream waits", "the host waits"])
def test_a_cycle_is_found_and_described(between):
    report = null_gpu.run(reduce_in_opposite_orders, between)
    with pytest.raises(AssertionError, match="Deadlock: 2 collectives") as caught:
        report.assert_no_deadlock()
    for words in (
        "On rank 0, all_reduce #2 of communicator 1, 1024 bytes, on stream",
        "On rank 1, all_reduce #2 of communicator 0 (the script's)",
        "reduce_in_opposite_orders",
    ):
        assert words in str(caught.value)


def test_opposite_orders_are_no_cycle_if_nothing_waits():
    null_gpu.run(reduce_in_opposite_orders, "nothing").assert_no_deadlock()


def reduce_unequally(sizes):
    for size in sizes[dist.get_rank()]:
        dist.all_reduce(ones(size))


@pytest.mark.parametrize(
    ("sizes", "words"), [([[1], [2]], "different calls"), ([[1], []], "Only some ranks")]
)
def test_calls_that_do_not_match_are_found(sizes, words):
    assert words in null_gpu.run(reduce_unequally, sizes).deadlock()


def swap(grouped):
    peer = 1 - dist.get_rank()
    calls = [dist.P2POp(dist.isend, ones(), peer), dist.P2POp(dist.irecv, ones(), peer)]
    for batch in [calls] if grouped else [calls[:1], calls[1:]]:
        dist.batch_isend_irecv(batch)


def test_ranks_that_both_send_first_deadlock_unless_their_calls_are_grouped():
    assert "Deadlock" in null_gpu.run(swap, False).deadlock()
    null_gpu.run(swap, True).assert_no_deadlock()


def tell_after_reading(word):
    """Rank 1 awaits a word from rank 0, whose host awaits a collective that needs rank 1."""
    while dist.get_rank() == 1 and not word.exists():
        if "call #2" in "".join(null_gpu.report_so_far().blocked_hosts()):
            raise TimeoutError("No word can come.")
        time.sleep(0.01)
    dist.all_reduce(total := ones(1))
    total.item()
    word.touch()


def test_a_host_that_waits_for_a_collective_blocks_until_all_ranks_have_launched_it(tmp_path):
    words = "The host of rank 0 waits for other ranks to launch call #2 of communicator 0"
    with pytest.raises(null_gpu.JobError, match=f"(?s)No word can come.*{words}"):
        null_gpu.run(tell_after_reading, tmp_path / "word")


def test_a_job_that_hangs_is_ended():
    with pytest.raises(null_gpu.JobError, match="did not end in 1 s"):
        null_gpu.run(time.sleep, 1000, timeout=1)


def misuse_streams(is_mended):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()

    def begin(name):
        torch.cuda.synchronize()
        null_gpu.begin_step(name)

    begin("read after write")
    written = ones()
    if is_mended:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        written.sum()

    begin("write after read")
    with torch.cuda.stream(side):
        written.sum()
    if is_mended:
        main.wait_stream(side)
    written.zero_()

    begin("unfinished collective")
    work = dist.all_reduce(written, async_op=True)
    if is_mended:
        work.wait()
    written.sum()
    work.wait()

    freed = ones(1 << 20)
    begin("memory reused too early")
    with torch.cuda.stream(side):
        freed.sum()
    if is_mended:
        freed.record_stream(side)
    del freed
    ones(1 << 20)

    begin("unfinished copy to the host")
    pinned = torch.empty(256, pin_memory=True).copy_(written, non_blocking=True)
    if is_mended:
        main.synchronize()
    pinned.sum()

    begin("a DTensor's local tensor")
    placed = DTensor.from_local(ones(), DeviceMesh("cuda", [0]))
    if is_mended:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        placed.sum()

    begin("separate halves")
    written[:128].zero_()
    with torch.cuda.stream(side):
        written[128:].zero_()


def test_each_kind_of_race_is_found():
    races = null_gpu.run(misuse_streams, False, ranks=1, races=True).races
    assert {race.step for race in races} == {
        "read after write",
        "write after read",
        "unfinished collective",
        "memory reused too early",
        "unfinished copy to the host",
        "a DTensor's local tensor",
    }
    assert all("misuse_streams" in race.location for race in races)


def test_mended_races_are_not():
    assert null_gpu.run(misuse_streams, True, ranks=1, races=True).races == []


def count_host_waits():
    x, host, pinned = ones(3), torch.ones(3), torch.ones(3).pin_memory()
    earlier = torch.cuda.current_stream().record_event()

    def ask_first():
        event = torch.cuda.current_stream().record_event()
        assert event.query()
        event.synchronize()

    free = {
        "an event that has said it is finished": ask_first,
        "an event of an earlier step": earlier.synchronize,
        "to the device, not blocking": lambda: x.copy_(host, non_blocking=True),
        "to pinned memory, not blocking": lambda: pinned.copy_(x, non_blocking=True),
        "a collective": lambda: dist.all_reduce(x),
        "a number of the host's": lambda: x * torch.tensor(2.0),
    }
    waiting = {
        "item": lambda: x[0].item(),
        "cpu": x.cpu,
        "nonzero": x.nonzero,
        "equal": lambda: torch.equal(x, x + 0),
        "a new tensor": lambda: torch.tensor(1.0, device="cuda"),
        "to pageable memory, not blocking": lambda: host.copy_(x, non_blocking=True),
        "an event": lambda: torch.cuda.current_stream().record_event().synchronize(),
        "the stream": torch.cuda.current_stream().synchronize,
        "the device": torch.cuda.synchronize,
    }
    for name, action in (free | waiting).items():
        null_gpu.begin_step(name)
        x.add_(1)
        action()
    return dict.fromkeys(free, 0) | dict.fromkeys(waiting, 1)


def test_each_kind_of_host_wait_is_found():
    report = null_gpu.run(count_host_waits, ranks=1)
    (expected,) = report.results
    assert {name: len(report.host_waits_in(name)) for name in expected} == expected
    assert "count_host_waits" in report.host_waits_in("cpu")[0].location
    with pytest.raises(KeyError, match="no step named"):
        report.host_waits_in("a misspelt step")


def write_in_every_way():
    with socket.create_server(("127.0.0.1", 0)) as server, tempfile.TemporaryFile() as file:
        tcp, (unix, _peer) = socket.create_connection(server.getsockname()), socket.socketpair()
        udp = socket.socket(type=socket.SOCK_DGRAM)
        udp.bind(("127.0.0.1", 0))
        null_gpu.begin_step("sockets")
        for each in tcp, unix:
            each.sendall(b"x"), each.sendmsg([b"x"])
            os.write(each.fileno(), b"x"), os.writev(each.fileno(), [b"x"])
        thread = threading.Thread(target=udp.sendto, args=(b"x", udp.getsockname()))
        thread.start(), thread.join()
        null_gpu.begin_step("a file")
        os.write(file.fileno(), b"x")


def test_every_write_to_a_socket_is_a_message():
    messages = null_gpu.run(write_in_every_way, ranks=1).messages
    assert (messages["sockets"], messages["a file"]) == ({0: 9}, {0: 0})


def use_memory_and_groups():
    null_gpu.begin_step("groups")
    halves = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    half = halves[dist.get_rank() // 2]
    torch.cuda.reset_peak_memory_stats()
    full = ones(1 << 28)
    dist.all_reduce(full)
    dist.all_gather_single(full, full.chunk(2)[dist.get_rank() % 2], half)
    dist.destroy_process_group(half)


def test_memory_traffic_and_communicators_are_reported():
    report = null_gpu.run(use_memory_and_groups, ranks=4)
    assert report.peak_bytes == [1 << 30] * 4
    assert report.bytes_sent(3, "groups") == (1.5 + 0.5) * (1 << 30)
    assert [(each.step, each.ranks, each.closed_by) for each in report.communicators] == [
        ("set-up", [0, 1, 2, 3], []),
        ("groups", [0, 1], [0, 1]),
        ("groups", [2, 3], [2, 3]),
    ]
    assert [call.kind for call in report.communicators[2].calls] == ["all_gather"] * 2


def split_the_world():
    dist.group.WORLD.bound_device_id = torch.device("cuda", torch.cuda.current_device())
    group = dist.split_group(split_ranks=[[0, 2]])
    if dist.get_rank() != 1:
        dist.all_reduce(ones(), group=group)


def test_a_communicator_that_is_split_from_another():
    report = null_gpu.run(split_the_world, ranks=3)
    report.assert_no_deadlock()
    assert [(each.size, each.ranks) for each in report.communicators[1:]] == [(2, [0, 2])]


def fail_on_rank_1():
    if dist.get_rank() == 1:
        raise ValueError("planted")


def test_a_ranks_error_fails_the_job():
    with pytest.raises(null_gpu.JobError, match=r"(?s)Rank 1 failed.*ValueError: planted"):
        null_gpu.run(fail_on_rank_1)
