"""The backend's own collectives: NCCL, and whatever else has no better way."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shardwise._comm.flat import FlatView
from shardwise._comm.group import Group
from shardwise._comm.transport import Bounds, ReduceOutput, Transport, Waits, split


class NativeTransport(Transport):
    """One collective a bucket. Staging tensors are short-lived, and the allocator reuses them."""

    name = "native"

    def __init__(self, group: Group, device: torch.device, is_one_host: bool) -> None:
        super().__init__(group)
        self._channel, self._is_one_host = group.data(device), is_one_host

    def reduce_scatter(self, source: FlatView, bounds: Bounds, total: ReduceOutput) -> Waits:
        yield from self.drain(self.IN_FLIGHT)
        start, stop = bounds[0], bounds[-1]
        is_direct = total.dtype == total.out.dtype and not total.accumulates
        widened = replace(source, dtype=total.dtype)
        received = None
        if not isinstance(bounds, range):
            sent = widened.copy(start, stop)  # `reduce` overwrites its input
            shards = split(sent, bounds)
            own, wait = shards[self.group.rank], self._channel.reduce(shards)
        else:
            own = total.out if is_direct else torch.empty_like(total.out, dtype=total.dtype)
            # A backend adds in the dtype that it sends. An all-to-all lets narrow gradients travel
            # and be added wide; but between hosts it would send more than a ring of wide ones.
            if source.dtype != total.dtype and self._is_one_host:
                sent = source.read(start, stop)
                received = torch.empty_like(sent)
                wait = self._channel.all_to_all(received, sent)
            else:
                sent = widened.read(start, stop)
                wait = self._channel.reduce_scatter(own, sent)

        def finish(keep_alive: Tensor = sent) -> None:
            if received is not None:
                torch.sum(received.view(self.group.size, -1), 0, dtype=own.dtype, out=own)
            total.deliver(0, [own])

        self._in_flight.append((wait, finish))

    def all_reduce(self, own: Tensor, total: ReduceOutput) -> None:
        """Overwrites `own`. The caller drains, since this is called as another operation ends."""
        wait = self._channel.all_reduce(own, "sum")
        self._in_flight.append((wait, partial(total.deliver, 0, [own])))

    def all_gather(self, flat: FlatView, bounds: Bounds) -> Waits:
        yield from self.drain(self.IN_FLIGHT)
        start, stop = bounds[0], bounds[-1]
        low, high = bounds[self.group.rank], bounds[self.group.rank + 1]
        in_place = flat.view(start, stop)
        full = flat.empty(start, stop) if in_place is None else in_place
        own = full[low - start : high - start]
        if in_place is None:
            flat.copy(low, high, own)
        if isinstance(bounds, range):
            wait = self._channel.all_gather(full, own)
        else:
            wait = self._channel.broadcast(split(full, bounds))
        staged = [(start, full)] if in_place is None else []
        self._in_flight.append((wait, partial(flat.write, *staged)))
