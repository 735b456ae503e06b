"""A bucket's way through the levels of a scheme: reduced first to last, gathered last to first."""

import logging
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from shardwise._comm import host_links
from shardwise._comm.control import meet
from shardwise._comm.flat import FlatView
from shardwise._comm.group import Group
from shardwise._comm.native import NativeTransport
from shardwise._comm.point_to_point import PointToPointTransport
from shardwise._comm.scheme import Level, group_of, shard_positions
from shardwise._comm.shared_memory import SharedMemoryTransport
from shardwise._comm.transport import Bounds, Sum, Transport, Waits, run

TRANSPORTS = ("auto", "shared_memory", "point_to_point", "native")
# Open transports, by process group, choice and device type. Optimizers on one group share them.
Transports = dict[tuple[dist.ProcessGroup | None, str, str], Transport]
_log = logging.getLogger("shardwise")


class Route:
    """One transport for each level that has more than one rank; none on a lone rank."""

    def __init__(
        self,
        levels: Sequence[Level],
        group: Group,
        known: Transports,
        choice: str,
        device: torch.device,
    ) -> None:
        """Collective."""
        # Which shard each rank of `group` owns.
        self.positions = shard_positions(levels, group)
        self.scale_factor = math.prod(level.scale_factor for level in levels)
        self._known, self._choice = known, choice
        self._groups = [group_of(level, group) for level in levels if len(level.members) > 1]
        self._gathering: list[tuple[FlatView, list[Bounds]]] = []
        self.connect(device)

    def connect(self, device: torch.device) -> None:
        """Collective. Choose the transports that suit tensors on `device`."""
        self.device, self.transports = device, []
        for group in self._groups:
            key = (group.process_group, self._choice, device.type)
            if key not in self._known:
                self._known[key] = _open(Group(group.process_group, device), self._choice, device)
            self.transports.append(self._known[key])

    def _cuts(self, bounds: Bounds) -> list[Bounds]:
        """For each level, its shards of the part that the level before left to this rank."""
        cuts = []
        for transport in self.transports:
            stride = (len(bounds) - 1) // transport.group.size
            cuts.append(bounds[::stride])
            bounds = bounds[transport.group.rank * stride :][: stride + 1]
        return cuts

    def reduce_scatter(self, source: FlatView, bounds: Bounds, total: Sum) -> Waits:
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
