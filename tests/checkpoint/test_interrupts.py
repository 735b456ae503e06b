"""After an exception, a save writes the state of one moment or refuses."""

import itertools
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shardwise import CheckpointError, load_checkpoint, save_checkpoint
from shardwise._checkpoint import load
from shardwise._comm.cpu import HostLinks
from shardwise._comm.group import Group
from shardwise._comm.sync import sync_ranks
from shardwise._optim.inner import InnerOptimizer
from tests.checkpoint.runs import Run, assert_equal, optimizer_for
from tests.core.test_control import interrupted_in_a_receive
from tests.support import launch
from tests.support.reference import make_model, this_rank

SCRIPT = Path(__file__).with_name("interrupt_runs.py")
CASES = ["1,auto", "2,auto", "3,auto", "2,native", "3,native"]


def test_sigint_at_random_moments(tmp_path):
    """The script checks each checkpoint against the plain optimizer."""
    lines = launch.forked(SCRIPT, tmp_path, 5, *CASES).stdout.splitlines()
    outcomes = [line.split()[1] for line in lines if line.startswith(tuple(CASES))]
    assert len(outcomes) == 5 * len(CASES)
    assert "saved" in outcomes


def on_own_group(stage, **options):
    """Whose channels a failure may leave in any state."""
    model, options["process_group"] = make_model(), dist.new_group()
    options |= {"module": model} if stage == 3 else {}
    wrapped = DistributedDataParallel(model) if stage == 1 else model
    return Run(wrapped, optimizer_for(model.parameters(), stage, **options))


def failing_after(owner, name, error):
    real = getattr(owner, name)

    def call(*args, **kwargs):
        real(*args, **kwargs)
        raise error

    return mock.patch.object(owner, name, call)


def fail_in_a_step(path, stage, error):
    run = on_own_group(stage).train(range(1))
    run.save(path, extra={"step": 1})
    with failing_after(InnerOptimizer, "step", error), pytest.raises(error):
        run.train(range(1, 2))
    message = "last step did not finish"
    for saved in ({"optimizer": run.optimizer}, {"model": run.model}):
        with pytest.raises(CheckpointError, match=message):
            save_checkpoint(path, **saved)
    for read in (run.optimizer.state_dict, run.optimizer.consolidate_state_dict):
        with pytest.raises(RuntimeError, match=message):
            read()
    assert load_checkpoint(path) == {"step": 1}


@pytest.mark.parametrize(
    ("stage", "error"), [(1, KeyboardInterrupt), (2, torch.OutOfMemoryError), (3, SystemExit)]
)
def test_a_step_that_raised_is_not_saved(pool2, tmp_path, stage, error):
    pool2.run(fail_in_a_step, tmp_path, stage, error)


def test_on_one_rank_the_next_step_or_load_makes_it_whole(tmp_path):
    run = Run.build().train(range(1))
    run.save(tmp_path)
    for recover in (lambda: run.load(tmp_path), lambda: run.train(range(1))):
        with failing_after(InnerOptimizer, "step", ValueError), pytest.raises(ValueError):
            run.train(range(1))
        with pytest.raises(CheckpointError, match="did not finish"):
            run.save(tmp_path)
        recover()
        run.save(tmp_path)


@pytest.mark.parametrize("stage", [None, 2])
def test_a_load_that_was_interrupted_is_not_saved(tmp_path, stage):
    Run.build(stage).train(range(2)).save(tmp_path, extra={"step": 2})
    run = Run.build(stage, seed=1)
    with (
        failing_after(load, "_load_model", KeyboardInterrupt),
        pytest.raises(CheckpointError, match=r"load.* did not finish"),
    ):
        try:
            run.load(tmp_path)
        except KeyboardInterrupt:
            run.save(tmp_path)
    assert load_checkpoint(tmp_path) == {"step": 2}


def test_a_plain_optimizer_that_was_interrupted_is_not_saved(tmp_path):
    run = Run.build(None).train(range(1))
    interrupt = mock.patch.object(torch.Tensor, "addcdiv_", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(CheckpointError, match="inside step"):
        try:
            run.train(range(1, 2))
        except KeyboardInterrupt:
            run.save(tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


def stop_at_different_points(path):
    run = Run.build().train(range(1))
    run.optimizer.param_groups[0]["lr"] /= 1 + this_rank()
    with pytest.raises(CheckpointError, match=r"rank 1 has lr=0.005 .* rank 0 has lr=0.01 "):
        run.save(path)

    alone = [dist.new_group([rank]) for rank in range(2)][this_rank()]
    model = make_model()
    run = Run(model, optimizer_for(model.parameters(), 1, process_group=alone))
    with pytest.warns(UserWarning, match="process_group has 1"):
        run.train(range(1 + this_rank()))
    with pytest.raises(CheckpointError, match="rank 1 has 2 steps where rank 0 has 1 steps"):
        run.save(path, process_group=dist.group.WORLD)

    with pytest.raises(CheckpointError, match=r"rank 1 has another value of '0\.weight'"):
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            save_checkpoint(path, model=make_model(this_rank()))
    assert not path.exists()


def test_ranks_that_stopped_at_different_points_are_not_saved(pool2, tmp_path):
    pool2.run(stop_at_different_points, tmp_path / "run")


def leave_a_meeting(path, stage):
    run = on_own_group(stage).train(range(2))
    before = run.weights()
    if this_rank() == 1:
        with interrupted_in_a_receive(), pytest.raises(KeyboardInterrupt):
            sync_ranks(Group(run.optimizer.process_group), "training")
    run.save(path, extra={"rank": this_rank()})
    resumed = Run.build(seed=1)
    assert resumed.load(path) == {"rank": this_rank()}
    assert_equal(resumed.weights(), before)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_save_works_after_one_rank_has_left_an_exchange(pool2, tmp_path, stage):
    pool2.run(leave_a_meeting, tmp_path, stage)


def leave_a_plan(path, place):
    """Rank 0 is interrupted as its second layer begins, and rank 1 there too, or in its gather."""
    run = on_own_group(3).train(range(4))
    before, calls = run.weights(), itertools.count()
    layers = [module for module in run.model.modules() if isinstance(module, torch.nn.Linear)]

    def interrupt(*_):
        raise KeyboardInterrupt

    def receive(*args):
        return interrupt() if next(calls) == 1 else real(*args)

    real = HostLinks._receive
    with (
        mock.patch.object(HostLinks, "_receive", receive)
        if place == "gather" and this_rank()
        else layers[1].register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        run.train(range(4, 5))
    assert Group(run.optimizer.process_group).sync_state.planner.owed
    run.save(path)
    resumed = Run.build(seed=1)
    resumed.load(path)
    assert_equal(resumed.weights(), before)


@pytest.mark.parametrize("place", ["layer", "gather"])
def test_a_save_works_after_an_interrupt_in_a_replayed_pass(pool2, tmp_path, place):
    pool2.run(leave_a_plan, tmp_path, place)
