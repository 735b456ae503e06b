"""Optimizer classes and scripts that use the groups and the state in ways of their own."""

import copy
import random
import warnings
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import shardwise
from shardwise._comm import reads
from tests.core.pair import Pair
from tests.support.reference import assert_close, make_model, square_loss, this_rank, world_size


class ByName(optim.Optimizer):
    """Has lists beside `params`, state under names, and a counter from its constructor."""

    def __init__(self, params, lr, betas=(0.5, 0.25)):
        super().__init__(params, {"lr": lr, "betas": betas})
        self.state["count"] = 1

    @torch.no_grad()
    def step(self):
        self.state["count"] += 1
        for group in self.param_groups:
            _, beta = group["betas"]
            for place, param in enumerate(group["params"]):
                entry = self.state[group["names"][place]]
                entry["mean"] = entry.get("mean", 0) * beta + param.grad
                group["rates"][place] *= 0.9
                size = group["lr"] * group["rates"][place] * group["scales"][place]
                param.sub_(entry["mean"] * size / self.state["count"])


def named_groups(model):
    names, params = zip(*model.named_parameters(), strict=True)
    return [
        {
            "params": list(params[part]),
            "names": names[part],
            "rates": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0][part],
            "scales": torch.arange(1.0, 7)[part],
        }
        for part in (slice(2), slice(2, 6))
    ]


def run_by_name():
    pair = Pair(ByName, groups=named_groups).train()
    for readers in (range(world_size()), [1]):
        with mock.patch.object(reads, "FIRST_GRACE_SECONDS", 0.05):
            if this_rank() in readers:
                assert_close(pair.optimizer.state_dict()["state"], pair.plain.state_dict()["state"])
        dist.barrier()
        pair.optimizer.load_state_dict(copy.deepcopy(pair.plain.state_dict()))
        pair.train()


def test_lists_beside_params_and_state_under_other_keys(pool):
    pool.run(run_by_name)


def run_by_name_checkpoint(folder):
    pair = Pair(ByName, groups=named_groups).train()
    shardwise.save_checkpoint(folder, optimizer=pair.optimizer)
    pair.optimizer.state.clear()
    shardwise.load_checkpoint(folder, optimizer=pair.optimizer)
    pair.train()


def test_state_under_names_resumes_from_a_checkpoint_or_warns(pool2, tmp_path):
    pool2.run(run_by_name_checkpoint, tmp_path / "saved")
    with pytest.warns(UserWarning, match="only rank 0's is loaded"):
        plain = ByName(named_groups(make_model()), lr=0.1)
        shardwise.load_checkpoint(tmp_path / "saved", optimizer=plain)


