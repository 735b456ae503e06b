"""A rank that is late is waited for, and one that will not come is named."""

import logging
import os
import re
import signal
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

import shardwise
from shardwise._comm import late_ranks
from shardwise._comm.rendezvous import polls
from shardwise._grads import full_grad
from shardwise._unshard import server
from shardwise._utils import timeouts
from shardwise._utils.messages import warn_of_wait
from tests.core.pair import Pair
from tests.core.test_lone_reads import stop
from tests.large_models.support import Net, stage_3
from tests.support.graces import graces
from tests.support.pool import Pool
from tests.support.reference import assert_close, batch, square_loss, this_rank, world_size


@contextmanager
def logged():
    """The messages of the block, as if no route had been logged before."""
    messages, log = [], logging.getLogger("shardwise")
    handler, level = logging.Handler(), log.level
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler), log.setLevel(logging.INFO)
    try:
        with mock.patch.object(late_ranks, "_logged", set()):
            yield messages
    finally:
        log.removeHandler(handler), log.setLevel(level)


def asking_soon():
    return mock.patch.multiple(timeouts, ASK=0.005, ASK_IN_READ=0.005, ANSWER=0.1)


def be_late(*_):
    """On the last rank, wait until others have asked what keeps it, and have waited on."""
    if this_rank() == world_size() - 1:
        with mock.patch.object(server, "own_status", side_effect=server.own_status) as asked:
            assert any(asked.call_count >= 3 * world_size() for _ in polls(60))


def run_late_in_training(stage, where, transport):
    pair = stage_3(model=Net(8), options={"stage": stage, "transport": transport}).train(3)
    with (
        asking_soon(),
        logged() as messages,
        mock.patch.object(full_grad, "NEGOTIATE_FROM_BYTES", 0),
        mock.patch.object(server.ShardServer, "read_from", side_effect=AssertionError("remote")),
    ):
        if where == "forward":
            be_late()
        if where == "backward":
            pair.model.blocks[-2].up.weight.register_hook(be_late)
        pair.zero_grad(), pair.backward()
        if where == "read":
            be_late()
        pair.check_gradients(), pair.step(), pair.check()
    assert messages == []


@pytest.mark.parametrize("transport", ["auto", "point_to_point"])
@pytest.mark.parametrize("where", ["forward", "backward", "read"])
@pytest.mark.parametrize("stage", [2, 3])
def test_a_late_rank_sends_nobody_to_a_slower_route(pool3, stage, where, transport):
    pool3.run(run_late_in_training, stage, where, transport)


def run_routes():
    pair = stage_3(torch.optim.Adam).train(1)
    with asking_soon(), graces(1000), logged() as messages, torch.no_grad():
        for _ in range(2):
            if this_rank() == 0:
                pair.model(batch(0, 0)), pair.optimizer.state_dict()
            dist.barrier()
    return messages


def test_each_slower_route_is_logged_once_with_its_cause(pool2):
    (weights, state), others = pool2.run(run_routes)
    cause = "since rank 1 waits in a collective of the script's own"
    assert f"gathers weights by remote reads, {cause}" in weights
    assert f"reads the optimizer's state remotely, {cause}" in state
    assert others == []


def run_warning(call, folder):
    pair = Pair()
    pair.backward()
    ask, warned = pair.optimizer._engine.group.sync_state.ask, folder.with_name("warned")

    def warn(*args):
        warn_of_wait(*args)
        if this_rank() == 0:
            warned.touch()

    with (
        mock.patch.multiple(timeouts, ASK=0.005, ANSWER=60, WARNING=0),
        mock.patch.object(late_ranks, "warn_of_wait", warn),
        logged() as messages,
    ):
        if this_rank() == 0:  # until only rank 3 is missing
            assert any(ask(1).kind and ask(2).kind for _ in polls(60))
        if this_rank() == 3:
            assert any(warned.exists() for _ in polls(60))
        pair.step() if call == "step" else shardwise.save_checkpoint(folder, model=pair.model)
    return messages


@pytest.mark.parametrize("call", ["step", "save_checkpoint"])
def test_a_long_wait_warns_of_the_rank_that_is_missing(pool4, call, tmp_path):
    messages = pool4.run(run_warning, call, tmp_path / "run")[0]
    assert any(re.search(rf"Rank 0 has waited .* for ranks? .*3, in {call}", m) for m in messages)


