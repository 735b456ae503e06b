"""One training script, for a drop-in, for the class that it mirrors, and for the reference."""

import copy

import torch
import torch.distributed as dist

from tests.support.reference import (
    assert_close,
    make_model,
    reference_backward,
    square_loss,
    this_rank,
)

# A few dozen elements, so that the small test models span several buckets.
SMALL_BUCKETS = 2e-4
SGD = {"lr": 0.1, "momentum": 0.9}
ADAM = {"lr": 0.01, "weight_decay": 0.1}
CLASSES = [(torch.optim.SGD, SGD), (torch.optim.AdamW, ADAM)]


def two_groups(model):
    params = list(model.parameters())
    return [{"params": params[::2]}, {"params": params[1::2], "lr": 0.03}]


def train(model, optimizer, steps, between=lambda: None, zero_grad=None):
    """Returns what `between`, which runs before each step, returned."""
    results = []
    for step in steps:
        (zero_grad or optimizer.zero_grad)()
        square_loss(model, step, this_rank()).backward()
        results.append(between())
        optimizer.step()
    return results


class Reference:
    def __init__(self, optimizer_class, hyperparameters, groups=None, model=None):
        self.model = make_model() if model is None else copy.deepcopy(model)
        params = groups(self.model) if groups else self.model.parameters()
        self.optimizer = optimizer_class(params, **hyperparameters)
        self.norms = []

    def train(self, steps, clip=None, norm_type=2.0, loss=square_loss, ranks=None):
        for step in steps:
            self.optimizer.zero_grad()
            reference_backward(self.model, step, loss, ranks)
            self.step(clip, norm_type)
        return self

    def step(self, clip=None, norm_type=2.0):
        if clip:
            params = self.model.parameters()
            self.norms.append(torch.nn.utils.clip_grad_norm_(params, clip, norm_type))
        self.optimizer.step()


def assert_same_weights(model, other):
    assert_close(list(model.parameters()), list(other.parameters()))


def from_first_rank(value):
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


def own_group(partition):
    groups = [dist.new_group(ranks) for ranks in partition]
    return next(pair for pair in zip(groups, partition, strict=True) if this_rank() in pair[1])


def among(ranks):
    """The loss of those ranks' batches, for a reference that averages `len(ranks)` of them."""
    return lambda model, step, place: square_loss(model, step, ranks[place])
