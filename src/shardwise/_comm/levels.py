"""Buckets that cross several groups in turn: reduced first to last, gathered last to first."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from shardwise._comm.flat import FlatView
from shardwise._comm.group import Group
from shardwise._comm.transport import Bounds, ReduceOutput, Transport, Waits, split
from shardwise._utils.devices import upload


class MultiLevel(Transport):
    """Each level cuts up the part that the level before left to this rank.

    A bucket moves on by one level as the next bucket starts, so that all the links work at once.
    """

    name = "levels"

    def __init__(self, group: Group, transports: Sequence[Transport]) -> None:
        super().__init__(group)
        self.transports = transports
        # For each bucket under way, the oldest first: its stages that have not begun.
        self._stages: deque[deque[Waits]] = deque()

    def _cuts(self, bounds: Bounds) -> list[tuple[Transport, Bounds]]:
        cuts = []
        for transport in self.transports:
            stride = (len(bounds) - 1) // transport.group.size
            cuts.append((transport, bounds[::stride]))
            bounds = bounds[transport.group.rank * stride :][: stride + 1]
        return cuts

    def reduce_scatter(self, source: FlatView, bounds: Bounds, total: ReduceOutput) -> Waits:
        *earlier, (last, last_cuts) = self._cuts(bounds)
        launches = []
        for transport, cuts in earlier:
            start, stop = cuts[transport.group.rank], cuts[transport.group.rank + 1]
            partial_sum = total.out.new_empty(stop - start, dtype=total.dtype)
            launches.append(
                transport.reduce_scatter(source, cuts, ReduceOutput(partial_sum, total.dtype))
            )
            source = FlatView.of([partial_sum], start)
        launches.append(last.reduce_scatter(source, last_cuts, total))
        return self._start(launches, self.transports)

    def all_gather(self, flat: FlatView, bounds: Bounds) -> Waits:
        return self._gather(flat, bounds)

    def _gather(self, flat: FlatView, bounds: Bounds, *after: Waits) -> Waits:
        launches = [transport.all_gather(flat, cuts) for transport, cuts in self._cuts(bounds)]
        return self._start([*reversed(launches), *after], self.transports[::-1])

    def _start(self, launches: list[Waits], transports: Sequence[Transport]) -> Waits:
        """Each launch is a generator that has not begun, and needs the one before to have ended."""
        later = map(chain, (each.drain() for each in transports), launches[1:])
        self._stages.append(deque([launches[0], *later]))
        yield from self._advance()

    def _advance(self) -> Waits:
        for stages in self._stages:
            yield from stages.popleft()
        self._stages = deque(filter(None, self._stages))

    def drain(self, leave: int = 0) -> Waits:
        while self._stages:
            yield from self._advance()
        for transport in self.transports:
            yield from transport.drain()

    def abandon(self) -> None:
        super().abandon()
        self._stages.clear()


class Hierarchical(MultiLevel):
    """Within each host, then across the hosts, so that a host sends each sum only once.

    Rank i still gets shard i. Who owns what, and so what is saved, never depends on the hosts.
    """

    name = "hosts_first"

    def __init__(
        self,
        group: Group,
        transports: Sequence[Transport],
        columns: Sequence[Sequence[int]],
        device: torch.device,
    ) -> None:
        """A column has one rank of each host. Shards travel in the order of the columns."""
        super().__init__(group, transports)
        self._order = [rank for column in columns for rank in column]
        self._there = _rearranging(self._order, device)
        self._back = _rearranging(np.argsort(self._order).tolist(), device)
        self._place = self._order.index(group.rank)

    def _travelling(self, bounds: Bounds) -> Bounds:
        if isinstance(bounds, range):
            return range(0, bounds[-1] - bounds[0] + 1, bounds.step)
        return list(accumulate((bounds[r + 1] - bounds[r] for r in self._order), initial=0))

    def reduce_scatter(self, source: FlatView, bounds: Bounds, total: ReduceOutput) -> Waits:
        sent = self._there(source.read(bounds[0], bounds[-1]), bounds)
        return super().reduce_scatter(FlatView.of([sent]), self._travelling(bounds), total)

    def all_gather(self, flat: FlatView, bounds: Bounds) -> Waits:
        cuts, buffer = self._travelling(bounds), flat.empty(bounds[0], bounds[-1])
        flat.copy(bounds[self.group.rank], bounds[self.group.rank + 1], buffer[cuts[self._place] :])

        def deliver() -> Waits:
            flat.write((bounds[0], self._back(buffer, cuts)))
            yield from ()

        return self._gather(FlatView.of([buffer]), cuts, deliver())


@torch.inference_mode(False)
def _rearranging(order: list[int], device: torch.device) -> Callable[[Tensor, Bounds], Tensor]:
    """The result copies a flat tensor, with its shards in that order."""
    index = upload(order, device, torch.int64)

    def rearrange(flat: Tensor, bounds: Bounds) -> Tensor:
        if isinstance(bounds, range):  # one kernel, however many ranks there are
            return flat.view(len(order), -1).index_select(0, index.to(flat.device)).view(-1)
        shards = split(flat, bounds)
        return torch.cat([shards[rank] for rank in order])

    return rearrange