def run_stopped():
    pair = Pair(torch.optim.Adam).train(1)
    dist.all_gather_object(pids := [None] * 2, os.getpid())
    if this_rank() == 0:  # to the others, a stopped rank is like one that holds the GIL
        resume = mock.Mock(side_effect=lambda *_: os.kill(pids[1], signal.SIGCONT))
        with (
            graces(0),
            mock.patch.multiple(timeouts, WARNING=0.05, ANSWER=0.05),
            mock.patch.object(server, "warn_of_wait", resume),
        ):
            stop(pids[1])
            assert_close(pair.optimizer.state_dict()["state"], pair.plain.state_dict()["state"])
        assert resume.call_args.args[1] == "rank 1"
    pair.train(1)


def test_a_rank_that_cannot_answer_is_only_late(pool2):
    pool2.run(run_stopped)


def run_lone_save(elsewhere, ddp, folder):
    pair = Pair(torch.optim.Adam, ddp=ddp).train(2)
    if this_rank() == 0:
        with asking_soon(), pytest.raises(RuntimeError, match="every rank must call it") as caught:
            shardwise.save_checkpoint(folder, model=pair.model, optimizer=pair.optimizer)
        assert f"waits in {elsewhere}" in str(caught.value) and "if rank == 0" in str(caught.value)
    if "collective" in elsewhere and ddp is None:
        dist.barrier()
    pair.train(1)


@pytest.mark.parametrize(
    ("elsewhere", "ddp"), [("backward", None), ("a collective", None), ("a collective", {})]
)
def test_a_save_that_the_others_will_not_make_raises_with_no_timeout(
    pool, elsewhere, ddp, tmp_path
):
    pool.run(run_lone_save, elsewhere, ddp, tmp_path / "run")


def run_slow_save(folder):
    pair = Pair().train(1)
    if this_rank() == 0:
        with pytest.raises(RuntimeError, match=r"rank 1 did not come in 0\.05 s\.$"):
            shardwise.save_checkpoint(folder, optimizer=pair.optimizer, timeout=0.05)
        (folder.parent / "done").touch()
    assert any((folder.parent / "done").exists() for _ in polls(60))


def test_a_slow_rank_gets_no_blame_for_the_script(pool2, tmp_path):
    pool2.run(run_slow_save, tmp_path / "run")


def run_with_sends(folder):
    """gloo counts sends among a group's collectives, so rank 2 seems to be ahead."""
    pair = Pair().train(1)
    for _ in range(3):
        if this_rank():
            (dist.send if this_rank() == 1 else dist.recv)(torch.zeros(1), 3 - this_rank())
    with asking_soon():
        be_late()
        shardwise.save_checkpoint(folder, optimizer=pair.optimizer)


def test_sends_between_other_ranks_are_not_taken_for_a_wait(pool3, tmp_path):
    pool3.run(run_with_sends, tmp_path / "run")


def run_killed():
    pair = Pair().train(1)
    dist.barrier()
    if this_rank() == 3:
        os._exit(1)
    with pytest.raises(RuntimeError) as caught:
        square_loss(pair.model, 0, 0).backward()
    return str(caught.value)


def test_every_rank_names_the_one_that_was_killed():
    with Pool(4) as pool:
        for message in pool.run(run_killed, may_die=[3])[:3]:
            assert message.endswith("rank 3 has exited, or was killed")


def run_other_collective():
    pair = Pair(options={"process_group": dist.new_group()}).train(1)
    message = None
    if this_rank() < 3:
        with asking_soon(), pytest.raises(RuntimeError) as caught:
            square_loss(pair.model, 0, 0).backward()
        message = str(caught.value)
    dist.barrier()
    return message


def test_a_backward_pass_that_another_rank_will_not_make_raises_with_no_timeout(pool4):
    for message in pool4.run(run_other_collective)[:3]:
        assert "rank 3 waits in a collective of the script's own" in message


class Features(Dataset):
    def __init__(self, model):
        self.model = model

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.model(batch(0, 0)).detach()


def run_forked_loader():
    pair = stage_3().train(1)
    loader = DataLoader(Features(pair.model), num_workers=1, multiprocessing_context="fork")
    with (
        mock.patch.dict("multiprocessing.process._current_process._config", daemon=False),
        pytest.raises(RuntimeError, match=rf"forked from rank {this_rank()}.*deepcopy\(model\)"),
    ):
        list(loader)
    pair.train(1)


def test_a_forked_loader_that_uses_a_sharded_model_is_told_so(pool2):
    pool2.run(run_forked_loader)
