"""Gathering weights: by an all-gather that the ranks have negotiated, or else by remote reads."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.cpu import sync_over_local_sockets
from shardwise._comm.group import GatherRequest, Group, PeerError, named
from shardwise._comm.router import Router, Transports
from shardwise._comm.sync import negotiate_gather
from shardwise._comm.topology import Partition, read_scheme
from shardwise._comm.transport import FlatView
from shardwise._stage3.weight import Weight, WeightShard
from shardwise._unshard.source import ShardSource
from shardwise._utils import timeouts
from shardwise._utils.devices import on_device


@dataclass(eq=False)
class GatherBuffer:
    """The memory that a gather fills: elements `start:stop` of a bucket, with these weights."""

    shard: WeightShard
    start: int
    stop: int
    weights: Sequence[Weight]
    tensor: Tensor = field(init=False)
    # A view of the buffer has outlasted the forward pass of its block.
    has_escaped: bool = False
    # While its block runs, a copy of this rank's part of the buffer, if the shard is offloaded.
    own_before: Tensor | None = None

    @classmethod
    def of(cls, weights: Sequence[Weight], is_whole_bucket: bool = False) -> "GatherBuffer":
        """Describe a buffer for all of a bucket, or for its one weight.

        `allocate` gives it memory.
        """
        first, shard = weights[0], weights[0].shard
        assert shard is not None
        if is_whole_bucket:
            return cls(shard, 0, shard.layout.bounds[-1], weights)
        return cls(shard, first.offset, first.offset + first.kind_in_shard[0].numel(), weights)

    def allocate(self, spare: list[Tensor] | None = None) -> "GatherBuffer":
        """Allocate `tensor`, or take one of the right size and type from `spare`."""
        kind = (self.stop - self.start, self.shard.flat.dtype, self.shard.device)
        for place, each in enumerate(spare or ()):
            if spare and (len(each), each.dtype, each.device) == kind:
                self.tensor = spare.pop(place)
                return self
        with torch.inference_mode(False):
            self.tensor = torch.empty(kind[0], dtype=kind[1], device=kind[2])
        return self

    def own(self) -> tuple[Tensor, Tensor]:
        """Return this rank's part of the buffer, and the same elements of its shard."""
        shard = self.shard
        start = max(self.start, shard.start)
        count = max(min(self.stop, shard.start + len(shard.flat)) - start, 0)
        here, there = start - self.start, start - shard.start
        return self.tensor[here : here + count], shard.flat[there : there + count]

    def view(self, weight: Weight) -> Tensor:
        """Return a weight's place in the buffer. It is no torch view, which would hold a base."""
        return self.tensor.as_strided(*weight.kind_in_shard[:2], weight.offset - self.start).data


