"""A bucket's way through the levels of a scheme: reduced first to last, gathered last to first."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from shardwise._transport.base import Deliver, Source, TensorSource, Transport, add_up
from shardwise._transport.group import Group
from shardwise._transport.network import Network
from shardwise._transport.scheme import Level, own_subgroup, shard_positions


class Route:
    def __init__(
        self,
        levels: Sequence[Level],
        group: Group,
        network: Network,
        choice: str,
        device: torch.device,
    ) -> None:
        """Collective."""
        self.positions = shard_positions(levels, group)
        self.scale_factor = math.prod(level.scale_factor for level in levels)
        self._network, self._choice = network, choice
        self._groups = [
            _group_of(level, group, device) for level in levels if len(level.members) > 1
        ]
        self.connect(device)

    def connect(self, device: torch.device) -> None:
        """Collective. Choose the transports that suit tensors on `device`."""
        self.device = device
        self.transports: list[Transport] = [
            self._network.transport(group, self._choice, device) for group in self._groups
        ]

    def _spans(self, bounds: Sequence[int]) -> list[tuple[int, Sequence[int]]]:
        """For each level: where the part that it handles starts, and its cuts within that part."""
        spans: list[tuple[int, Sequence[int]]] = []
        for transport in self.transports:
            stride = (len(bounds) - 1) // transport.group.size
            cuts, start = bounds[::stride], bounds[0]
            if isinstance(cuts, range):
                cuts = range(0, cuts[-1] - start + 1, cuts.step)
            else:
                cuts = [cut - start for cut in cuts]
            spans.append((start, cuts))
            bounds = bounds[transport.group.rank * stride :][: stride + 1]
        return spans

    def reduce_scatter(self, source: Source, bounds: Sequence[int], deliver: Deliver) -> None:
        *earlier, (last, (_, last_cuts)) = zip(self.transports, self._spans(bounds), strict=True)
        for transport, (_, cuts) in earlier:
            source = _reduce_now(transport, source, cuts)
        last.reduce_scatter(source, last_cuts, deliver)

    def all_gather(self, buckets: Iterable[tuple[Tensor, Sequence[int]]]) -> None:
        work = [(flat, self._spans(bounds)) for flat, bounds in buckets]
        for number, transport in reversed(list(enumerate(self.transports))):
            for flat, spans in work:
                start, cuts = spans[number]
                transport.all_gather(flat[start : start + cuts[-1]], cuts)
            transport.drain()

    def drain(self) -> None:
        for transport in self.transports:
            transport.drain()


def _group_of(level: Level, own: Group, device: torch.device) -> Group:
    if level.origin is None:
        return own
    if isinstance(level.origin, tuple):
        return Group(own_subgroup(level.origin), device)
    return Group(level.origin, device)


def _reduce_now(transport: Transport, source: Source, cuts: Sequence[int]) -> Source:
    rank = transport.group.rank
    partial_sum = torch.empty(cuts[rank + 1] - cuts[rank], dtype=source.dtype, device=source.device)

    def keep(offset: int, terms: Sequence[Tensor]) -> None:
        add_up(terms, partial_sum[offset : offset + terms[0].numel()])

    transport.reduce_scatter(source, cuts, keep)
    transport.drain()
    return TensorSource(partial_sum)
