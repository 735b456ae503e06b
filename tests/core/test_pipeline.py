"""The order of work in a step, its labels, and what it leaves alone."""

from unittest import mock

import pytest
import torch
from torch import nn, optim

import shardwise
from shardwise._comm.router import Router
from shardwise._optim.inner import InnerOptimizer
from tests.core.pair import Pair
from tests.core.test_optimizers import TRANSPORTS, Lamb, Sign
from tests.support.reference import make_model, this_rank


@shardwise.register_elementwise
class Registered(Sign):
    pass


def run_order(optimizer_class, calls):
    pair, events = Pair(optimizer_class).train(1), []

    def spy(cls, name, label):
        def call(*args):
            events.append(label)
            return original(*args)

        original = getattr(cls, name)
        return mock.patch.object(cls, name, call)

    limit = mock.patch("shardwise._optim.inner._CPU_CALLS", [n / calls for n in range(calls + 1)])
    with limit, spy(InnerOptimizer, "step", "u"), spy(Router, "start_gather", "g"):
        pair.train(1)
    return "".join(events), len(pair.optimizer._engine.parameters.buckets)


@pytest.mark.parametrize("optimizer_class", [optim.AdamW, Lamb, Registered])
def test_a_gather_starts_before_the_next_update_unless_the_class_may_count_calls(
    pool2, optimizer_class
):
    for events, buckets in pool2.run(run_order, optimizer_class, 12):
        assert buckets > 2
        assert events == ("ug" * buckets if optimizer_class is optim.AdamW else "u" + "g" * buckets)


def test_many_buckets_share_a_call_to_the_inner_optimizer(pool2):
    assert pool2.run(run_order, optim.AdamW, 2) == [("uggugg", 4)] * 2


def run_profile(ddp, is_stock):
    pair = Pair(ddp=ddp, options={} if is_stock else {"max_grad_norm": 0.1})
    with torch.profiler.profile() as profile:
        pair.backward()
        if is_stock:
            pair.clip(0.1)
        pair.step()
    return {event.name for event in profile.events() if event.name.startswith("shardwise.")}


@pytest.mark.parametrize(("ddp", "is_stock"), [(None, True), (None, False), ({}, False)])
def test_the_profiler_shows_the_four_phases(pool2, ddp, is_stock):
    expected = {f"shardwise.{phase}" for phase in ("reduce", "clip", "update", "gather")}
    assert pool2.run(run_profile, ddp, is_stock) == [expected] * 2


def run_storages(dtype):
    model = make_model().to(dtype)
    flat = torch.cat([param.detach().flatten() for param in model[0].parameters()])
    model[0].weight.data, model[0].bias.data = flat[:91].view(13, 7), flat[91:]
    aliases = [param.detach() for param in model.parameters()]
    pair = Pair(model=model)
    pair.backward()
    pair.step()
    for param, alias in zip(model.parameters(), aliases, strict=True):
        assert param.untyped_storage() is alias.untyped_storage()
    assert not torch.equal(aliases[0], make_model().to(dtype)[0].weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parameters_stay_in_their_own_memory(pool2, dtype):
    pool2.run(run_storages, dtype)


def run_tied_later():
    pair = Pair(model=nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7))).train(1)
    pair.model[1].weight.data = pair.model[0].weight.data
    with pytest.raises(ValueError, match="overlap in memory"):
        pair.train(1)


def test_weights_tied_through_data_after_sharding_are_refused(pool2):
    pool2.run(run_tied_later)


def run_wide_sum(transport):
    """The sum of 256 and 1 needs more than bfloat16's 8 bits."""
    weight = nn.Parameter(torch.zeros(40, dtype=torch.bfloat16))
    optimizer = shardwise.ShardedOptimizer([weight], optim.SGD, lr=1.0, transport=transport)
    (weight * (1 if this_rank() else 256)).sum().backward()
    optimizer.step()
    return optimizer.full_weight(weight)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_sixteen_bit_gradients_are_summed_in_float32(pool, transport):
    for weight in pool.run(run_wide_sum, transport):
        torch.testing.assert_close(weight, torch.full((40,), -(255 + pool.size) / pool.size))


def run_shared_entries():
    pair = Pair(optim.Adam).train(2)
    for state in (pair.optimizer.local_optimizer.state, pair.plain.state):
        for key in list(state):
            state[key] = {**state[key], "exp_avg": torch.zeros_like(key)}
    pair.train(2).check_state()


def test_the_inner_optimizers_state_is_the_outer_ones(pool2):
    pool2.run(run_shared_entries)
