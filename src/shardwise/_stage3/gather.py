"""Gathering weights: by an all-gather that is planned or negotiated, or else by remote reads.

`LostWrites` later checks that a buffer still holds what was gathered.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.control import PeerError
from shardwise._comm.group import Group, named
from shardwise._comm.late_ranks import log_route
from shardwise._comm.plan import FORWARD, ROUNDINGS, Planner, Step
from shardwise._comm.router import Router, Transports
from shardwise._comm.sync import fingerprint, negotiate_gather, negotiate_plan
from shardwise._comm.topology import Partition, read_scheme
from shardwise._comm.transport import FlatView
from shardwise._stage3.weight import Weight, WeightShard
from shardwise._unshard.server import Request
from shardwise._unshard.source import ShardSource
from shardwise._utils import timeouts, torch_private
from shardwise._utils.devices import (
    CPU,
    Download,
    OnStream,
    as_real,
    as_words,
    current_stream,
    new_stream,
    on_device,
    wait_stream,
)


@dataclass(eq=False)
class GatherBuffer:
    """The memory that a gather fills: elements `start:stop` of a bucket, with these weights."""

    shard: WeightShard
    start: int
    stop: int
    weights: Sequence[Weight]
    # The weights' own, unless they travel rounded.
    dtype: torch.dtype
    tensor: Tensor = field(init=False)
    # A view of the buffer has outlasted the forward pass of its block.
    has_escaped: bool = False
    # While its block runs, a copy of this rank's part of the buffer, if the shard is offloaded.
    own_before: Tensor | None = None

    @classmethod
    def of(cls, weight: Weight) -> "GatherBuffer":
        """Describe a buffer for one weight. `allocate` gives it memory."""
        assert weight.shard is not None
        stop = weight.offset + weight.kind_in_shard[0].numel()
        return cls(weight.shard, weight.offset, stop, [weight], weight.shard.dtype)

    @property
    def is_rounded(self) -> bool:
        return self.dtype != self.shard.dtype

    def allocate(self, spare: list[Tensor] | None = None) -> "GatherBuffer":
        """Allocate `tensor`, or take one of the right size and type from `spare`."""
        kind = (self.stop - self.start, self.dtype, self.shard.device)
        for place, each in enumerate(spare or ()):
            if spare and (len(each), each.dtype, each.device) == kind:
                self.tensor = spare.pop(place)
                return self
        with torch_private.outside_inference_mode():
            self.tensor = torch.empty(kind[0], dtype=kind[1], device=kind[2])
        return self

    def own(self) -> tuple[Tensor, Tensor]:
        """Return this rank's part of the buffer, and the same elements of its shard."""
        shard = self.shard
        start = max(self.start, shard.start)
        flat, length = shard.flat, shard.flat.numel()
        count = max(min(self.stop, shard.start + length) - start, 0)
        here, there = start - self.start, start - shard.start
        return self.tensor[here : here + count], flat if count == length else flat[
            there : there + count
        ]

    def view(self, weight: Weight) -> Tensor:
        """Return a weight's place in the buffer. It is no torch view, which would hold a base."""
        return self.tensor.as_strided(*weight.kind_in_shard[:2], weight.offset - self.start).data