class Gatherer:
    """Gathers the weights of one store, on a side stream.

    Invariant: all ranks launch the same all-gathers in the same order, although each may need other
    blocks. An all-gather is launched only at the sync point at which all ranks agreed on it. The
    rank that asked launches it in `start`, and any other in `join`, from whichever sync point it
    was waiting at.
    """

    def __init__(
        self,
        group: Group,
        shard_groups: Partition | None,
        transport: str,
        buffers_of: Callable[[GatherRequest], list[GatherBuffer]],
    ) -> None:
        """Register with the group. Collective. `buffers_of` returns what a request would fill."""
        self._group, self._shard_groups, self._transport = group, shard_groups, transport
        self._buffers_of = buffers_of
        # This rank's piece of each weight, by number. Other ranks may read it after this has gone.
        self.pieces: dict[int, Tensor] = {}
        self.source = ShardSource(
            group, "a sharded weight", "the same read", self.pieces.__getitem__
        )
        self.close = weakref.finalize(self, self.source.release)
        self.close.atexit = False
        self._transports: Transports = {}
        # By device. The stream is ours, so that copies from the host overlap the model's work.
        self._routers: dict[torch.device, tuple[Router, Any]] = {}
        self.in_flight: list[GatherBuffer] = []
        if group.size > 1:
            group.sync_state.gatherers[self.source.key] = self
            if transport == "auto":
                sync_over_local_sockets(group)

    def router(self, device: torch.device) -> Router:
        """Return the router for weights on `device`. Collective the first time."""
        if device not in self._routers:
            self.source.expect(device)
            levels, known = read_scheme(None, self._group), self._transports
            with on_device(device):
                router = Router(
                    levels,
                    self._group,
                    known,
                    self._transport,
                    device,
                    self._shard_groups,
                    finishes_together=False,
                )
                self._routers[device] = router, torch.get_device_module(device).Stream()
        return self._routers[device][0]

    def devices(self) -> list[torch.device]:
        return list(self._routers)

    def can_overlap(self, device: torch.device) -> bool:
        """Tell whether a prefetch pays. Through shared memory, the computing cores also copy."""
        return all(each.name != "shared_memory" for each in self.router(device).transports)

    @contextmanager
    def _on_own_stream(self, device: torch.device) -> Iterator[Router]:
        router, stream = self._routers[device]
        with on_device(device), torch.get_device_module(device).stream(stream), torch.no_grad():
            yield router

    def start(
        self, kind: int, number: int, buffers: list[GatherBuffer], is_prefetch: bool = False
    ) -> bool:
        """Start to fill `buffers` with that weight or block. `finish` waits for them.

        It is an all-gather if all ranks arrive in time, and otherwise a remote read. A prefetch is
        not worth a remote read, so it then does nothing and returns False.
        """
        can_read_remotely = self.source.allows_remote_reads
        request = GatherRequest(self.source.key, kind, number)
        timeout = timeouts.NEGOTIATION if can_read_remotely else None
        with named("Gathering weights"):
            try:
                if self._group.size == 1 or negotiate_gather(self._group, request, timeout):
                    self.all_gather(buffers)
                    return True
            except PeerError:
                # A rank that has ended closes the channel. A remote read works, or says why not.
                if not can_read_remotely:
                    raise
        if is_prefetch:
            return False
        if not can_read_remotely:
            raise RuntimeError("Another rank has dropped or closed this sharded model.")
        for buffer in buffers:
            self._read_remotely(buffer)
        return True

    def has_weights(self) -> bool:
        """Tell whether a rank may still request a gather.

        A closed store may await the collector.
        """
        return bool(self.pieces) and self.close.alive

    def can_join(self, request: GatherRequest) -> bool:
        return bool(self._buffers_of(request))

    def join(self, request: GatherRequest) -> None:
        """Send this rank's shards for another rank's gather, and discard what arrives."""
        self.all_gather([buffer.allocate() for buffer in self._buffers_of(request)])
        self.finish()

    def all_gather(self, buffers: list[GatherBuffer]) -> None:
        """Launch the all-gather of these buffers on the side stream. Collective."""
        for buffer in buffers:
            device = buffer.shard.device
            self._routers[device][1].wait_stream(
                torch.get_device_module(device).current_stream(device)
            )
            with self._on_own_stream(device) as router:
                bounds = buffer.shard.layout.bounds
                if (buffer.start, buffer.stop) != (bounds[0], bounds[-1]):
                    bounds = [
                        min(max(bound, buffer.start), buffer.stop) - buffer.start
                        for bound in bounds
                    ]
                _copy_own(buffer)
                router.start_gather(FlatView.of([buffer.tensor]), bounds)
            self.in_flight.append(buffer)

    def finish(self) -> None:
        """Make the current stream wait for all the gathers that are in flight."""
        for device in {buffer.shard.device for buffer in self.in_flight}:
            with named("Gathering weights"), self._on_own_stream(device) as router:
                router.finish()
            self.wait_on_this_stream(device)
        self.in_flight.clear()

    def wait_on_this_stream(self, device: torch.device) -> None:
        torch.get_device_module(device).current_stream(device).wait_stream(self._routers[device][1])

    @torch.no_grad()
    def _read_remotely(self, buffer: GatherBuffer) -> None:
        router, bounds = self.router(buffer.shard.device), buffer.shard.layout.bounds
        _copy_own(buffer)
        for weight in buffer.weights:
            first, last = weight.offset, weight.offset + weight.kind_in_shard[0].numel()
            for position, rank in enumerate(router.holders):
                start, stop = max(bounds[position], first), min(bounds[position + 1], last)
                if start < stop and rank != self._group.rank:
                    piece = self.source.read_from(rank, weight.number)
                    buffer.tensor[start - buffer.start : stop - buffer.start] = piece


def _copy_own(buffer: GatherBuffer) -> None:
    gathered, stored = buffer.own()
    if len(stored):
        gathered.copy_(stored, non_blocking=True)
