"""CPU ranks on one host, each writing to a small ring of slots that the others read."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shardwise._transport import host_links
from shardwise._transport.base import Deliver, Source, Transport, columns, combine
from shardwise._transport.group import Group, Numbers, Reduction

# A rank launches operation n only after it has finished n - IN_FLIGHT - 1, which every peer had
# launched, having itself finished n - 2 * IN_FLIGHT - 2. That slot is free with no word back.
_SLOTS = 2 * Transport.IN_FLIGHT + 2
_TOTAL_BYTES = 24 << 20
_SMALLEST_SLOT_BYTES = 256 << 10
_MOST_RANKS = 64
_REDUCE, _GATHER, _NUMBERS = range(3)


class SharedMemoryTransport(Transport):
    name = "shared_memory"

    def __init__(self, group: Group) -> None:
        """Collective. Raises `host_links.Unavailable` on every rank, or on none."""
        super().__init__(group)
        if group.size > _MOST_RANKS:
            raise host_links.Unavailable(f"there are more than {_MOST_RANKS} ranks")
        slot_bytes = max(_TOTAL_BYTES // (_SLOTS * group.size), _SMALLEST_SLOT_BYTES)
        self._row_bytes = slot_bytes // group.size // 64 * 64
        self._slot_bytes = self._row_bytes * group.size
        self._links = host_links.connect(group, _SLOTS * group.size * self._slot_bytes)
        self._peers = [peer for peer in range(group.size) if peer != group.rank]
        self._launched = 0
        self._typed_slots: dict[torch.dtype, list[list[Tensor]]] = {}

    def _next_slots(self, dtype: torch.dtype) -> list[Tensor]:
        """Every rank's slot for the next operation."""
        self.drain(self.IN_FLIGHT)
        if dtype not in self._typed_slots:
            with torch.inference_mode(False):
                block = torch.frombuffer(self._links.memory, dtype=dtype)
                self._typed_slots[dtype] = [
                    list(ring) for ring in block.view(_SLOTS, self.group.size, -1)
                ]
        self._launched += 1
        return self._typed_slots[dtype][self._launched % _SLOTS]

    def _publish(self, kind: int, numel: int, read_peers: Callable[[], None]) -> None:
        signature = numel * 4 + kind
        self._links.announce(signature)

        def finish() -> None:
            self._links.expect(signature)
            read_peers()

        self._unfinished.append(finish)

    def reduce_scatter(self, source: Source, bounds: Sequence[int], deliver: Deliver) -> None:
        rank, width = self.group.rank, self._row_bytes // source.dtype.itemsize

        def read_peers(slots: list[Tensor], offset: int, own: Tensor) -> None:
            row = slice(rank * width, rank * width + own.numel())
            deliver(offset, [own, *(slots[peer][row] for peer in self._peers)])

        for offset, ranges in columns(bounds, width):
            slots = self._next_slots(source.dtype)
            for owner, (start, stop) in enumerate(ranges):
                row = slots[rank][owner * width : owner * width + stop - start]
                if owner == rank:
                    own = source.read(start, stop, row)
                else:
                    source.copy(start, stop, row)
            self._publish(_REDUCE, bounds[-1], partial(read_peers, slots, offset, own))

    def all_gather(self, flat: Tensor, bounds: Sequence[int]) -> None:
        def read_peers(slots: list[Tensor], ranges: list[tuple[int, int]]) -> None:
            for peer in self._peers:
                start, stop = ranges[peer]
                flat[start:stop].copy_(slots[peer][: stop - start])

        for _, ranges in columns(bounds, self._row_bytes // flat.itemsize):
            slots = self._next_slots(flat.dtype)
            start, stop = ranges[self.group.rank]
            slots[self.group.rank][: stop - start].copy_(flat[start:stop])
            self._publish(_GATHER, bounds[-1], partial(read_peers, slots, ranges))

    def all_reduce(self, values: Numbers, reduction: Reduction) -> Numbers:
        result = np.empty(len(values))
        width = self._slot_bytes // result.itemsize

        def read_peers(rows: list[Numbers], start: int) -> None:
            result[start : start + width] = combine(rows, reduction)

        for start in range(0, len(values), width):
            part = values[start : start + width]
            rows = [slot.numpy()[: len(part)] for slot in self._next_slots(torch.float64)]
            rows[self.group.rank][:] = part
            self._publish(_NUMBERS, len(values), partial(read_peers, rows, start))
        self.drain()
        return result

    def abandon(self) -> None:
        super().abandon()
        self._links.close()  # peers then fail at once, not at their timeout
