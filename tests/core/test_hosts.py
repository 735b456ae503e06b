"""Ranks that share a host reduce there first, and nothing else about the job changes."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import optim

from shardwise._comm import network
from shardwise._comm.topology import rows_by_host
from tests.core.pair import Pair
from tests.core.test_channels import run_model_with_collectives
from tests.core.test_optimizers import Lamb
from tests.support.reference import make_model, this_rank


def on_hosts(hosts):
    identity = mock.Mock(return_value=1 + hosts[this_rank()])
    return mock.patch.multiple(network, host_identity=identity, machine_identity=identity)


def transports(pair):
    (transport,) = pair.optimizer._engine.router.transports
    return [each.name for each in getattr(transport, "transports", [transport])]


def run_on_hosts(hosts):
    group = dist.new_group()
    with on_hosts(hosts):
        model = make_model()
        pairs = [
            Pair(optim.AdamW, options={"process_group": group}),
            Pair(Lamb, options={"process_group": group}),
            Pair(ddp={}, options={"process_group": group}),
            Pair(model=model, options={"process_group": group, "stage": 3, "module": model}),
        ]
        for pair in pairs:
            pair.train(between=lambda pair=pair: (pair.backward(), pair.clip(0.1)))
            pair.check_state()
    # What a rank owns is what it saves, and a job may resume on other hosts.
    assert pairs[0].optimizer._engine.router.positions == [0, 1, 2, 3]
    return transports(pairs[0])


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        ([0, 0, 1, 1], ["shared_memory", "point_to_point"]),
        ([0, 1, 1, 0], ["shared_memory", "point_to_point"]),
        ([0, 0, 0, 1], ["point_to_point"]),
    ],
)
def test_the_result_is_the_same_however_the_ranks_are_placed(pool4, hosts, expected):
    assert pool4.run(run_on_hosts, hosts) == [expected] * 4


def run_narrow(options):
    """Small whole numbers, so that no order of summing rounds them."""
    weights = []
    for hosts in [0, 0, 1, 1], [0, 0, 0, 0]:
        model = make_model().bfloat16()
        with on_hosts(hosts):
            pair = Pair(model=model, options={"process_group": dist.new_group(), **options})
        sum((1 + this_rank()) * param.sum() for param in model.parameters()).backward()
        pair.optimizer.step()
        weights.append(list(model.parameters()))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"master_weights": False}])
def test_16_bit_gradients(pool4, options):
    pool4.run(run_narrow, options)


def run_stalled():
    with on_hosts([0, 0, 1, 1]):
        run_model_with_collectives("auto", "one rank has no head", process_group=dist.new_group())


def test_a_bucket_that_is_put_aside_between_its_levels(pool4):
    pool4.run(run_stalled)


def run_in_one_level():
    halves = [dist.new_group(ranks) for ranks in ([0, 1, 2], [3])]
    with on_hosts([0, 0, 1, 1]):
        chosen = Pair(options={"process_group": dist.new_group(), "transport": "native"}).train(1)
        # Making groups would wait for rank 3.
        some = Pair(options={"process_group": halves[0]}) if this_rank() < 3 else None
    return transports(chosen), some and transports(some)


def test_a_chosen_transport_or_a_part_of_the_job_has_one_level(pool4):
    assert pool4.run(run_in_one_level)[0] == (["native"], ["point_to_point"])


def test_unequal_hosts_are_cut_into_equal_rows():
    assert rows_by_host([7, 7, 3, 7, 3, 7]) == [[0, 1], [3, 5], [2, 4]]
