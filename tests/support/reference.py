"""The reference: one process runs the plain optimizer on the mean of all ranks' gradients."""

from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn

from shardwise.integration import is_sharded

RTOL, ATOL = 1e-5, 1e-6


def make_model(seed=0):
    """Asymmetric, with odd sizes, so that padding and mixed-up tensors show."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 5), nn.Tanh(), nn.Linear(5, 3))


def batch(step, rank, width=7, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randn(4, width, generator=generator).to(dtype)


def square_loss(model, step, rank):
    first = next(model.parameters())
    return (model(batch(step, rank).to(first.device, first.dtype)) - 1).float().square().mean()


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def this_rank():
    return dist.get_rank() if dist.is_initialized() else 0


def reference_backward(model, step, loss=square_loss, ranks=None):
    """Add the mean of every rank's gradient to the model's."""
    ranks = ranks or world_size()
    for rank in range(ranks):
        value = loss(model, step, rank)
        if value.requires_grad:
            (value / ranks).backward()


def _is_plainly_close(actual, expected):
    """torch's own comparison without its costly preparations, for what needs none of them."""
    if type(actual) is type(expected) is list:
        return len(actual) == len(expected) and all(map(_is_plainly_close, actual, expected))
    if type(actual) in (dict, OrderedDict) and type(expected) in (dict, OrderedDict):
        return actual.keys() == expected.keys() and all(
            _is_plainly_close(actual[key], expected[key]) for key in actual
        )
    return (
        all(
            type(each) in (torch.Tensor, nn.Parameter)
            and each.is_cpu
            and each.layout == torch.strided
            and each.dtype == torch.float32
            for each in (actual, expected)
        )
        and actual.shape == expected.shape
        and torch.allclose(actual, expected, rtol=RTOL, atol=ATOL)
    )


def assert_close(actual, expected):
    if not _is_plainly_close(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=RTOL, atol=ATOL)


def _from_all_ranks(value):
    everyone = [None] * world_size()
    dist.all_gather_object(everyone, value)
    return everyone


def _bits(tensor):
    return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes()


def assert_same_on_all_ranks(tensors):
    if world_size() > 1:
        mine = [tensor.detach().cpu().clone() for tensor in tensors]
        # Tensors are slow to pickle and to compare, so they travel only if something is amiss.
        bits = list(map(_bits, mine))
        is_same = all(theirs == bits for theirs in _from_all_ranks(bits))
        if is_same and not any(tensor.isnan().any() for tensor in mine):
            return
        for theirs in _from_all_ranks(mine):
            torch.testing.assert_close(theirs, mine, rtol=0, atol=0)


@torch.no_grad()
def assert_matches(model, reference):
    """The weights are the reference's, and the same to the bit on all ranks."""
    # Each read of a sharded weight is a gather, so one serves both comparisons.
    weights = [param.clone() if is_sharded(param) else param for param in model.parameters()]
    assert_close(weights, list(reference.parameters()))
    assert_same_on_all_ranks(weights)
