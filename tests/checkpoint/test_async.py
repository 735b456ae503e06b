"""`async_save=True`."""

import os
import signal
import sys
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardwise import CheckpointError, load_checkpoint, save_checkpoint
from shardwise._checkpoint.folder import Draft
from tests.checkpoint.runs import Run, assert_equal
from tests.support import launch
from tests.support.pool import Pool
from tests.support.reference import this_rank


def before_writing(action):
    write = Draft.write

    def delayed(*args):
        action()
        write(*args)

    return mock.patch.object(Draft, "write", delayed)


def train_while_saving(path, stage):
    run = Run.build(stage, dtype=torch.bfloat16).train(range(2))
    at_save, history, gate = run.snapshot(), [1], threading.Event()
    with before_writing(gate.wait):
        saving = run.save(path, extra={"history": history}, async_save=True)
        try:
            history.append(2)
            run.train(range(2, 4))
            assert not saving.done()
            assert not path.exists()
            dist.barrier()
        finally:
            gate.set()
        run.train(range(4, 20))
        saving.result()
    assert path.exists()
    assert_equal(run.weights(), Run.build(stage, dtype=torch.bfloat16).train(range(20)).weights())
    assert run.load(path) == {"history": [1]}
    assert_equal(run.snapshot(), at_save)


@pytest.mark.parametrize("stage", [1, 2])
def test_training_goes_on_and_the_state_at_the_call_is_saved(pool, tmp_path, stage):
    pool.run(train_while_saving, tmp_path / "run", stage)


def back_to_back(path):
    for step in range(3):
        save_checkpoint(path, extra={"step": step}, async_save=True)
    return load_checkpoint(path)


def test_the_next_save_or_load_waits(pool2, tmp_path):
    assert pool2.run(back_to_back, tmp_path) == [{"step": 2}] * 2


def test_a_failure_that_nobody_saw_is_raised_by_the_next_call(tmp_path, caplog):
    with before_writing(mock.Mock(side_effect=OSError("unplugged"))):
        save_checkpoint(tmp_path, async_save=True)
        with pytest.raises(CheckpointError, match=r"earlier asynchronous save.*unplugged"):
            save_checkpoint(tmp_path)
    assert "unplugged" in caplog.text
    save_checkpoint(tmp_path)


def die_while_saving(path, victim):
    save_checkpoint(path, extra={"step": 1})
    group = dist.new_group(timeout=timedelta(seconds=60))

    def die():
        dist.barrier()
        if this_rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    gate = threading.Event()
    with (
        before_writing(gate.wait),
        mock.patch("shardwise._comm.group.Group.timeout", 1.0),
        mock.patch("shardwise._utils.timeouts.STORE_HOST_LINGER", 0.1),
    ):
        saving = save_checkpoint(
            path, extra={"step": 2}, async_save=True, process_group=group, timeout=60
        )
        try:
            die()
        finally:
            gate.set()
        return str(saving.exception())


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_fails_the_save_and_leaves_the_previous_one(tmp_path, victim):
    with Pool(2) as pool:
        errors = pool.run(die_while_saving, tmp_path, victim, may_die=[victim])
    assert "A rank has died" in errors[1 - victim]
    assert load_checkpoint(tmp_path) == {"step": 1}


SCRIPT = """
import sys, time
import torch.distributed as dist
from tests.checkpoint.runs import Run
from shardwise._checkpoint.folder import Draft

dist.init_process_group("gloo")
write = Draft.write
Draft.write = lambda *args: (time.sleep(0.5), write(*args))
Run.build().train(range(2)).save(sys.argv[1], extra={"step": 2}, async_save=True)
dist.destroy_process_group()
"""


def test_a_script_that_ends_at_once_still_saves(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    launch.fresh_ranks(tmp_path / "script.py", tmp_path / "run")
    assert Run.build(None).load(tmp_path / "run") == {"step": 2}


FAILING = """
import atexit, multiprocessing, os, sys, threading
from shardwise import save_checkpoint
from shardwise._checkpoint.folder import Draft

def fail(*args):
    gate.wait()
    raise OSError("unplugged")

def save(asks=False):
    saving = save_checkpoint(os.path.join(sys.argv[1], "run"), async_save=True)
    statuses.append(in_a_child(int))  # as a data loader's worker, it has no save to wait for
    gate.set()
    if asks:
        saving.exception()

def in_a_child(function, *args):
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    child.join()
    return child.exitcode

Draft.write, gate, statuses = fail, threading.Event(), []
statuses += in_a_child(save), in_a_child(save, True)
log = open(os.path.join(sys.argv[1], "log"), "w")
atexit.register(lambda: log.write(str(statuses)))
save()
"""


def test_a_failure_that_nobody_saw_sets_the_exit_status(tmp_path):
    ended = launch.run([sys.executable, "-c", FAILING, tmp_path], check=False)
    assert ended.returncode == 1
    assert ended.stdout.count("Exiting with status 1. The earlier") == 2
    assert (tmp_path / "log").read_text() == "[1, 0, 0]"
