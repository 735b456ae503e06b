"""Where gathers overlap the next pass, and that this adds no race and no host wait."""

from unittest import mock

import pytest
import torch.distributed as dist
from torch import nn

from shardwise._optim import overlap
from shardwise.adapters import deepspeed
from tests.accelerator.support import device, loss_of, steady_waits
from tests.accelerator.test_gradient_memory import as_if_large, places
from tests.accelerator.test_overlap import with_module
from tests.core.test_hosts import on_hosts, transports
from tests.core.test_overlap import Deep, is_under_way, step
from tests.null_gpu.test_host_waits import STAGES, mmf_loop
from tests.support import null_gpu


def waits_in_a_step(ours):
    for _ in range(3):
        step(ours)
    loss = loss_of(ours.wrapped)
    return steady_waits(lambda: (loss().backward(), ours.optimizer.step()))


def run_training(ddp, options):
    ours = with_module(ddp=ddp, options=options)
    return waits_in_a_step(ours), is_under_way(ours)


@STAGES
@pytest.mark.parametrize(
    "options", [{}, {"offload_optimizer": True}, {"overlap_gather": False}], ids=str
)
def test_it_is_on_by_default_and_neither_races_nor_waits(ranks, ddp, options):
    expected = [0, 0], options.get("overlap_gather", True)
    assert ranks.run(run_training, ddp, options) == [expected] * 2


def run_freeing_gradients():
    ours = with_module()
    with as_if_large():
        for _ in range(3):
            loss_of(ours.wrapped)().backward()
            ours.optimizer.step(), ours.optimizer.zero_grad()
    return is_under_way(ours), places(ours)


def test_freeing_the_gradients_leaves_the_weights_in_flight(ranks):
    assert ranks.run(run_freeing_gradients) == [(True, (False, False))] * 2


def run_captured():
    """A replay runs no Python, so no block could wait."""
    ours = with_module()
    step(ours), step(ours)
    assert is_under_way(ours)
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
        ours = with_module(options={"process_group": dist.new_group()})
        return waits_in_a_step(ours), transports(ours)


def test_buckets_that_cross_two_levels():
    report = null_gpu.run(run_on_two_hosts, ranks=4, races=True)
    assert report.results == [([0, 0], ["native"] * 2)] * 4
    assert report.races == []
    report.assert_no_deadlock()


def run_without_waiting():
    ours, run_on_side_stream = with_module(), overlap.run_on_side_stream
    with mock.patch.object(
        overlap, "run_on_side_stream", lambda *args: run_on_side_stream(*args) and bool
    ):
        for _ in range(3):
            step(ours)


def test_a_missing_wait_would_be_seen():
    report = null_gpu.run(run_without_waiting, races=True)
    assert {race.rank for race in report.races} == {0, 1}