class Gatherer:
    """Gathers the weights of one store, on a side stream.

    Invariant: all ranks launch the same all-gathers in the same order, although each may need other
    blocks. An all-gather is launched only as a step of a plan that the ranks have agreed on, or at
    the sync point at which they agreed on it alone. A rank that needs it launches it in `start`,
    and any other in `join`.
    """

    def __init__(
        self,
        group: Group,
        shard_groups: Partition | None,
        transport: str,
        buffers_of: Callable[[Step], list[GatherBuffer]],
    ) -> None:
        """Register with the group. Collective. `buffers_of` returns what a request would fill."""
        self._group, self._shard_groups, self._transport = group, shard_groups, transport
        self._buffers_of = buffers_of
        # By number, what finds this rank's piece of a weight. Ranks may read after this has gone.
        self.pieces: dict[int, Callable[[], tuple[int, Tensor]]] = {}
        pieces = self.pieces
        self.source = ShardSource(group, "a sharded weight", lambda read: pieces[read.item]()[1])
        self.close = weakref.finalize(self, self.source.release)
        self.close.atexit = False
        self._transports: Transports = {}
        # By device. The stream is ours, so that copies from the host overlap the model's work.
        self._routers: dict[torch.device, tuple[Router, torch.Stream | None]] = {}
        self.in_flight: list[GatherBuffer] = []
        # Devices whose side stream has work that no other stream has waited for.
        self._busy: set[torch.device] = set()
        # Buffers that are gathered in the side stream's own memory, each with that memory.
        self._staged: list[tuple[GatherBuffer, Tensor]] = []
        self.planner = group.sync_state.planner if group.size > 1 else Planner()
        self.planner.gatherers[self.source.key] = self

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
                self._routers[device] = router, new_stream(device)
        return self._routers[device][0]

    def devices(self) -> list[torch.device]:
        return list(self._routers)

    def can_overlap(self, device: torch.device) -> bool:
        """Tell whether a prefetch pays. Through shared memory, the computing cores also copy."""
        return all(each.name != "shared_memory" for each in self.router(device).transports)

    def prefetches(self) -> bool:
        return any(map(self.can_overlap, self._routers))

    @contextmanager
    def _on_own_stream(self, device: torch.device) -> Iterator[Router]:
        router, stream = self._routers[device]
        try:
            with OnStream(stream):
                yield router
        except (KeyboardInterrupt, SystemExit) as interrupt:
            # The transport is half-way, so a save must not begin by launching the rest of the plan.
            if self._group.size > 1:
                self._group.control.unfinished.add(type(interrupt))
            raise

    def step(self, kind: int, number: int, rounding: torch.dtype | None = None) -> Step:
        return Step(self.source.key, kind, number, ROUNDINGS.index(rounding))

    def expect_pass(self, facts: object, after: int = 0) -> bool:
        """Announce a pass of the kind that `facts` tell. If True, the caller must `end_pass`."""
        key = fingerprint([self.source.key, facts])
        return self._group.size > 1 and self.planner.expect(key, after)

    def end_pass(self) -> None:
        """End the pass that `expect_pass` announced, unless a reduction has taken its place."""
        # A rank that has ended needs no gathers. This one hears of it when it next needs any.
        with suppress(PeerError):
            if not self.planner.is_reducing:
                self.planner.end()

    def enter_pass(self, kind: int) -> None:
        """Before a gather of that kind, agree on the pass's plan if that is due."""
        self._group.require_own_process()
        if (key := self.planner.take_entry()) is not None and dist.is_initialized():
            with named("Gathering weights"), self._unless_readable():
                negotiate_plan(self._group, key, self._timeout(kind))

    def _unless_readable(self) -> AbstractContextManager[None]:
        """A rank that has ended closes the channel. A remote read then works, or says why not."""
        return suppress(PeerError) if self.source.allows_remote_reads else nullcontext()

    def _timeout(self, kind: int) -> float | None:
        """Return how long to wait for a late rank before reading remotely, where that can be."""
        trains = (kind == FORWARD and torch.is_grad_enabled()) or torch_private.is_in_backward()
        limit = timeouts.LATE_RANK_IN_TRAINING if trains else timeouts.LATE_RANK
        return limit if self.source.allows_remote_reads else None

    def start(self, step: Step, buffers: list[GatherBuffer], is_prefetch: bool = False) -> bool:
        """Start to fill `buffers` with that weight or block, after `enter_pass`. `finish` waits.

        It is an all-gather if the plan has it, or if all ranks arrive in time to negotiate it, and
        otherwise a remote read. A prefetch is not worth a remote read, so it then does nothing and
        returns False.
        """
        can_read_remotely, is_started = self.source.allows_remote_reads, False
        with named("Gathering weights"), self._unless_readable():
            is_started = self._start_together(step, buffers, is_prefetch)
        if is_started or is_prefetch:
            return is_started
        if not can_read_remotely:
            raise RuntimeError("Another rank has dropped or closed this sharded model.")
        for buffer in buffers:
            self._read_remotely(buffer)
        return True

    def _start_together(self, step: Step, buffers: list[GatherBuffer], is_prefetch: bool) -> bool:
        """Launch the all-gather, if the other ranks launch it too."""
        planner = self.planner
        if self._group.size > 1 and not dist.is_initialized():  # which has ended the communicators
            return False
        if self._group.size == 1 or planner.take(step):
            self.all_gather(buffers)
            planner.send_ready()
            return True
        planner.has_strayed |= step.kind == FORWARD
        # To negotiate, this rank must first launch the rest of the plan.
        if self.source.allows_remote_reads and not planner.can_settle():
            if not is_prefetch:
                log_route(self._group, "reads a block remotely", "this pass's plan lacks it")
            return False
        if (sync_point := negotiate_gather(self._group, step, self._timeout(step.kind))) is None:
            return False
        if sync_point.is_aligned:
            self.all_gather(buffers)
        else:
            self._staged += zip(buffers, self._all_gather_apart(buffers), strict=True)
            self.in_flight += buffers
        return True

    def has_weights(self) -> bool:
        """Tell whether a rank may still request a gather.

        A closed store may await the collector.
        """
        return bool(self.pieces) and self.close.alive

    def can_join(self, step: Step) -> bool:
        return bool(self._buffers_of(step))

    def join(self, step: Step) -> None:
        """Send this rank's shards for another rank's gather, and discard what arrives."""
        kept = self._all_gather_apart(self._buffers_of(step))
        self._finish_on_own_streams()
        kept.clear()  # only now may its memory be used again

    def all_gather(self, buffers: list[GatherBuffer]) -> None:
        """Launch the all-gather of these buffers on the side stream. Collective."""
        for buffer in buffers:
            device = buffer.shard.device
            # Their memory may be that of a block which the current stream has yet to run.
            wait_stream(self._routers[device][1], current_stream(device))
            with self._on_own_stream(device) as router:
                self._launch(router, buffer)
            self.in_flight.append(buffer)

    def _all_gather_apart(self, buffers: list[GatherBuffer]) -> list[Tensor]:
        """Launch the all-gather into new memory of the side stream's, and return that. Collective.

        It waits only for the last change to the shards, and not for the current stream. That may be
        held in a collective of the model's own, by a rank that first needs this gather.
        """
        filled = []
        for buffer in buffers:
            with self._on_own_stream(buffer.shard.device) as router:
                if (changed := self.source.last_change) is not None and buffer.shard.device != CPU:
                    changed.wait()
                own = GatherBuffer(
                    buffer.shard, buffer.start, buffer.stop, buffer.weights, buffer.dtype
                )
                self._launch(router, own.allocate())
                filled.append(own.tensor)
        return filled

    def _launch(self, router: Router, buffer: GatherBuffer) -> None:
        bounds = buffer.shard.layout.bounds
        if (buffer.start, buffer.stop) != (bounds[0], bounds[-1]):
            bounds = [min(max(bound, buffer.start), buffer.stop) - buffer.start for bound in bounds]
        _copy_own(buffer)
        self._busy.add(buffer.shard.device)
        router.start_gather(FlatView.of([buffer.tensor]), bounds)

    def _finish_on_own_streams(self) -> None:
        for device in self._busy:
            with named("Gathering weights"), self._on_own_stream(device) as router:
                router.finish()

    def finish(self) -> None:
        """Make the current stream wait for all the gathers that are in flight."""
        self._finish_on_own_streams()
        while self._busy:
            self.wait_on_this_stream(self._busy.pop())
        while self._staged:
            buffer, filled = self._staged.pop()
            buffer.tensor.data.copy_(filled)
            if (stream := current_stream(filled.device)) is not None:
                filled.record_stream(stream)
        self.in_flight.clear()

    def wait_on_this_stream(self, device: torch.device) -> None:
        wait_stream(current_stream(device), self._routers[device][1])

    @torch.no_grad()
    def _read_remotely(self, buffer: GatherBuffer) -> None:
        router, bounds = self.router(buffer.shard.device), buffer.shard.layout.bounds
        _copy_own(buffer)
        for weight in buffer.weights:
            first, last = weight.offset, weight.offset + weight.kind_in_shard[0].numel()
            for position, rank in enumerate(router.holders):
                start, stop = max(bounds[position], first), min(bounds[position + 1], last)
                if start < stop and rank != self._group.rank:
                    piece = self.source.read_from(rank, Request(weight.number))
                    buffer.tensor[start - buffer.start : stop - buffer.start] = piece


