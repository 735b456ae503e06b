"""The router, which picks the transports for a bucket by device, by host and by sharding scheme."""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import cast

import numpy as np
import torch
from torch import Tensor

from shardwise._comm import network, side_stream
from shardwise._comm.cpu import PointToPointTransport, SharedMemoryTransport, Unavailable
from shardwise._comm.group import Group
from shardwise._comm.sync import gather_objects, sync_ranks
from shardwise._comm.topology import (
    Level,
    Partition,
    can_divide,
    divide,
    group_of,
    read_scheme,
    rows_by_host,
    shard_positions,
)
from shardwise._comm.transport import (
    Bounds,
    FlatView,
    NativeTransport,
    ReduceOutput,
    Transport,
    Waits,
    split,
    wait_all,
)
from shardwise._utils.devices import on_device, upload

TRANSPORTS = ("auto", "shared_memory", "point_to_point", "native")
# Open transports, by group, choice and device type. Optimizers on one group share them.
Transports = dict[tuple[object, str, str], Transport]
_log = logging.getLogger("shardwise")


class Router:
    """Sends one optimizer's buckets through a transport for each level that has several ranks.

    Every rank picks the same transports, because the choice rests only on facts that the ranks have
    exchanged. With `shard_groups` (hybrid sharding) the one level is this rank's group, and each
    reduced shard is then all-reduced with its replicas.
    """

    def __init__(
        self,
        levels: Sequence[Level],
        group: Group,
        known: Transports,
        choice: str,
        device: torch.device,
        shard_groups: Partition | None = None,
        finishes_together: bool = True,
    ) -> None:
        """Connect the transports. Collective.

        A hierarchical transport launches its second level inside `finish`, so it is chosen only if
        all ranks call that together.
        """
        self.scale_factor = math.prod(level.scale_factor for level in levels)
        self._group, self._known, self._choice = group, known, choice
        self._finishes_together = finishes_together
        # The routers of buckets that only some of the ranks share.
        self._parts: list[Router] = []
        # Which shard each rank of `group` owns; and the ranks that hold one copy of all the shards,
        # this rank among them, as their numbers in `group` and as a group.
        self.positions: list[int]
        self.holders, self.shard_group = list(range(group.size)), group
        self._replica_group: Group | None = None
        if shard_groups is None:
            self.positions = shard_positions(levels, group)
            self._groups = [group_of(level, group) for level in levels if len(level.ranks) > 1]
        else:
            place = {rank: row.index(rank) for row in shard_groups for rank in row}
            self.positions = [place[rank] for rank in range(group.size)]
            self.holders = list(next(row for row in shard_groups if group.rank in row))
            self.shard_group = divide(group, shard_groups) if len(self.holders) > 1 else Group(None)
            columns = [sorted(column) for column in zip(*shard_groups, strict=True)]
            self._replica_group = divide(group, columns)
            self._groups = [self.shard_group] if len(self.holders) > 1 else []
        self.position = self.positions[group.rank]
        self.connect(device)

    def connect(self, device: torch.device) -> None:
        """Pick and open the transports for tensors on `device`. Collective."""
        self.device = device
        self.transports = [self._transport(group, self._choice) for group in self._groups]
        self._within: Transport | None = self.transports[0] if self.transports else None
        if len(self.transports) > 1:
            self._within = MultiLevel(self.shard_group, self.transports)
        across = self._replica_group and self._transport(self._replica_group, "native")
        self._to_replicas = cast(NativeTransport | None, across)
        # Norms and checks cross in one level. NCCL should allocate for them now too.
        if self._group.backend(device) == "nccl":
            with on_device(device):
                self._group.all_reduce_(torch.zeros(1, device=device), "sum")
        for part in self._parts:
            part.connect(device)

    def for_part(self, group: Group) -> "Router":
        """Return a router among some of the ranks, which finishes with this one. Collective."""
        levels = read_scheme(None, group)
        self._parts.append(Router(levels, group, self._known, self._choice, self.device))
        return self._parts[-1]

    def _transport(self, group: Group, choice: str) -> Transport:
        key = (group.identity, choice, self.device.type)
        if key not in self._known:
            self._known[key] = self._open(group, choice)
        return self._known[key]

    def _open(self, group: Group, choice: str) -> Transport:
        is_native = choice == "native" or not group.is_gloo_on_cpu(self.device)
        host = network.machine_identity() if is_native else network.host_identity()
        sync_point = sync_ranks(group, "connecting", host=host, abandoned=group.is_abandoned)
        if sync_point.highest("abandoned"):
            group.renew_data()
        is_one_host = not sync_point.differs("host")
        if not is_one_host and choice == "auto" and self._finishes_together and can_divide(group):
            rows = rows_by_host(gather_objects(group, host))
            if len(rows) < group.size:
                columns = [sorted(column) for column in zip(*rows, strict=True)]
                levels = [self._transport(divide(group, x), choice) for x in (rows, columns)]
                return Hierarchical(group, levels, columns, self.device)
        if is_native:
            return NativeTransport(group, self.device, is_one_host)
        return _open_on_cpu(group, choice)

    def expect_narrow_gradients(self) -> None:
        """Connect what it takes to send gradients narrower than they are summed. Collective."""
        if self._within is not None:
            self._within.expect_narrow_gradients()

    def reduce_scatter(self, source: FlatView, bounds: Bounds, total: ReduceOutput) -> Waits:
        """Start to sum `source` over the ranks, with this rank's shard going to `total`."""
        if side_stream.last_cpu_work is not None:
            side_stream.wait_for_thread()
        if (replicas := self._to_replicas) is None:
            yield from self._reduce_within(source, bounds, total)
            return
        is_direct = total.dtype == total.out.dtype and not total.accumulates
        own = total.out if is_direct else torch.empty_like(total.out, dtype=total.dtype)
        within = ReduceOutput(
            own, total.dtype, on_complete=partial(replicas.all_reduce, own, total)
        )
        yield from self._reduce_within(source, bounds, within)
        yield from replicas.drain(replicas.IN_FLIGHT)

    def _reduce_within(self, source: FlatView, bounds: Bounds, total: ReduceOutput) -> Waits:
        if self._within is None:
            total.deliver(0, [source.read(bounds[0], bounds[-1])])
        else:
            yield from self._within.reduce_scatter(source, bounds, total)

    def start_gather(self, flat: FlatView, bounds: Bounds) -> None:
        """Start to all-gather `flat` in place."""
        if side_stream.last_cpu_work is not None:
            side_stream.wait_for_thread()
        if self._within is not None:
            wait_all(self._within.all_gather(flat, bounds))

    def finish(self) -> None:
        """Wait for every reduce-scatter and all-gather that has been started."""
        if side_stream.last_cpu_work is not None:
            side_stream.wait_for_thread()
        for transport in filter(None, (self._within, self._to_replicas)):
            wait_all(transport.drain())
        for part in self._parts:
            part.finish()


