"""Sends and receives, for CPU tensors on gloo, whose own collectives are several times slower."""

from functools import partial
from itertools import cycle

import torch

from shardwise._comm.flat import FlatView
from shardwise._comm.group import Group
from shardwise._comm.transport import Bounds, ReduceOutput, Transport, Waits, chunks
from shardwise._utils.devices import CPU

# For all ranks' messages of one operation: they then fit in the cache until they are summed.
_STAGING_BYTES = 4 << 20
# Below this, a message costs more in calls than in bytes.
_SMALLEST_MESSAGE_BYTES = 64 << 10


class PointToPointTransport(Transport):
    """Each rank sends every other its shard, and does the sum itself."""

    name = "point_to_point"
    # gloo sends only once it has heard of the matching receive, so a short queue keeps stalling.
    IN_FLIGHT = 6

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._channel = group.data(CPU)
        # Each rank starts with another peer, so that no rank is sent to by all at once.
        self._peers = [(group.rank + step) % group.size for step in range(1, group.size)]
        self._row_bytes = max(_STAGING_BYTES // group.size // 64 * 64, _SMALLEST_MESSAGE_BYTES)
        # Outgoing and incoming rows, by rank, for each operation in flight.
        with torch.inference_mode(False):
            shape = (self.IN_FLIGHT + 1, 2, group.size, self._row_bytes)
            self._staging = cycle(torch.empty(shape, dtype=torch.uint8, device=CPU).unbind())

    def reduce_scatter(self, source: FlatView, bounds: Bounds, total: ReduceOutput) -> Waits:
        for offset, ranges in chunks(bounds, self._row_bytes // source.dtype.itemsize):
            yield from self.drain(self.IN_FLIGHT)
            outgoing, incoming = next(self._staging).view(source.dtype)
            parts = [source.read(*ranges[rank], outgoing[rank]) for rank in range(len(ranges))]
            own = parts[self.group.rank]
            receives = {peer: incoming[peer, : own.numel()] for peer in self._peers}
            wait = self._channel.exchange({peer: parts[peer] for peer in self._peers}, receives)
            wait.watch()  # now, so that a hook with patience finds it over
            terms = [own, *receives.values()]
            self._in_flight.append((wait, partial(total.deliver, offset, terms)))

    def all_gather(self, flat: FlatView, bounds: Bounds) -> Waits:
        for _, ranges in chunks(bounds, self._row_bytes // flat.dtype.itemsize):
            views = [flat.view(*each) for each in ranges]
            # Any number may be in flight that need no staging.
            if any(view is None for view in views):
                yield from self.drain(self.IN_FLIGHT)
                outgoing, incoming = next(self._staging).view(flat.dtype)
            own = views[self.group.rank]
            own = flat.copy(*ranges[self.group.rank], outgoing[0]) if own is None else own
            receives, staged = {}, []
            for peer in self._peers:
                start, stop = ranges[peer]
                if (target := views[peer]) is None:
                    target = incoming[peer, : stop - start]
                    staged.append((start, target))
                receives[peer] = target
            wait = self._channel.exchange(dict.fromkeys(self._peers, own), receives)
            self._in_flight.append((wait, partial(flat.write, *staged)))
