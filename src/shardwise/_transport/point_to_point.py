"""Sends and receives, for CPU tensors on gloo, whose own collectives are several times slower."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._transport.base import Deliver, Source, Transport, columns, combine
from shardwise._transport.group import Group, Numbers, Reduction, as_real, peer_errors
from shardwise._transport.native import wait_for

# Tags of their own keep these apart from one another and from the user's messages.
_REDUCE_TAG, _GATHER_TAG, _NUMBERS_TAG = 0x5A01, 0x5A02, 0x5A03
_STAGING_BYTES = 4 << 20
_SMALLEST_MESSAGE_BYTES = 64 << 10
# Past this, everyone sending its numbers to everyone costs more than gloo's all-reduce.
_MOST_RANKS_FOR_DIRECT_ALL_REDUCE = 16


class PointToPointTransport(Transport):
    name = "point_to_point"
    # gloo sends only once it has heard of the matching receive, so a short queue keeps stalling.
    IN_FLIGHT = 6

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        # Each rank starts with another peer, so that no rank is sent to by all at once.
        self._peers = [(group.rank + step) % group.size for step in range(1, group.size)]
        self._row_bytes = max(_STAGING_BYTES // group.size // 64 * 64, _SMALLEST_MESSAGE_BYTES)
        self._spare_staging: list[Tensor] = []

    def _exchange(
        self, sends: dict[int, Tensor], receives: dict[int, Tensor], tag: int
    ) -> list[Any]:
        group = self.group.process_group
        with peer_errors():
            return [
                dist.irecv(as_real(tensor), group=group, group_src=peer, tag=tag)
                for peer, tensor in receives.items()
                if tensor.numel()
            ] + [
                dist.isend(as_real(tensor), group=group, group_dst=peer, tag=tag)
                for peer, tensor in sends.items()
                if tensor.numel()
            ]

    def reduce_scatter(self, source: Source, bounds: Sequence[int], deliver: Deliver) -> None:
        rank, size = self.group.rank, self.group.size

        def finish(works: list[Any], offset: int, rows: list[Tensor], staging: Tensor) -> None:
            wait_for(works)
            deliver(offset, rows)
            self._spare_staging.append(staging)

        for offset, ranges in columns(bounds, self._row_bytes // source.dtype.itemsize):
            self.drain(self.IN_FLIGHT)
            if self._spare_staging:
                staging = self._spare_staging.pop()
            else:
                with torch.inference_mode(False):
                    staging = torch.empty(2, size, self._row_bytes, dtype=torch.uint8, device="cpu")
            outgoing, incoming = staging.view(source.dtype)
            parts = [
                source.read(start, stop, outgoing[owner, : stop - start])
                for owner, (start, stop) in enumerate(ranges)
            ]
            length = parts[rank].numel()
            receives = {peer: incoming[peer, :length] for peer in self._peers}
            works = self._exchange(
                {peer: parts[peer] for peer in self._peers}, receives, _REDUCE_TAG
            )
            rows = [parts[rank], *receives.values()]
            self._unfinished.append(partial(finish, works, offset, rows, staging))

    def all_gather(self, flat: Tensor, bounds: Sequence[int]) -> None:
        # In place, so any number may be in flight.
        own = flat[bounds[self.group.rank] : bounds[self.group.rank + 1]]
        receives = {peer: flat[bounds[peer] : bounds[peer + 1]] for peer in self._peers}
        works = self._exchange(dict.fromkeys(self._peers, own), receives, _GATHER_TAG)
        self._unfinished.append(partial(wait_for, works))

    def all_reduce(self, values: Numbers, reduction: Reduction) -> Numbers:
        if self.group.size > _MOST_RANKS_FOR_DIRECT_ALL_REDUCE:
            return super().all_reduce(values, reduction)
        rows = [np.array(values, dtype=np.float64) for _ in range(self.group.size)]
        own = torch.from_numpy(rows[self.group.rank])
        receives = {peer: torch.from_numpy(rows[peer]) for peer in self._peers}
        wait_for(self._exchange(dict.fromkeys(self._peers, own), receives, _NUMBERS_TAG))
        return combine(rows, reduction)
