"""The backend's own collectives: NCCL, and whatever else has no better way."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._transport.base import Deliver, Source, Transport
from shardwise._transport.group import as_real, peer_errors


def _collective(name: str, older_name: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, older_name)


class NativeTransport(Transport):
    """On NCCL a wait only orders streams, so nothing here stalls the host.

    Staging tensors are few and short-lived; the device's caching allocator reuses them.
    """

    name = "native"

    def reduce_scatter(self, source: Source, bounds: Sequence[int], deliver: Deliver) -> None:
        self.drain(self.IN_FLIGHT)
        group, rank, numel = self.group.process_group, self.group.rank, bounds[-1]
        # `reduce` overwrites its input, so only reduce-scatter may send a gradient as it lies.
        staged = source.view(0, numel) if isinstance(bounds, range) else None
        if staged is None:
            empty = torch.empty(numel, dtype=source.dtype, device=source.device)
            staged = source.copy(0, numel, empty)
        if isinstance(bounds, range):
            total = staged.new_empty(bounds.step)
            launch = _collective("reduce_scatter_single", "reduce_scatter_tensor")
            with peer_errors():
                works = [launch(as_real(total), as_real(staged), group=group, async_op=True)]
        else:
            total = staged[bounds[rank] : bounds[rank + 1]]
            with peer_errors():
                works = [
                    dist.reduce(shard, group=group, group_dst=owner, async_op=True)
                    for owner, shard in _filled_shards(staged, bounds)
                ]

        def finish(keep_alive: Tensor = staged) -> None:
            wait_for(works)
            deliver(0, [total])

        self._unfinished.append(finish)

    def all_gather(self, flat: Tensor, bounds: Sequence[int]) -> None:
        self.drain(self.IN_FLIGHT)
        group, rank = self.group.process_group, self.group.rank
        with peer_errors():
            if isinstance(bounds, range):
                own = flat[bounds[rank] : bounds[rank + 1]]
                launch = _collective("all_gather_single", "all_gather_into_tensor")
                works = [launch(as_real(flat), as_real(own), group=group, async_op=True)]
            else:
                works = [
                    dist.broadcast(shard, group=group, group_src=owner, async_op=True)
                    for owner, shard in _filled_shards(flat, bounds)
                ]
        self._unfinished.append(lambda: wait_for(works))


def _filled_shards(flat: Tensor, bounds: Sequence[int]) -> list[tuple[int, Tensor]]:
    return [
        (owner, as_real(flat[start:stop]))
        for owner, (start, stop) in enumerate(pairwise(bounds))
        if start < stop
    ]


def wait_for(works: Sequence[Any]) -> None:
    with peer_errors():
        for work in works:
            if work is not None:
                work.wait()
