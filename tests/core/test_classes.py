"""Optimizer classes and scripts that use the groups and the state in ways of their own."""

import contextlib
import copy
import random
import threading
import warnings
from collections import defaultdict

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import shardwise
from shardwise.adapters.deepspeed._muon import Muon
from tests.core.pair import Pair
from tests.support.graces import graces
from tests.support.pool import Pool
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
                group["scales"][place] *= 0.9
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
        with graces(0.05):
            if this_rank() in readers:
                ours, theirs = pair.optimizer.state_dict(), pair.plain.state_dict()
                assert_close(ours["state"], theirs["state"])
                for key in ("rates", "scales"):
                    assert_close(
                        *([g[key] for g in each["param_groups"]] for each in (ours, theirs))
                    )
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


def in_a_thread(total):
    thread = threading.Thread(target=dist.all_reduce, args=[total])
    thread.start()
    thread.join()


def caught(total):
    with contextlib.suppress(Exception):
        dist.all_reduce(total)


COLLECTIVES = {
    "all_reduce": dist.all_reduce,
    "barrier": lambda _: dist.barrier(),
    "objects": lambda _: dist.all_gather_object([None] * world_size(), 0),
    "method": lambda total: dist.group.WORLD.allreduce([total]).wait(),
    "functional": lambda total: funcol.all_reduce(total, "sum", dist.group.WORLD),
    "backend": lambda total: dist.group.WORLD._get_backend(total.device).allreduce([total]).wait(),
    "thread": in_a_thread,
    "caught": caught,
}


class Communicates(optim.SGD):
    def __init__(self, params, lr, how, first_step=1):
        super().__init__(params, lr)
        self.steps, self._settings = 0, (how, first_step)

    def step(self):
        self.steps += 1
        if self.steps >= self._settings[1]:
            COLLECTIVES[self._settings[0]](torch.ones(1))
        super().step()


def run_communicating(how):
    with pytest.raises(ValueError, match=r"Communicates cannot be sharded.*single-device form"):
        Pair(Communicates, how=how)
    Pair().train()


@pytest.mark.parametrize("how", COLLECTIVES)
def test_a_class_that_communicates_is_refused(pool2, how):
    pool2.run(run_communicating, how)


def run_communicating_later(how):
    pair = Pair(Communicates, how=how, first_step=5).train(4)
    pair.backward()
    with pytest.raises(ValueError, match="single-device form"):
        pair.optimizer.step()


@pytest.mark.parametrize("how", ["all_reduce", "functional", "caught"])
def test_a_collective_in_a_later_step_never_starts(how):
    with Pool(2) as pool:
        pool.run(run_communicating_later, how)


class Awkward(optim.SGD):
    """Cannot be built again, or fails in some trials; and may clip by the norm of all."""

    def __init__(self, params, lr, quirk, clips, model=None):
        super().__init__(params, lr)
        self._quirk, self._clips, self._model = quirk, clips, model

    def step(self):
        params = [param for group in self.param_groups for param in group["params"]]
        if self._quirk == "wide":
            assert all(max(param.shape) != 8 for param in params)
        if self._quirk == "model":
            assert self._model.training
        if self._quirk == "pairs" and self._clips:
            params[1].grad.add_(params[0].grad.sum())
        elif self._clips:
            nn.utils.clip_grad_norm_(params, 1.0)
        super().step()


def run_awkward(quirk):
    def build(clips):
        model = make_model()
        built = Awkward(model.parameters(), 0.1, quirk, clips, model)
        return model, shardwise.shard_optimizer(built)

    with pytest.raises(ValueError, match="depended on the other tensors"):
        build(clips=True)
    pair = Pair()
    pair.model, pair.optimizer = build(clips=False)
    pair.wrapped = pair.model
    pair.train()


@pytest.mark.parametrize("quirk", ["none", "wide", "model", "pairs"])
def test_a_class_that_is_hard_to_try_is_still_judged(pool2, quirk):
    pool2.run(run_awkward, quirk)


class NeverRuns(optim.SGD):
    def step(self):
        raise KeyError("statistics")


class Unseeded(optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.grad.mul_(1 + 9 * np.random.default_rng().random())
        super().step()


def run_never_runs():
    with pytest.raises(ValueError, match=r"could not show.*two runs from one seed"):
        Pair(Unseeded)
    with pytest.raises(ValueError, match=r"could not show.*KeyError: 'statistics'.*with DDP"):
        Pair(NeverRuns)


def test_a_class_that_no_trial_can_judge_is_refused(pool2):
    pool2.run(run_never_runs)


class WithSequences(optim.Optimizer):
    """`betas` and `pauses` are hyperparameters, and `scales` has an item for each tensor."""

    def __init__(self, params, lr, **defaults):
        super().__init__(params, {"lr": lr, **defaults})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            first, second = group["betas"]
            for param, scale in zip(group["params"], group["scales"], strict=False):
                entry = self.state[param]
                entry["steps"] = entry.get("steps", 0) + 1
                mean = entry.setdefault("mean", torch.zeros_like(param))
                mean.lerp_(param.grad, 1 - first)
                if entry["steps"] not in group["pauses"]:
                    param.sub_(mean, alpha=group["lr"] * second * scale)


def run_sequences(in_defaults):
    settings = {"betas": (0.5, 0.9), "pauses": (4, 5), "scales": (1.0, 3.0)}

    def groups(model):
        return [{"params": [model[0].weight, model[2].weight], **({} if in_defaults else settings)}]

    Pair(WithSequences, groups=groups, **(settings if in_defaults else {})).train(6)


@pytest.mark.parametrize("in_defaults", [False, True])
def test_sequences_as_long_as_a_group_are_told_apart_by_behaviour(pool, in_defaults):
    pool.run(run_sequences, in_defaults)


def run_deepspeed_muon():
    def groups(model):
        matrices, biases = ([getattr(model[n], key) for n in (0, 2)] for key in ("weight", "bias"))
        return [{"params": matrices, "use_muon": True}, {"params": biases, "use_muon": False}]

    Pair(Muon, groups=groups).train()


def test_deepspeeds_muon_with_two_biases(pool2):
    pool2.run(run_deepspeed_muon)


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
    with graces(0.02):
        if this_rank() == 0:
            assert_close(ours.state_dict()["state"], pair.plain.state_dict()["state"])
    pair.train(2).check_state()


@pytest.mark.parametrize("how", ["inner", "kept", "one", "replace", "replace the inner"])
def test_edits_to_the_state_count_and_show(pool3, how):
    pool3.run(run_edit, how)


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
