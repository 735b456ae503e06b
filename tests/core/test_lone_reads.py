"""One rank reads gradients and state alone, whatever the others do meanwhile."""

import copy
import gc
import os
import pickle
import signal
import threading
import time
import warnings
import weakref
from datetime import timedelta
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import optim

from shardwise._comm.rendezvous import polls
from shardwise._grads import full_grad
from shardwise._optim.state import ShardedState
from shardwise._unshard import server
from shardwise._unshard.message import Message, open_message
from tests.core.pair import Pair
from tests.core.test_optimizers import Lamb
from tests.support.graces import graces
from tests.support.pool import Pool
from tests.support.reference import assert_close, make_model, square_loss, this_rank, world_size


def check_everything(pair):
    close = lambda *both: torch.testing.assert_close(*both, check_device=False)  # noqa: E731
    close(pair.optimizer.state_dict()["state"], pair.plain.state_dict()["state"])
    for ours, theirs in zip(*(model.parameters() for model, _ in pair.sides), strict=True):
        close(pair.optimizer.full_grad(ours), theirs.grad)
        close(None if ours.grad is None else ours.grad + 0, theirs.grad)
        close(pair.optimizer.full_state(ours), pair.plain.state.get(theirs, {}))
        close(pair.optimizer.full_weight(ours), theirs.detach())


def read_throughout(pair, readers, meanwhile):
    def read():
        if this_rank() in readers:
            check_everything(pair)
        meanwhile()

    with graces(0.02):
        for _ in range(2):
            for stage in (
                pair.zero_grad,
                pair.backward,
                pair.backward,
                lambda: pair.clip(0.1),
                pair.step,
            ):
                stage()
                read()
    pair.train(1)


def run_reads(optimizer_class, ddp, readers, waits):
    read_throughout(
        Pair(optimizer_class, ddp=ddp), readers, dist.barrier if waits else lambda: None
    )


@pytest.mark.parametrize("waits", [False, True], ids=["train on", "barrier"])
@pytest.mark.parametrize("readers", [[0], [1, 2]], ids=str)
@pytest.mark.parametrize(
    ("optimizer_class", "ddp"), [(optim.Adam, None), (Lamb, None), (optim.Adam, {})]
)
def test_reads_at_every_point_of_the_loop(pool3, optimizer_class, ddp, readers, waits):
    pool3.run(run_reads, optimizer_class, ddp, readers, waits)


def run_scheme():
    levels = ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
    scheme = [{"sharding_group": ranks, "group_size": 2} for ranks in levels]
    read_throughout(Pair(optim.Adam, options={"sharding_scheme": scheme}), [1], dist.barrier)


def test_reads_where_a_scheme_has_reordered_the_shards(pool4):
    pool4.run(run_scheme)


def run_together():
    pair = Pair(optim.Adam, options={"process_group": dist.new_group()}).train(1)
    with (
        mock.patch.object(full_grad, "NEGOTIATE_FROM_BYTES", 0),
        mock.patch.object(
            server.ShardServer, "read_from", side_effect=AssertionError("read alone")
        ),
    ):
        store, counts = pair.optimizer._engine.group.c10d_store, []
        for _ in range(2):
            check_everything(pair)
            counts.append(store.num_keys())
    assert counts[1] <= counts[0] + 2 * world_size()


def test_a_read_by_all_ranks_is_collective_and_leaves_no_trail_of_keys(pool):
    pool.run(run_together)


def run_masters():
    pair = Pair(optim.Adam, model=make_model().bfloat16())
    square_loss(pair.model, 0, this_rank()).backward()
    pair.optimizer.step()
    pair.model[0].weight.data[::2] = 3
    pair.optimizer.consolidate_state_dict(to=-1)
    gathered = copy.deepcopy(pair.optimizer.state_dict())
    assert (
        len(pair.optimizer.local_optimizer.state)
        and (gathered["state"][0]["master_weight"][::2] == 3).all()
    )
    with graces(0.02):
        if this_rank() == 1:
            torch.testing.assert_close(pair.optimizer.state_dict(), gathered, rtol=0, atol=0)
    dist.barrier()


def test_masters_read_alone_follow_writes_to_the_weights(pool):
    pool.run(run_masters)


def loaded_pair():
    pair = Pair(optim.Adam).train(1)
    earlier = copy.deepcopy(pair.plain.state_dict())
    return pair.train(1), earlier


def run_behind():
    pair, earlier = loaded_pair()
    time.sleep(0.3 * this_rank())
    pair.optimizer.load_state_dict(earlier)
    with graces(0.02):
        if this_rank() == 0:
            assert_close(pair.optimizer.state_dict()["state"], earlier["state"])
    dist.barrier()


def test_a_rank_that_is_behind_answers_once_it_has_caught_up(pool):
    pool.run(run_behind)


