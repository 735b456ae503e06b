"""A model with collectives of its own never deadlocks, whatever one rank leaves out."""

import pytest

from tests.null_gpu.models import train
from tests.support import null_gpu

pytestmark = pytest.mark.parametrize("stage", [2, 3], ids="stage{}".format)
LEFT_OUT = pytest.mark.parametrize("left_out", ["the head", "an expert", "layers"])
# After a steady run, and followed by steps that must recover from it.
LATE = {"odd_steps": [3], "steps": 6}
FIRST = {"odd_steps": [0], "steps": 3}


def check(stage, **job):
    __tracebackhide__ = True
    report = null_gpu.run(train, {"stage": stage}, **{"collective": "all_reduce", **job})
    report.assert_no_deadlock()
    # The model's collectives and ours were both there to be confused.
    scripts, *ours = report.communicators
    assert len(scripts.calls) > 50 and sum(len(each.calls) for each in ours) > 50


@pytest.mark.parametrize("reentrant", [False, True], ids=["plain", "reentrant"])
def test_ranks_that_do_the_same(stage, reentrant):
    check(stage, reentrant=reentrant, steps=4)


@LEFT_OUT
def test_a_rank_differs_after_a_steady_run(stage, left_out):
    check(stage, left_out=left_out, **LATE)


@LEFT_OUT
def test_a_rank_differs_in_the_first_step(stage, left_out):
    check(stage, left_out=left_out, **FIRST)


@LEFT_OUT
def test_reentrant_checkpointing(stage, left_out):
    check(stage, left_out=left_out, reentrant=True, **LATE)


def test_reentrant_checkpointing_in_the_first_step(stage):
    check(stage, left_out="an expert", reentrant=True, **FIRST)


@pytest.mark.parametrize("left_out", ["an expert", "layers"])
@pytest.mark.parametrize("collective", ["SyncBatchNorm", "all_to_all"])
def test_other_collectives(stage, collective, left_out):
    """SyncBatchNorm also makes the host wait for its collective, in the forward pass."""
    check(stage, collective=collective, left_out=left_out, **LATE)


def test_two_hosts_of_two_ranks(stage):
    check(stage, left_out="an expert", ranks=4, hosts=2, **LATE)
