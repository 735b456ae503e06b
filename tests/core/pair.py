"""A sharded model and optimizer beside the reference, fed the same steps."""

import copy

import torch
from torch.nn.parallel import DistributedDataParallel

import shardwise
from tests.support.reference import (
    assert_close,
    assert_matches,
    make_model,
    reference_backward,
    square_loss,
    this_rank,
)

# A few dozen elements, so that the small test models span several buckets.
SMALL_BUCKETS = 2e-4


def clip_by_value(model, limit):
    # torch's function raises if there is no gradient at all.
    if any(param.grad is not None for param in model.parameters()):
        torch.nn.utils.clip_grad_value_(model.parameters(), limit)


class Pair:
    def __init__(
        self,
        optimizer_class=torch.optim.SGD,
        *,
        model=None,
        loss=square_loss,
        groups=lambda model: model.parameters(),
        ddp=None,
        options=None,
        **hyperparameters,
    ):
        self.model = make_model() if model is None else model
        self.reference = copy.deepcopy(self.model)
        self.loss, self.steps = loss, 0
        hyperparameters.setdefault("lr", 0.1 if optimizer_class is torch.optim.SGD else 0.01)
        self.plain = optimizer_class(groups(self.reference), **hyperparameters)
        options = {"bucket_cap_mb": SMALL_BUCKETS, **(options or {})}
        self.optimizer = shardwise.ShardedOptimizer(
            groups(self.model), optimizer_class, **options, **hyperparameters
        )
        self.wrapped = self.model if ddp is None else DistributedDataParallel(self.model, **ddp)

    @property
    def sides(self):
        return (self.model, self.optimizer), (self.reference, self.plain)

    def backward(self):
        self.steps += 1
        value = self.loss(self.wrapped, self.steps, this_rank())
        if value.requires_grad:
            value.backward()
        reference_backward(self.reference, self.steps, self.loss)

    def step(self):
        self.optimizer.step()
        self.plain.step()

    def zero_grad(self, **kwargs):
        self.optimizer.zero_grad(**kwargs)
        self.plain.zero_grad(**kwargs)

    def clip(self, max_norm, norm_type=2.0):
        ours, theirs = (
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm, norm_type)
            for model, _ in self.sides
        )
        assert_close(ours, theirs)

    def train(self, steps=3, between=lambda: None):
        for _ in range(steps):
            self.zero_grad()
            self.backward()
            between()
            self.step()
        self.check()
        return self

    def check(self):
        assert_matches(self.model, self.reference)

    def check_gradients(self):
        for ours, theirs in zip(self.model.parameters(), self.reference.parameters(), strict=True):
            assert_close(self.optimizer.full_grad(ours), theirs.grad)

    def check_state(self):
        self.optimizer.consolidate_state_dict(to=-1)
        ours, theirs = self.optimizer.state_dict(), self.plain.state_dict()
        assert_close(ours["state"], {key: entry for key, entry in theirs["state"].items() if entry})
        assert ours["param_groups"] == theirs["param_groups"]
