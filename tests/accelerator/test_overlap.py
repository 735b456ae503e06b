"""Gathers on a stream of their own, and buckets that cross two levels."""

import pytest
import torch
import torch.distributed as dist
from torch import optim

from tests.accelerator.support import device, pair
from tests.accelerator.test_results import STAGES, races
from tests.core.test_hosts import on_hosts, transports
from tests.core.test_overlap import Deep, is_under_way, step
from tests.support.pool import Pool
from tests.support.reference import assert_close


def with_module(model=None, options=None, **kwargs):
    model = (model or Deep()).to(device())
    return pair(optim.AdamW, model=model, options={"module": model, **(options or {})}, **kwargs)


def run_training(ddp, options):
    ours, before = with_module(ddp=ddp, options=options), races()
    for _ in range(3):
        step(ours)
    was_under_way = is_under_way(ours)
    ours.check()
    return was_under_way, races() - before


@STAGES
@pytest.mark.parametrize("options", [{}, {"offload_optimizer": True}, {"overlap_gather": False}])
def test_it_is_on_by_default_and_gives_the_same_weights(ranks, ddp, options):
    expected = options.get("overlap_gather", True), 0
    assert ranks.run(run_training, ddp, options) == [expected] * 2


def run_other_streams():
    module, ours, before = torch.get_device_module(device()), with_module().train(1), races()
    side, main = module.Stream(device()), module.current_stream(device())
    step(ours)
    side.wait_stream(main)
    with module.stream(side):
        read = ours.model.blocks[-1].weight + 0
    again = ours.model.blocks[-1].weight + 0  # an ordinary parameter by now
    main.wait_stream(side)
    assert_close([read, again], [ours.reference.blocks[-1].weight + 0] * 2)
    assert races() == before


def test_a_read_on_another_stream(ranks):
    ranks.run(run_other_streams)


def run_assigned_as_data():
    ours, before = with_module().train(1), races()
    step(ours)
    other = torch.empty(0, device=device())
    other.data = ours.model.blocks[-1].weight
    assert not other.is_neg()
    assert_close(other, ours.reference.blocks[-1].weight.detach())
    assert races() == before
    other.data = torch.ones(2)  # as `module.cpu()` does; the backend's own kernel allows it
    assert other.device.type == "cpu"


def test_a_weight_that_becomes_another_tensors_data(ranks):
    ranks.run(run_assigned_as_data)


def run_on_two_hosts():
    with on_hosts([0, 1, 0, 1]):
        ours, before = with_module(options={"process_group": dist.new_group()}), races()
        for _ in range(3):
            step(ours)
        ours.check()
    return transports(ours), races() - before


def test_two_hosts():
    with Pool(4, "simccl") as pool:
        assert pool.run(run_on_two_hosts) == [(["native"] * 2, 0)] * 4
