"""The interface of a transport, and the transport that uses the backend's own collectives.

A transport does reduce-scatter and all-gather, with a few of them in flight. Its operations are
generators, which yield each time that they need another rank. So the caller decides how long to
wait, and can put an operation aside and resume it later.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import ClassVar

import torch
from torch import Tensor

from shardwise._comm.channel import Channel
from shardwise._comm.control import Wait
from shardwise._comm.group import Group
from shardwise._utils import torch_private
from shardwise._utils.devices import on_device

Waits = Iterator[Wait]
# Rank i's shard is `bounds[i]:bounds[i + 1]`. A `range` means that the shards are equal.
Bounds = Sequence[int]
# On a device, the staging memory that unfinished operations may hold as the next one begins.
MOST_STAGED_BYTES = 512 << 20


@dataclass
class FlatView:
    """Several 1-D tensors that are read and written as one flat tensor, without being joined.

    Part i covers `starts[i]:starts[i + 1]`.
    """

    parts: list[Tensor]
    starts: Sequence[int]
    # What a read gives. The parts themselves may be of another dtype.
    dtype: torch.dtype
    device: torch.device
    factor: float = 1.0
    # Whether the parts stay as they are until a transport is done with them.
    is_stable: bool = True
    # The ranges that `narrow` has cut, with their parts.
    known: dict[tuple[int, int], list[Tensor]] = field(default_factory=dict)

    @classmethod
    def of(cls, parts: list[Tensor], start: int = 0) -> "FlatView":
        starts = list(accumulate(map(Tensor.numel, parts), initial=start))
        return cls(parts, starts, parts[0].dtype, parts[0].device)

    def as_dtype(self, dtype: torch.dtype) -> "FlatView":
        if dtype == self.dtype:
            return self
        return replace(self, dtype=dtype)

    def narrow(self, start: int, stop: int) -> "FlatView":
        """Return a range, with its parts cut once and for all."""
        parts = self.known[start, stop] = self._cut(start, stop)
        starts = list(accumulate(map(Tensor.numel, parts), initial=start))
        return FlatView(parts, starts, self.dtype, self.device)

    def view(self, start: int, stop: int) -> Tensor | None:
        """Return the range without a copy, if it lies in one part that is fit to send."""
        first = bisect_right(self.starts, start) - 1
        if start == stop or stop > self.starts[first + 1] or self.factor != 1 or not self.is_stable:
            return None
        part = self._within(first, start, stop)
        return part if part.dtype == self.dtype and part.is_contiguous() else None

    def empty(self, start: int, stop: int) -> Tensor:
        return torch.empty(stop - start, dtype=self.dtype, device=self.device)

    def read(self, start: int, stop: int, buffer: Tensor | None = None) -> Tensor:
        """Return the range as a view or a copy. The caller must not write to it."""
        found = self.view(start, stop)
        return self.copy(start, stop, buffer) if found is None else found

    def join(self, start: int, stop: int) -> Tensor:
        """Do `read` in one call, for dense parts with no factor, and a range that is not empty."""
        flat: Tensor = torch_private.flatten_together(self._cut(start, stop))
        return flat if flat.dtype == self.dtype else flat.to(self.dtype)

    def copy(self, start: int, stop: int, buffer: Tensor | None = None) -> Tensor:
        """Copy the range into the start of `buffer`, or into a new tensor, and return that."""
        out = self.empty(start, stop) if buffer is None else buffer
        out = out if out.numel() == stop - start else out[: stop - start]
        parts = self._cut(start, stop)
        if len(parts) > 1 and out.device == self.device:
            torch.cat(parts, out=out)
        elif parts:
            out.copy_(torch.cat(parts) if len(parts) > 1 else parts[0])
        return out if self.factor == 1 else out.mul_(self.factor)

    def write(self, *segments: tuple[int, Tensor]) -> None:
        """Write each segment, which is an offset and the values from there on."""
        for start, values in segments:
            parts = self._cut(start, start + values.numel())
            if len(parts) == 1:
                parts[0].copy_(values)
            elif parts:
                is_alike = values.dtype == parts[0].dtype and values.device == self.device
                sizes = list(map(Tensor.numel, parts))
                values = values if is_alike else values.to(parts[0])
                torch.split_with_sizes_copy(values, sizes, out=parts)

    def _cut(self, start: int, stop: int) -> list[Tensor]:
        if start == stop:
            return []
        if (parts := self.known.get((start, stop))) is not None:
            return parts
        starts = self.starts
        first, last = bisect_right(starts, start) - 1, bisect_right(starts, stop - 1) - 1
        parts = self.parts[first : last + 1]
        parts[0] = self._within(first, start, stop)
        if first != last:
            parts[-1] = self._within(last, start, stop)
        return parts

    def _within(self, number: int, start: int, stop: int) -> Tensor:
        """Return what a part has of a range."""
        part, low, high = self.parts[number], self.starts[number], self.starts[number + 1]
        return part if start <= low and high <= stop else part[max(start - low, 0) : stop - low]


def wait_all(waits: Waits) -> None:
    """Drive a transport's operation to the point where it is launched, with no timeout."""
    for wait in waits:
        wait(None)