@graces(0.02)
def run_past(change):
    pair, earlier = loaded_pair()
    weight = pair.model[0].weight
    changes = {
        "load": lambda: pair.optimizer.load_state_dict(earlier),
        "state": lambda: pair.optimizer.set_full_state(weight, "exp_avg", torch.ones_like(weight)),
        "weight": lambda: pair.optimizer.set_full_weight(weight, torch.ones_like(weight)),
    }
    if this_rank():
        changes[change]()
    dist.barrier()
    if not this_rank():
        check_everything(pair)
        changes[change]()
    dist.barrier()


@pytest.mark.parametrize("change", ["load", "state", "weight"])
def test_a_rank_that_has_gone_on_serves_the_old_values(pool2, change):
    pool2.run(run_past, change)


def run_changed_while_answering():
    original, has_begun, has_loaded = ShardedState.answer, threading.Event(), threading.Event()

    def slow(self, index):
        found = original(self, index)
        has_begun.set()
        assert this_rank() == 0 or has_loaded.wait(30)
        return found

    with mock.patch.object(ShardedState, "answer", slow), graces(0.02):
        pair, earlier = loaded_pair()
        if this_rank():
            assert has_begun.wait(30)
            pair.optimizer.load_state_dict(earlier)
            has_loaded.set()
        else:
            check_everything(pair)
    dist.barrier()


def test_a_change_in_the_middle_of_an_answer_gives_no_mixture(pool2):
    pool2.run(run_changed_while_answering)


def stop(pid):
    (process := psutil.Process(pid)).suspend()
    assert any(
        all(psutil.Process(each.id).status() == "stopped" for each in process.threads())
        for _ in polls(60)
    )


def run_silent():
    group = dist.new_group(timeout=timedelta(seconds=3))
    pair = Pair(optim.Adam, options={"process_group": group}).train(1)
    dist.all_gather_object(pids := [None] * 2, os.getpid())
    if this_rank() == 0:
        stop(pids[1])
        try:
            with graces(0), pytest.raises(RuntimeError, match="rank 1 has not answered for 3 s"):
                pair.optimizer.state_dict()
        finally:
            os.kill(pids[1], signal.SIGCONT)
        check_everything(pair)
    dist.barrier()
    pair.train(1)


def test_a_rank_that_is_silent_past_the_groups_timeout_gives_an_error(pool2):
    pool2.run(run_silent)


def run_dead():
    pair = Pair(optim.Adam).train(1)
    if this_rank():
        os._exit(1)
    with pytest.raises(RuntimeError):
        dist.barrier()
    with graces(0.02), pytest.raises(RuntimeError, match="rank 1 has exited, or was killed"):
        pair.optimizer.state_dict()
    return "reported"


def test_a_dead_rank_is_reported():
    with Pool(2) as pool:
        assert pool.run(run_dead, may_die=[1])[0] == "reported"


def run_dropped():
    pair = Pair(optim.Adam).train(1)
    moment = weakref.ref(next(iter(pair.optimizer.local_optimizer.state.values()))["exp_avg"])
    if this_rank():
        del pair
        gc.collect()
    dist.barrier()
    if this_rank() == 0:
        with graces(0.02):
            check_everything(pair)
        del pair
        gc.collect()
    assert any(moment() is None for _ in polls(30))


def test_a_dropped_optimizer_is_served_until_every_rank_has_dropped_it(pool):
    pool.run(run_dropped)


def run_nothing_is_unpickled():
    pair = Pair(optim.Adam).train(1)
    with graces(0.02), mock.patch.object(server, "open_message", wraps=open_message) as opened:
        with mock.patch.object(pickle, "loads", side_effect=AssertionError("unpickled")):
            if this_rank() == 0:
                check_everything(pair)
            dist.barrier()
        return opened.called


def test_only_the_reader_unpickles(pool2):
    assert pool2.run(run_nothing_is_unpickled) == [True, False]


def run_skipped_backward():
    pair = Pair()
    if this_rank():
        square_loss(pair.model, 0, 0).backward()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        pair.optimizer.full_grad(pair.model[0].weight)
        pair.optimizer.clip_grad_norm(None)
    assert pair.optimizer.full_grad(pair.model[0].weight).any()
    return ["skipped a backward pass" in str(each.message) for each in said]


def test_a_rank_that_read_before_it_took_part_in_a_reduction_is_warned(pool2):
    assert pool2.run(run_skipped_backward) == [[True], []]


def test_a_parcel_keeps_any_layout_and_dtype():
    base = torch.arange(60.0).view(3, 4, 5)
    tensors = [
        base.permute(2, 0, 1),
        base[1:, ::2, 3],
        base[0, 0, 0],
        base[:0],
        base[0].expand(2, 4, 5),
    ]
    value = {"nested": [each.to(kind) for each in tensors for kind in (torch.float32, torch.bool)]}
    parcel = Message({**value, "count": 3})
    received = torch.cat(
        [chunk.clone() for chunk in parcel.chunks(torch.empty(7, dtype=torch.uint8))]
    )
    assert len(received) == parcel.total_bytes
    torch.testing.assert_close(open_message(received, parcel.outline_bytes), {**value, "count": 3})