def _open_on_cpu(group: Group, choice: str) -> Transport:
    if choice != "point_to_point":
        try:
            return SharedMemoryTransport(group)
        except Unavailable as reason:
            if choice == "shared_memory":
                raise RuntimeError(
                    f"transport='shared_memory' cannot be used: {reason}. Use transport='auto'."
                ) from None
            _log.info("Sending from point to point, not through shared memory: %s.", reason)
    return PointToPointTransport(group)


class MultiLevel(Transport):
    """Moves a bucket through several groups: reduced first to last, and gathered last to first.

    Each level scatters the part that the level before left to this rank. A bucket moves on by one
    level as the next bucket starts, so all the links work at once.
    """

    name = "multi_level"

    def __init__(self, group: Group, transports: Sequence[Transport]) -> None:
        super().__init__(group)
        self.transports = transports
        # For each bucket under way, the oldest first: its stages that have not begun.
        self._stages: deque[deque[Waits]] = deque()

    def expect_narrow_gradients(self) -> None:
        self.transports[0].expect_narrow_gradients()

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
        """Queue one launch for each level.

        Each is a generator that needs the one before to have ended.
        """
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
    """Reduces within each host and then across the hosts, so a host sends each sum only once.

    Rank i still gets shard i, because the shards are reordered for the journey. So which rank owns
    what, and therefore what is saved, never depends on the hosts.
    """

    name = "hierarchical"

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
    """Return a function that copies a flat tensor with its shards in that order."""
    index = upload(order, device, torch.int64)

    def rearrange(flat: Tensor, bounds: Bounds) -> Tensor:
        if isinstance(bounds, range):  # one kernel, however many ranks there are
            return flat.view(len(order), -1).index_select(0, index.to(flat.device)).view(-1)
        shards = split(flat, bounds)
        return torch.cat([shards[rank] for rank in order])

    return rearrange
