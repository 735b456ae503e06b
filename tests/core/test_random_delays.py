"""Seeded random scripts give the reference's results, wherever ranks are late and however long
the others wait for them."""

import copy
import random
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardwise
from shardwise._utils import timeouts
from tests.large_models.support import Net
from tests.support.graces import graces
from tests.support.reference import batch, reference_backward, square_loss, this_rank, world_size

LENGTH = 30


class WholeAdamW(optim.AdamW):
    """A subclass is not known to be element-wise, so each tensor goes to one rank."""


class Script:
    """One side of a run. Each action takes a seed, and a read returns what it saw."""

    def __init__(self, optimizer_class, dtype, options):
        self.model, self.is_sharded = Net(depth=2).to(dtype), options is not None
        self.params = list(self.model.parameters())
        self.optimizer = optimizer_class(self.params, lr=0.01)
        if self.is_sharded:
            options = {"module": self.model, "bucket_cap_mb": 2e-4, **options}
            self.optimizer = shardwise.shard_optimizer(self.optimizer, **options)
        self.train(0)
        self.saved = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))

    def param(self, seed):
        return self.params[seed % len(self.params)]

    def values(self, seed):
        param, generator = self.param(seed), torch.Generator().manual_seed(seed)
        return torch.rand(param.shape, generator=generator).to(param.dtype) / 10 + 0.01

    def train(self, seed):
        self.optimizer.zero_grad()
        if self.is_sharded:
            square_loss(self.model, seed, this_rank()).backward()
        else:
            reference_backward(self.model, seed)
        self.optimizer.step()

    def read_state_dict(self, seed):
        return copy.deepcopy(self.optimizer.state_dict()["state"])

    def read_weights(self, seed):
        return copy.deepcopy(dict(self.model.state_dict()))

    def read_entry(self, seed):
        return copy.deepcopy(self.optimizer.state.get(self.param(seed), {}))

    def read_norms(self, seed):
        norms = {param: entry["exp_avg"].norm() for param, entry in self.optimizer.state.items()}
        return [norms[param] for param in self.params if param in norms]

    def read_gradient(self, seed):
        return self.param(seed).grad.clone()

    @torch.no_grad()
    def read_output(self, seed):
        return self.model(batch(seed, 0, dtype=self.params[0].dtype))

    def read_after_trying(self, seed):
        """Try other weights and another state, and put the present ones back."""
        weights, state = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))
        self.write_saved_weights(seed), self.write_saved_state(seed)
        seen = self.read_output(seed), self.read_entry(seed)
        self.model.load_state_dict(weights), self.optimizer.load_state_dict(state)
        return seen

    def write_saved_state(self, seed):
        self.optimizer.load_state_dict(copy.deepcopy(self.saved[1]))

    def write_own_state(self, seed):
        self.optimizer.load_state_dict(self.optimizer.state_dict())

    def write_saved_weights(self, seed):
        self.model.load_state_dict(self.saved[0])

    def write_by_torch(self, seed):
        if len(self.optimizer.state) == len(self.params):  # as torch requires
            weights, state = get_state_dict(self.model, self.optimizer)
            set_state_dict(
                self.model, self.optimizer, model_state_dict=weights, optim_state_dict=state
            )

    def write_full_state(self, seed):
        if (param := self.param(seed)) not in self.optimizer.state:
            return
        if self.is_sharded:
            self.optimizer.set_full_state(param, "exp_avg_sq", self.values(seed))
        else:
            self.optimizer.state[param]["exp_avg_sq"].copy_(self.values(seed))

    def write_full_weight(self, seed):
        if self.is_sharded:
            self.optimizer.set_full_weight(self.param(seed), self.values(seed))
        else:
            self.param(seed).data.copy_(self.values(seed))

    @torch.no_grad()
    def write_weight(self, seed):
        self.param(seed).mul_(0.9)

    def write_all_moments(self, seed):
        for entry in self.optimizer.state.values():
            entry["exp_avg"].mul_(0.5).add_(entry["exp_avg_sq"].sqrt(), alpha=0.1)

    def write_one_entry(self, seed):
        if entry := self.optimizer.state.get(self.param(seed)):
            entry["exp_avg"][0] = entry["exp_avg"].abs().max()
            entry["exp_avg_sq"] = entry["exp_avg_sq"] * 2
            entry["step"] += 1

    def write_removal(self, seed):
        if seed % 4:
            self.optimizer.state.pop(self.param(seed), None)
        else:
            self.optimizer.state.clear()


READS = [name for name in vars(Script) if name.startswith("read_")]
WRITES = [name for name in vars(Script) if name.startswith("write_")]


def program(seed):
    """Return actions, each with its seed, the ranks that make it, and whether they take turns."""
    rng, everyone, actions = random.Random(seed), list(range(world_size())), []
    for _ in range(LENGTH):
        name = rng.choice(rng.choice([["train"], READS, READS, WRITES, WRITES]))
        is_lone = name in READS and rng.random() < 0.6
        ranks = rng.sample(everyone, rng.randrange(1, len(everyone))) if is_lone else everyone
        actions.append((name, rng.randrange(1000), ranks, name != "train" and rng.random() < 0.25))
    return [*actions, ("train", 0, everyone, False), ("read_weights", 0, everyone, False)]


def run_program(seed, optimizer_class, dtype, options):
    script, delays, seen = Script(optimizer_class, dtype, options), random.Random(), []
    delays.seed(f"{seed} {this_rank()}")
    for name, number, ranks, takes_turns in program(seed):
        for turn in range(world_size()) if takes_turns and script.is_sharded else [None]:
            if script.is_sharded and delays.random() < 0.15:
                time.sleep(delays.uniform(0, 0.03))
            if this_rank() in ranks and turn in (None, this_rank()):
                seen.append((name, getattr(script, name)(number)))
            if turn is not None:
                dist.barrier()
    dist.barrier()
    return seen


def run_sharded(seed, grace, *arguments):
    with graces(grace), mock.patch.object(timeouts, "ASK", min(grace, 0.005)):
        return run_program(seed, *arguments)


def assert_all_close(seen, expected, **tolerances):
    for place, ((name, ours), (_, theirs)) in enumerate(zip(seen, expected, strict=True)):
        torch.testing.assert_close(
            ours, theirs, **tolerances, msg=lambda text, at=(place, name): f"{at}: {text}"
        )


def run_against_the_reference(seed, grace, optimizer_class, options):
    expected = run_program(seed, optimizer_class, torch.float64, None)
    seen = run_sharded(seed, grace, optimizer_class, torch.float64, options)
    assert_all_close(seen, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("grace", [0, 1000], ids=["no grace", "long grace"])
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("seed", "pool"), [(0, 2), (1, 3), (2, 2), (3, 3)], indirect=["pool"])
def test_a_random_script_gives_the_reference(pool, seed, stage, grace):
    options = {"stage": stage, "offload_optimizer": seed % 4 == 2}
    pool.run(
        run_against_the_reference,
        seed,
        grace,
        WholeAdamW if seed % 4 == 3 else optim.AdamW,
        options,
    )


def run_with_masters(seed, stage):
    first, second = (
        run_sharded(seed, grace, optim.AdamW, torch.bfloat16, {"stage": stage})
        for grace in (0, 1000)
    )
    assert_all_close(first, second, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("seed", [10, 189])
def test_masters_do_not_depend_on_the_route(pool, seed, stage):
    pool.run(run_with_masters, seed, stage)
