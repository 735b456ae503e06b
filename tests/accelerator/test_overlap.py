"""Gathers on a stream of their own, and buckets that cross two levels."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

from shardwise._optim import overlap
from shardwise.adapters import deepspeed
from tests.accelerator.support import device, pair, steady_waits
from tests.accelerator.test_host_waits import loss_of, mmf_loop
from tests.accelerator.test_results import STAGES, races
from tests.core.test_hosts import on_hosts, transports
from tests.core.test_overlap import Deep, is_under_way, step
from tests.support.pool import Pool
from tests.support.reference import assert_close


def with_module(model=None, options=None, **kwargs):
    model = (model or Deep()).to(device())
    return pair(optim.AdamW, model=model, options={"module": model, **(options or {})}, **kwargs)


def waits_in_a_step(ours):
    loss = loss_of(ours.wrapped)
    return steady_waits(lambda: (loss().backward(), ours.optimizer.step()))


def run_training(ddp, options):
    ours, before = with_module(ddp=ddp, options=options), races()
    for _ in range(3):
        step(ours)
    was_under_way = is_under_way(ours)
    ours.check()
    return was_under_way, waits_in_a_step(ours), races() - before


@STAGES
@pytest.mark.parametrize("options", [{}, {"offload_optimizer": True}, {"overlap_gather": False}])
def test_it_is_on_by_default_and_neither_races_nor_waits(ranks, ddp, options):
    expected = options.get("overlap_gather", True), [0, 0], 0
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


def run_captured():
    """A replay runs no Python, so no block could wait."""
    ours = with_module().train(2)
    with mock.patch.object(overlap, "is_capturing", lambda device: True):
        step(ours)
    step(ours)
    return is_under_way(ours)


def test_it_ends_once_a_graph_has_been_captured(ranks):
    assert ranks.run(run_captured) == [False] * 2


def run_adapter():
    model, optimizer, _ = mmf_loop()
    for _ in range(2):
        loss_of(model)().backward()
        optimizer.step()
    return any(type(param) is not nn.Parameter for param in model.parameters())


def test_an_adapter_that_has_the_model_overlaps(ranks):
    assert ranks.run(run_adapter) == [True] * 2


def run_deepspeed(own_keys):
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 2},
        "shardwise": own_keys,
    }
    with mock.patch.object(deepspeed._initialize, "_choose_device", lambda args: device()):
        engine, *_ = deepspeed.initialize(model=Deep(), config=config)
    for _ in range(2):
        engine.backward(loss_of(engine)())
        engine.step()
    return any(type(param) is not nn.Parameter for param in engine.parameters())


@pytest.mark.parametrize(("own_keys", "overlaps"), [({}, True), ({"overlap_gather": False}, False)])
def test_the_deepspeed_engine_overlaps_unless_its_config_says_no(ranks, own_keys, overlaps):
    assert ranks.run(run_deepspeed, own_keys) == [overlaps] * 2


def run_on_two_hosts():
    with on_hosts([0, 1, 0, 1]):
        ours, before = with_module(options={"process_group": dist.new_group()}), races()
        for _ in range(3):
            step(ours)
        ours.check()
    return transports(ours), waits_in_a_step(ours), races() - before


@pytest.fixture(scope="module")
def four():
    with Pool(4, "simccl") as pool:
        yield pool


def test_two_hosts(four):
    assert four.run(run_on_two_hosts) == [(["native"] * 2, [0, 0], 0)] * 4


def run_without_waiting():
    ours, before, run_on_side_stream = with_module(), races(), overlap.run_on_side_stream
    with mock.patch.object(
        overlap, "run_on_side_stream", lambda *args: run_on_side_stream(*args) and bool
    ):
        for _ in range(3):
            step(ours)
    return races() - before


def test_the_simulation_would_see_a_missing_wait(four):
    assert min(four.run(run_without_waiting)) > 0
