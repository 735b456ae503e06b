"""The update itself: lend the pieces their gradients, step them, and gather the weights."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._buffers import Bucket
from shardwise._gradients.ledger import ABSENT, STATUS
from shardwise._gradients.sharded import ShardedGradients
from shardwise._parameters import Parameters
from shardwise._transport.route import Route


def attach_sharded(sharded: ShardedGradients, present: Iterable[int]) -> None:
    buffers, ledger, present = sharded.buffers, sharded.local.ledger, set(present)
    sharded.follow_device()
    sharded.forget_norms()
    for number in {buffers.bucket_of[index] for index in present}:
        ledger.settle(number)
        bucket, pieces = buffers.buckets[number], ledger.shard(number).pieces
        for slot, weight, piece in zip(bucket.owned, bucket.weights, pieces, strict=True):
            if slot.index in present:
                weight.grad = piece


def attach_replicated(parameters: Parameters, grads: Mapping[int, Tensor]) -> None:
    for slot, weight in parameters.local.pieces():
        if (grad := grads.get(slot.index)) is not None:
            weight.grad = slot.cut(grad.detach()).to(weight.dtype)


def step_and_gather(
    parameters: Parameters, present: Sequence[int], route: Route | None, kwargs: Mapping[str, Any]
) -> None:
    buffers = parameters.buffers
    numbers = sorted({buffers.bucket_of[index] for index in present})
    buckets = [buffers.buckets[number] for number in numbers]
    for bucket in buckets:
        bucket.absorb_outside_writes()
    try:
        parameters.local.step(parameters.groups, parameters.state, kwargs)
    finally:
        for bucket in buffers.buckets:
            for weight in bucket.weights:
                weight.grad = None
    gather(buckets, route)
    # As after the plain optimizer, autograd then refuses a graph that saved the old weights.
    torch.autograd.graph.increment_version([buffers.params[index] for index in present])


def gather(buckets: Sequence[Bucket], route: Route | None) -> None:
    exact = [bucket for bucket in buckets if bucket.gather_dtype == bucket.dtype]
    for bucket in exact:
        if bucket.master is not None:
            bucket.flat[bucket.own].copy_(bucket.master)
    if route is not None:
        route.all_gather((bucket.flat, bucket.layout.bounds) for bucket in exact)
    for bucket in buckets:
        if bucket.gather_dtype != bucket.dtype:
            _gather_rounded(bucket, route)


def _gather_rounded(bucket: Bucket, route: Route | None) -> None:
    """The owner takes the rounded weights too, so that all ranks compute with the same."""
    assert bucket.master is not None
    rounded = torch.empty_like(bucket.flat, dtype=bucket.gather_dtype)
    rounded[bucket.own] = bucket.master
    if route is not None:
        route.all_gather([(rounded, bucket.layout.bounds)])
    bucket.flat.copy_(rounded)


@torch.no_grad()
def gather_gradient(sharded: ShardedGradients, index: int) -> Tensor | None:
    """Collective."""
    buffers, ledger = sharded.buffers, sharded.local.ledger
    if ledger.edits[STATUS, index] == ABSENT:
        return None
    slot, bucket = buffers.slots[index], buffers.buckets[buffers.bucket_of[index]]
    flat = torch.empty(slot.numel, dtype=bucket.update_dtype, device=bucket.device)
    if slot.piece is not None:
        own = ledger.edited_piece(index)
        flat[slot.piece.start : slot.piece.stop] = slot.flatten(own) if slot.whole else own
    bounds = [min(max(bound - slot.offset, 0), slot.numel) for bound in bucket.layout.bounds]
    sharded.route.all_gather([(flat, bounds)])
    return slot.unflatten(flat)


def gather_all_gradients(sharded: ShardedGradients) -> None:
    """Collective. Write the averages into ordinary `p.grad` tensors, a bucket at a time."""
    ledger = sharded.local.ledger
    for number, bucket in enumerate(sharded.buffers.buckets):
        if present := [slot for slot in bucket.slots if ledger.edits[STATUS, slot.index] != ABSENT]:
            ledger.settle(number)
            flat = torch.empty_like(bucket.flat)
            flat[bucket.own] = ledger.shard(number).flat
            sharded.route.all_gather([(flat, bucket.layout.bounds)])
            for slot in present:
                if slot.param.grad is None:
                    slot.param.grad = torch.empty_like(slot.param)
                slot.param.grad.copy_(slot.unflatten(flat[slot.offset : slot.offset + slot.numel]))
