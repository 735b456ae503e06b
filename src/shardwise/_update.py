"""The update itself: step this rank's pieces, and gather the weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardwise._buffers import Bucket
from shardwise._parameters import Parameters
from shardwise._stages.base import Attached
from shardwise._transport.route import Route


def step_and_gather(
    parameters: Parameters, attached: Attached, route: Route | None, kwargs: Mapping[str, Any]
) -> None:
    buffers, present = parameters.buffers, attached.present
    numbers = sorted({buffers.bucket_of[index] for index in present})
    buckets = [buffers.buckets[number] for number in numbers]
    for bucket in buckets:
        bucket.absorb_outside_writes()
    try:
        parameters.local.step(parameters.groups, parameters.state, attached.scale, kwargs)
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
