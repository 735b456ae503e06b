"""A bucket's way between the ranks: which transports it takes, chosen by device and by host."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
import torch.distributed as dist

from shardwise._comm import cpu
from shardwise._comm.flat import FlatView
from shardwise._comm.group import Group
from shardwise._comm.levels import Hierarchical, MultiLevel
from shardwise._comm.native import NativeTransport
from shardwise._comm.point_to_point import PointToPointTransport
from shardwise._comm.shared_memory import SharedMemoryTransport
from shardwise._comm.side_stream import wait_for_thread
from shardwise._comm.sync import gather_objects, sync_ranks
from shardwise._comm.topology import (
    Level,
    Partition,
    can_divide,
    group_of,
    rows_by_host,
    shard_positions,
    subgroup,
)
from shardwise._comm.transport import Bounds, ReduceOutput, Transport, Waits, wait_all

TRANSPORTS = ("auto", "shared_memory", "point_to_point", "native")
# Open transports, by process group, choice and device type. Optimizers on one group share them.
Transports = dict[tuple[dist.ProcessGroup | None, str, str], Transport]
_log = logging.getLogger("shardwise")


class Router:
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
        finishes_together: bool = True,
    ) -> None:
        """Collective. Hosts come first only if all ranks call `finish` together."""
        self.scale_factor = math.prod(level.scale_factor for level in levels)
        self._known, self._choice = known, choice
        self._finishes_together = finishes_together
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
            self.shard_group = Group(subgroup(shard_groups) if len(self.holders) > 1 else None)
            columns = [sorted(column) for column in zip(*shard_groups, strict=True)]
            self._replica_group = Group(subgroup(columns))
            self._groups = [self.shard_group] if len(self.holders) > 1 else []
        self.connect(device)

    def connect(self, device: torch.device) -> None:
        """Collective. Choose the transports that suit tensors on `device`."""
        self.device = device
        self.transports = [self._transport(group, self._choice) for group in self._groups]
        self._within: Transport | None = self.transports[0] if self.transports else None
        if len(self.transports) > 1:
            self._within = MultiLevel(self.shard_group, self.transports)
        across = self._replica_group and self._transport(self._replica_group, "native")
        self._to_replicas = cast(NativeTransport | None, across)

    def _transport(self, group: Group, choice: str) -> Transport:
        key = (group.process_group, choice, self.device.type)
        if key not in self._known:
            self._known[key] = self._open(Group(group.process_group, self.device), choice)
        return self._known[key]

    def _open(self, group: Group, choice: str) -> Transport:
        is_native = choice == "native" or not group.is_gloo_on_cpu(self.device)
        host = cpu.machine_identity() if is_native else cpu.host_identity()
        sync_point = sync_ranks(group, "connecting", host=host, abandoned=group.is_abandoned)
        if sync_point.highest("abandoned"):
            group.renew_data()
        is_one_host = not sync_point.differs("host")
        if not is_one_host and choice == "auto" and self._finishes_together and can_divide(group):
            rows = rows_by_host(gather_objects(group, host))
            if len(rows) < group.size:
                columns = [sorted(column) for column in zip(*rows, strict=True)]
                levels = [self._transport(Group(subgroup(x)), choice) for x in (rows, columns)]
                return Hierarchical(group, levels, columns, self.device)
        if is_native:
            return NativeTransport(group, self.device, is_one_host)
        return _open_on_cpu(group, choice)

    def reduce_scatter(self, source: FlatView, bounds: Bounds, total: ReduceOutput) -> Waits:
        wait_for_thread()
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
        wait_for_thread()
        if self._within is not None:
            wait_all(self._within.all_gather(flat, bounds))

    def finish(self) -> None:
        """Complete every reduction and gather that has been started."""
        wait_for_thread()
        for transport in filter(None, (self._within, self._to_replicas)):
            wait_all(transport.drain())


def _open_on_cpu(group: Group, choice: str) -> Transport:
    if choice != "point_to_point":
        try:
            return SharedMemoryTransport(group)
        except cpu.Unavailable as reason:
            if choice == "shared_memory":
                raise RuntimeError(
                    f"transport='shared_memory' cannot be used: {reason}. Use transport='auto'."
                ) from None
            _log.info("Sending from point to point, not through shared memory: %s.", reason)
    return PointToPointTransport(group)