def _copy_own(buffer: GatherBuffer) -> None:
    gathered, stored = buffer.own()
    if buffer.is_rounded and stored.device != gathered.device:
        # Otherwise the host might round an offloaded shard, before its update is home.
        stored = torch.empty_like(stored, device=gathered.device).copy_(stored, non_blocking=True)
    if stored.numel():
        gathered.copy_(stored, non_blocking=True)


class LostWrites:
    """Finds writes to a gathered block that torch did not count, and that never reach the shards.

    Each rank compares its own part with its shard, so all is covered. The verdict is made on the
    device. A step reads it only once it has arrived, and never waits.
    """

    def __init__(self) -> None:
        # By device: 0, or 1 more than the number of the first weight of a buffer that has changed.
        self._found: dict[torch.device, Tensor] = {}
        self._under_way: list[Download] = []
        self._known = 0

    def prepare(self, buffer: GatherBuffer) -> None:
        """Keep this rank's part before the block runs, so an offloaded shard is copied once."""
        if buffer.shard.flat.device != buffer.tensor.device:
            buffer.own_before = buffer.own()[0].clone()

    def check(self, buffer: GatherBuffer) -> None:
        """Compare a buffer with the shard, but for the weights whose value is in a full copy."""
        (now, stored), before, buffer.own_before = buffer.own(), buffer.own_before, None
        before = stored.to(now, non_blocking=True) if before is None else before
        pairs = [(now, before)]
        if any(weight.full_copy is not None for weight in buffer.weights):
            starts = (w.offset - buffer.shard.start for w in buffer.weights)
            spans = [
                slice(max(start, 0), max(start + weight.meta.numel(), 0))
                for start, weight in zip(starts, buffer.weights, strict=True)
                if weight.full_copy is None and weight.shard is buffer.shard
            ]
            pairs = [(now[span], before[span]) for span in spans]
        for pair in pairs:
            self._compare([as_words(as_real(each)) for each in pair], buffer)

    def _compare(self, pair: Sequence[Tensor], buffer: GatherBuffer) -> None:
        code, device = buffer.weights[0].number + 1, pair[0].device
        if not pair[0].is_cpu:
            if device not in self._found:
                with torch.inference_mode(False):
                    self._found[device] = torch.zeros((), dtype=torch.int64, device=device)
            self._found[device].masked_fill_(pair[0].ne(pair[1]).any(), code)
        elif not np.array_equal(np.from_dlpack(pair[0]), np.from_dlpack(pair[1])):
            self._known = code

    def take(self, waits: bool) -> int | None:
        """Return the number of a weight in a block that has changed, if that is known by now."""
        if waits or not self._under_way:
            self._under_way += map(Download, self._found.values())
            self._found.clear()
        if waits or all(each.has_arrived() for each in self._under_way):
            self._known = max([self._known, *(each() for each in self._under_way)])
            self._under_way.clear()
        known, self._known = self._known, 0
        return known - 1 if known else None


def lost_write_message(name: str) -> str:
    return (
        f"The script has written to {name}, or to another weight of its block, in a way that torch "
        "does not count: through numpy, a view's .data, or a view that was kept from a forward "
        "pass. At stage 3 that write is lost. Write through the parameter or its own .data, as in "
        "weight.data[0].zero_(), and restart from a checkpoint."
    )