class InPairs(optim.Optimizer):
    """As LoRA-FA: each trained tensor's update uses the frozen one before it, and its own place."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            params, names = group["params"], group["names"]
            for place in range(1, len(params), 2):
                if (grad := params[place].grad) is not None:
                    entry = self.state[names[place]]
                    entry["sum"] = entry.get("sum", 0) + grad * params[place - 1].norm() / place
                    params[place].sub_(entry["sum"], alpha=group["lr"])


def run_in_pairs():
    model = make_model()
    for layer in model[::2]:
        layer.weight.requires_grad_(False)
    pair = Pair(InPairs, model=model, groups=named_groups).train()
    pair.optimizer.load_state_dict(copy.deepcopy(pair.optimizer.state_dict()))
    for each, _ in pair.sides:
        each[2].weight.data = each[2].weight.data * 2
    pair.train()
    assert_close(*(optimizer.state_dict()["state"] for _, optimizer in pair.sides))


def test_a_class_that_reads_frozen_neighbours(pool):
    pool.run(run_in_pairs)


class ClipsTogether(optim.Adam):
    def step(self):
        nn.utils.clip_grad_norm_([p for g in self.param_groups for p in g["params"]], 1.0)
        super().step()


class DecaysByDepth(optim.SGD):
    def step(self):
        for depth, param in enumerate(self.param_groups[0]["params"]):
            param.grad.mul_(0.5**depth)
        super().step()


class Noisy(optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.grad.add_(torch.randn_like(param), alpha=random.random() + np.random.rand())
        super().step()


class NoisyAndNormalized(Noisy):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
        super().step()


class Watches(optim.SGD):
    def __init__(self, params, model):
        super().__init__(params, lr=0.1)
        self.model = model
        model.register_forward_hook(lambda *_: None)


def run_probe():
    model = make_model()
    shardwise.ShardedOptimizer(model.parameters(), Watches, model=model)
    assert len(model._forward_hooks) == 1
    for each in (ClipsTogether, DecaysByDepth, NoisyAndNormalized):
        with pytest.raises(ValueError, match=rf"{each.__name__} cannot be sharded.*with DDP"):
            shardwise.ShardedOptimizer(model.parameters(), each, lr=0.0)

    def draws(build):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(3)
        build(Noisy(model.parameters(), lr=0.1))
        return torch.rand(()).item(), random.random(), np.random.rand()

    assert draws(shardwise.shard_optimizer) == draws(id)


def test_a_statistic_across_parameters_is_found_by_behaviour(pool2):
    pool2.run(run_probe)


class NormalizedOverRanks(optim.SGD):
    """Written for sharding: it adds up its statistic itself."""

    is_sharded = True

    def step(self):
        grads = [param.grad for param in self.param_groups[0]["params"]]
        total = sum(grad.square().sum() for grad in grads)
        if self.is_sharded:
            dist.all_reduce(total)
        for grad in grads:
            grad.div_(total.sqrt())
        super().step()


def run_communicating():
    pair = Pair(NormalizedOverRanks)
    pair.plain.is_sharded = False
    pair.train()


def test_a_class_that_communicates_itself_is_trusted(pool2):
    pool2.run(run_communicating)


def zero_moments(state):
    for entry in state.values():
        entry["exp_avg"].data.zero_()


def run_edit(how):
    pair = Pair(optim.Adam).train(2)
    ours, entries = pair.optimizer, dict(pair.optimizer.state)
    ours.consolidate_state_dict(to=-1)
    if how == "replace the inner":
        ours.local_optimizer.state, pair.plain.state = defaultdict(dict), defaultdict(dict)
    elif how == "replace":
        ours.state, pair.plain.state = defaultdict(dict), defaultdict(dict)
    elif how == "one":
        for model, optimizer in pair.sides:
            optimizer.state.pop(model[4].bias, None)
    else:
        zero_moments(entries if how == "kept" else ours.local_optimizer.state)
        zero_moments(pair.plain.state)
    dist.barrier()
    with mock.patch.object(reads, "FIRST_GRACE_SECONDS", 0.02):
        if this_rank() == 0:
            assert_close(ours.state_dict()["state"], pair.plain.state_dict()["state"])
    pair.train(2).check_state()


@pytest.mark.parametrize("how", ["inner", "kept", "one", "replace", "replace the inner"])
def test_edits_to_the_state_count_and_show(pool3, how):
    pool3.run(run_edit, how)


def run_missing_state():
    pair, lacking = Pair(optim.Adam).train(1), 0
    for param in pair.model.parameters():
        if param not in pair.optimizer.state:
            lacking += 1
            with pytest.raises(KeyError, match="full_state"):
                pair.optimizer.state[param]["exp_avg"]
    assert all(type(entry) is dict for entry in copy.deepcopy(pair.optimizer.state).values())
    pair.train(1).check_state()
    return lacking


def test_state_that_this_rank_lacks_names_full_state(pool3):
    assert sum(pool3.run(run_missing_state))


def run_subgroup(under_ddp):
    own = [dist.new_group(ranks) for ranks in ([0, 1], [2])][this_rank() // 2]
    model = make_model()
    optimizer = shardwise.ShardedOptimizer(model.parameters(), optim.SGD, process_group=own)
    wrapped = DistributedDataParallel(model) if under_ddp else model
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for step in range(2):
            square_loss(wrapped, step, this_rank()).backward()
            optimizer.step()
    return ["would drift apart" in str(each.message) for each in said]


def test_a_subgroup_warns_once_unless_ddp_spans_more(pool3):
    assert pool3.run(run_subgroup, False) == [[True]] * 3
    assert pool3.run(run_subgroup, True) == [[]] * 3