@dataclass
class ReduceOutput:
    """Where a reduce-scatter puts this rank's shard of the sum over the ranks."""

    out: Tensor
    # Of the additions.
    dtype: torch.dtype
    # Add to what `out` holds, and do not replace it.
    accumulates: bool = False
    on_complete: Callable[[], None] = lambda: None

    def deliver(self, offset: int, terms: Sequence[Tensor]) -> None:
        """Write the sum of `terms` to `out`, from `offset` on. Offsets come in rising order."""
        stop = offset + terms[0].numel()
        if stop == offset:
            return
        length = self.out.numel()
        target = self.out if stop - offset == length else self.out[offset:stop]
        if self.dtype != target.dtype and len(terms) > 1:
            terms = [_add_up(terms, torch.empty_like(target, dtype=self.dtype))]
        if self.accumulates:
            for term in terms:
                target.add_(term)
        elif terms[0] is not self.out:
            _add_up(terms, target)
        if stop == length:
            self.on_complete()


def _add_up(terms: Sequence[Tensor], out: Tensor) -> Tensor:
    # `add` would round to its inputs' dtype, however wide `out` is.
    started = 2 if len(terms) > 1 and terms[0].dtype == out.dtype else 1
    if started == 2:
        torch.add(terms[0], terms[1], out=out)
    else:
        out.copy_(terms[0])
    for term in terms[started:]:
        out.add_(term)
    return out


class Transport(ABC):
    """Moves buckets between the ranks of a group.

    Operations end in the order of their launch, at the latest in `drain`. All ranks launch the same
    operations in the same order, so no message needs a tag.
    """

    name: ClassVar[str]
    # Operations that may be unfinished when the next begins: enough to keep the link busy, while
    # each holds a staging buffer.
    IN_FLIGHT: ClassVar[int] = 2

    def __init__(self, group: Group) -> None:
        self.group = group
        self._in_flight: deque[tuple[Wait, Callable[[], None]]] = deque()

    @abstractmethod
    def reduce_scatter(self, source: FlatView, bounds: Bounds, total: ReduceOutput) -> Waits: ...

    @abstractmethod
    def all_gather(self, flat: FlatView, bounds: Bounds) -> Waits:
        """All-gather in place: this rank's shard goes out and the others' come in."""

    def expect_narrow_gradients(self) -> None:  # noqa: B027
        """Connect what it takes to send gradients narrower than they are summed. Collective."""

    def drain(self, leave: int = 0) -> Waits:
        """Finish the oldest operations, until at most `leave` are in flight."""
        while len(self._in_flight) > leave:
            wait, finish = self._in_flight.popleft()
            yield wait
            finish()

    def abandon(self) -> None:
        """Forget what is in flight after a failure, and mark the data channels as unusable."""
        self._in_flight.clear()
        self.group.abandon()


def split(full: Tensor, bounds: Bounds) -> dict[int, Tensor]:
    """Return views of the shards, by rank."""
    return dict(enumerate(full.split([stop - start for start, stop in pairwise(bounds)])))


def chunks(bounds: Bounds, width: int) -> Iterator[tuple[int, list[tuple[int, int]]]]:
    """Cut all shards into chunks of `width` elements. Yields the offset, and each rank's range."""
    shards = list(pairwise(bounds))
    for offset in range(0, max(stop - start for start, stop in shards), width):
        ranges = [
            (min(low + offset, high), min(low + offset + width, high)) for low, high in shards
        ]
        yield offset, ranges


