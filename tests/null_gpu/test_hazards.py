"""No step has a race between streams, and no steady step makes the host wait for the device."""

import pytest
import torch

from tests.accelerator.test_gradient_memory import as_if_large
from tests.null_gpu.models import train
from tests.support import null_gpu

OFFLOADS = {"offload_optimizer": True, "offload_parameters": True}
OPTIONS = {
    "stage 1": {"stage": 1, "ddp": {}},
    "stage 2": {"stage": 2},
    "stage 2, no overlap": {"stage": 2, "overlap_gather": False},
    "stage 2, reduced in the step": {"stage": 2, "reduce_in_step": True},
    "stage 2, offloaded": {"stage": 2, "offload_optimizer": True},
    "stage 3": {"stage": 3},
    "stage 3, offloaded": {"stage": 3, **OFFLOADS},
    "stage 3, all offloaded": {"stage": 3, "offload_gradients": True, **OFFLOADS},
    "stage 3, not resharding": {"stage": 3, "reshard_after_forward": False},
}
STAGES = pytest.mark.parametrize("stage", [2, 3], ids="stage{}".format)


def check(options, train=train, **job):
    job = {"dtype": torch.bfloat16, "depth": 4, "steps": 5, **job}
    report = null_gpu.run(train, options, races=True, **job)
    assert report.races == []
    assert report.host_waits_in(3, 4) == []
    return report


@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    check(OPTIONS[name]).assert_no_deadlock()


@STAGES
def test_the_models_own_collectives(stage):
    check({"stage": stage}, collective="all_reduce", dtype=torch.float32).assert_no_deadlock()


@STAGES
@pytest.mark.parametrize("offloads", [False, True])
def test_accumulation(stage, offloads):
    check({"stage": stage, "offload_gradients": offloads}, passes=2).assert_no_deadlock()


def _train_as_if_large(*args, **kwargs):
    with as_if_large():
        train(*args, **kwargs)


@STAGES
def test_gradients_that_are_freed_between_steps(stage):
    job = {"collective": "all_reduce", "left_out": "an expert", "odd_steps": [3]}
    check({"stage": stage}, _train_as_if_large, **job).assert_no_deadlock()


@pytest.mark.parametrize("offloads", [{}, OFFLOADS], ids=["resident", "offloaded"])
def test_blocks_that_travel_rounded(offloads):
    job = {"dtype": torch.float32, "autocasts": True, "left_out": "an expert", "odd_steps": [3]}
    check({"stage": 3, **offloads}, **job).assert_no_deadlock()


@STAGES
@pytest.mark.parametrize("left_out", ["the head", "an expert"])
def test_a_rank_leaves_a_parameter_unused(stage, left_out):
    check({"stage": stage}, left_out=left_out, odd_steps=[1, 3]).assert_no_deadlock()


@pytest.mark.parametrize(
    "options", [{"stage": 2}, {"stage": 3}, {"stage": 3, "shard_group_size": 2}], ids=str
)
def test_two_hosts_of_two_ranks(options):
    check(options, ranks=4, hosts=2, depth=2).assert_no_deadlock()
