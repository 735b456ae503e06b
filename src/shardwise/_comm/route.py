"""A bucket's way through the levels of a scheme: reduced first to last, gathered last to first."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
import torch.distributed as dist

from shardwise._comm import host_links
from shardwise._comm.control import meet
from shardwise._comm.flat import FlatView
from shardwise._comm.group import Group
from shardwise._comm.native import NativeTransport
from shardwise._comm.point_to_point import PointToPointTransport
from shardwise._comm.scheme import Level, Partition, group_of, shard_positions, subgroup
from shardwise._comm.shared_memory import SharedMemoryTransport
from shardwise._comm.transport import Bounds, Sum, Transport, Waits, run

TRANSPORTS = ("auto", "shared_memory", "point_to_point", "native")
# Open transports, by process group, choice and device type. Optimizers on one group share them.
Transports = dict[tuple[dist.ProcessGroup | None, str, str], Transport]
_log = logging.getLogger("shardwise")


class Route:
    """One transport for each level that has more than one rank; none on a lone rank.

    With `shard_groups`, the one level is this rank's, and reduced shards cross to its replicas.
    """

    def __init__(
        self,
        levels: Sequence[Level],
        group: Group,
        known: Transports,
        choice: str,
        device: torch.device,
        shard_groups: Partition | None = None,
    ) -> None:
        """Collective."""
        self.scale_factor = math.prod(level.scale_factor for level in levels)
        self._known, self._choice = known, choice
        self._gathering: list[tuple[FlatView, list[Bounds]]] = []
        # Which shard each rank of `group` owns; and the ranks that hold one copy of all the shards,
        # this rank among them, as their numbers in `group` and as a group.
        self.positions: list[int]
        self.holders, self.shard_group = list(range(group.size)), group
        self._replica_group: Group | None = None
        if shard_groups is None:
            self.positions = shard_positions(levels, group)
            self._groups = [group_of(level, group) for level in levels if len(level.members) > 1]
        else:
            place = {rank: row.index(rank) for row in shard_groups for rank in row}
            self.positions = [place[rank] for rank in range(group.size)]
            self.holders = list(next(row for row in shard_groups if group.rank in row))
            self.shard_group = Group(subgroup(shard_groups) if len(self.holders) > 1 else None)
            columns = [sorted(column) for column in zip(*shard_groups, strict=True)]
            self._replica_group = Group(subgroup(columns))
            self._groups = [self.shard_group] if len(self.holders) > 1 else []
        self.connect(device)

    def connect(self, device: torch.device) -> None:
        """Collective. Choose the transports that suit tensors on `device`."""

        def transport(group: Group, choice: str) -> Transport:
            key = (group.process_group, choice, device.type)
            if key not in self._known:
                self._known[key] = _open(Group(group.process_group, device), choice, device)
            return self._known[key]

        self.device = device
        self.transports = [transport(group, self._choice) for group in self._groups]
        across = self._replica_group and transport(self._replica_group, "native")
        self._to_replicas = cast(NativeTransport | None, across)

    def _cuts(self, bounds: Bounds) -> list[Bounds]:
        """For each level, its shards of the part that the level before left to this rank."""
        cuts = []
        for transport in self.transports:
            stride = (len(bounds) - 1) // transport.group.size
            cuts.append(bounds[::stride])
            bounds = bounds[transport.group.rank * stride :][: stride + 1]
        return cuts

    def reduce_scatter(self, source: FlatView, bounds: Bounds, total: Sum) -> Waits:
        if (replicas := self._to_replicas) is None:
            yield from self._reduce_within(source, bounds, total)
            return
        is_direct = total.dtype == total.out.dtype and not total.accumulates
        own = total.out if is_direct else torch.empty_like(total.out, dtype=total.dtype)
        within = Sum(own, total.dtype, on_complete=partial(replicas.all_reduce, own, total))
        yield from self._reduce_within(source, bounds, within)
        yield from replicas.drain(replicas.IN_FLIGHT)

    def _reduce_within(self, source: FlatView, bounds: Bounds, total: Sum) -> Waits:
        if not self.transports:
            total.deliver(0, [source.read(bounds[0], bounds[-1])])
            return
        *earlier, (last, last_cuts) = zip(self.transports, self._cuts(bounds), strict=True)
        for transport, cuts in earlier:
            start, stop = cuts[transport.group.rank], cuts[transport.group.rank + 1]
            partial_sum = total.out.new_empty(stop - start, dtype=total.dtype)
            yield from transport.reduce_scatter(source, cuts, Sum(partial_sum, total.dtype))
            yield from transport.drain()
            source = FlatView.of([partial_sum], start)
        yield from last.reduce_scatter(source, last_cuts, total)

    def start_gather(self, flat: FlatView, bounds: Bounds) -> None:
        if self.transports:
            *earlier, last = self._cuts(bounds)
            run(self.transports[-1].all_gather(flat, last))
            self._gathering.append((flat, earlier))

    def finish(self) -> None:
        """Complete every reduction and gather that has been started."""
        for transport in reversed(self.transports):
            for flat, cuts in self._gathering if transport is not self.transports[-1] else ():
                run(transport.all_gather(flat, cuts.pop()))
            run(transport.drain())
        self._gathering.clear()
        if self._to_replicas is not None:
            run(self._to_replicas.drain())


def _open(group: Group, choice: str, device: torch.device) -> Transport:
    host = host_links.machine_identity()
    meeting = meet(group, "connecting", host=host, abandoned=group.is_abandoned)
    if meeting.highest("abandoned"):
        group.renew_data()
    if choice == "native" or not group.is_gloo_on_cpu(device):
        return NativeTransport(group, device, is_one_host=not meeting.differs("host"))
    if choice != "point_to_point":
        try:
            return SharedMemoryTransport(group)
        except host_links.Unavailable as reason:
            if choice == "shared_memory":
                raise RuntimeError(
                    f"transport='shared_memory' cannot be used: {reason}. Use transport='auto'."
                ) from None
            _log.info("Sending from point to point, not through shared memory: %s.", reason)
    return PointToPointTransport(group)