class NativeTransport(Transport):
    """The backend's own collectives, one for each bucket: NCCL, and any backend but gloo.

    Staging tensors are short-lived, and the device's allocator reuses them.
    """

    name = "native"

    def __init__(self, group: Group, device: torch.device, is_one_host: bool) -> None:
        """Open the communicator, and use it once. Collective.

        NCCL allocates its buffers at the first use of each kind of collective, outside torch's
        allocator. At the peak of a backward pass there may be no room for them.
        """
        super().__init__(group)
        self._channel, self._device, self._is_one_host = group.data(device), device, is_one_host
        self._all_to_all_channel: Channel | None = None
        # The staging memory of the last few operations, the newest first.
        self._staged_bytes: deque[int] = deque(maxlen=self.IN_FLIGHT)
        if group.backend(device) == "nccl":
            with on_device(device):
                full, own = torch.zeros(group.size, device=device), torch.zeros(1, device=device)
                self._channel.reduce_scatter(own, full)(None)
                self._channel.all_gather(full, own)(None)
                self._channel.all_reduce(own, "sum")(None)

    def expect_narrow_gradients(self) -> None:
        if self._is_one_host:
            self._for_all_to_all()

    def _for_all_to_all(self) -> Channel:
        """Return the channel for all-to-alls. On NCCL it is a communicator with fewer buffers."""
        if self._all_to_all_channel is None:
            channel = self.group.data(self._device, "all-to-all")
            if channel is not self._channel:
                with on_device(self._device):
                    sent, received = torch.zeros(2, self.group.size, device=self._device)
                    channel.all_to_all(received, sent)(None)
            self._all_to_all_channel = channel
        return self._all_to_all_channel

    def _make_room(self) -> Waits:
        """Finish old operations, until those in flight are few and hold little memory."""
        return self.drain(bisect_right(list(accumulate(self._staged_bytes)), MOST_STAGED_BYTES))

    def _start(self, wait: Wait, finish: Callable[[], None], staged_bytes: int) -> None:
        self._in_flight.append((wait, finish))
        self._staged_bytes.appendleft(staged_bytes)

    def reduce_scatter(self, source: FlatView, bounds: Bounds, total: ReduceOutput) -> Waits:
        yield from self._make_room()
        start, stop = bounds[0], bounds[-1]
        is_direct = total.dtype == total.out.dtype and not total.accumulates
        received = None
        if not isinstance(bounds, range):
            sent = source.as_dtype(total.dtype).copy(start, stop)  # `reduce` overwrites its input
            shards = split(sent, bounds)
            own, wait = shards[self.group.rank], self._channel.reduce(shards)
        else:
            own = total.out if is_direct else torch.empty_like(total.out, dtype=total.dtype)
            # A backend adds in the dtype that it sends. An all-to-all lets narrow gradients travel
            # and be added wide; but between hosts it would send more than a ring of wide ones.
            if source.dtype != total.dtype and self._is_one_host:
                sent = source.read(start, stop)
                received = torch.empty_like(sent)
                wait = self._for_all_to_all().all_to_all(received, sent)
            else:
                sent = source.as_dtype(total.dtype).read(start, stop)
                wait = self._channel.reduce_scatter(own, sent)

        def finish(keep_alive: Tensor = sent) -> None:
            if received is not None:
                torch.sum(received.view(self.group.size, -1), 0, dtype=own.dtype, out=own)
            total.deliver(0, [own])

        self._start(wait, finish, sent.nbytes * (1 if received is None else 2))

    def all_reduce(self, own: Tensor, total: ReduceOutput) -> None:
        """Start to sum `own` in place over the ranks, and then deliver it to `total`.

        It is called as another operation ends, so it cannot wait. The caller drains.
        """
        wait = self._channel.all_reduce(own, "sum")
        self._start(wait, partial(total.deliver, 0, [own]), 0)

    def all_gather(self, flat: FlatView, bounds: Bounds) -> Waits:
        yield from self._make_room()
        start, stop = bounds[0], bounds[-1]
        low, high = bounds[self.group.rank], bounds[self.group.rank + 1]
        in_place = flat.view(start, stop)
        full = flat.empty(start, stop) if in_place is None else in_place
        if in_place is None and isinstance(bounds, range):
            own = flat.join(low, high)
        else:
            own = full[low - start : high - start]
            if in_place is None:
                flat.copy(low, high, own)
        if isinstance(bounds, range):
            wait = self._channel.all_gather(full, own)
        else:
            wait = self._channel.broadcast(split(full, bounds))

        def finish(keep_alive: Tensor = own) -> None:
            if in_place is None:
                flat.write((start, full))

        self._start(wait, finish, full.nbytes if in_place is None else 0)
