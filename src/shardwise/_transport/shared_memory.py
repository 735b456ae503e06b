"""CPU ranks on one host, each writing to a small ring of slots that the others read."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise._transport import host_links
from shardwise._transport.base import Deliver, Source, Transport, columns, combine
from shardwise._transport.group import Group, Numbers, Reduction, as_real

# A rank launches operation n only after it has finished n - IN_FLIGHT - 1, which every peer had
# launched, having itself finished n - 2 * IN_FLIGHT - 2. That slot is free with no word back.
_SLOTS = 2 * Transport.IN_FLIGHT + 2
_TOTAL_BYTES = 9 << 20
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
        self._bytes = np.frombuffer(self._links.memory, np.uint8).reshape(_SLOTS, group.size, -1)
        self._typed_rows: dict[torch.dtype, list[list[tuple[Tensor, ...]]]] = {}

    def _next_slot(self) -> int:
        self.drain(self.IN_FLIGHT)
        self._launched += 1
        return self._launched % _SLOTS

    def _rows(self, dtype: torch.dtype) -> list[list[tuple[Tensor, ...]]]:
        """By slot, by the rank that writes, by the rank that reads."""
        if dtype not in self._typed_rows:
            with torch.inference_mode(False):
                block = torch.frombuffer(self._links.memory, dtype=dtype)
                slots = block.view(_SLOTS, self.group.size, self.group.size, -1)
                self._typed_rows[dtype] = [[rows.unbind() for rows in slot] for slot in slots]
        return self._typed_rows[dtype]

    def _publish(self, kind: int, numel: int, read_peers: Callable[[], None]) -> None:
        signature = numel * 4 + kind
        self._links.announce(signature)

        def finish() -> None:
            self._links.expect(signature)
            read_peers()

        self._unfinished.append(finish)

    def reduce_scatter(self, source: Source, bounds: Sequence[int], deliver: Deliver) -> None:
        rank, width = self.group.rank, self._row_bytes // source.dtype.itemsize

        def cut(row: Tensor, length: int) -> Tensor:
            return row if length == width else row[:length]

        def read_peers(rows: list[tuple[Tensor, ...]], offset: int, own: Tensor) -> None:
            deliver(offset, [own, *(cut(rows[peer][rank], own.numel()) for peer in self._peers)])

        for offset, ranges in columns(bounds, width):
            rows = self._rows(source.dtype)[self._next_slot()]
            for owner, (start, stop) in enumerate(ranges):
                if owner == rank:
                    own = source.read(start, stop, cut(rows[rank][rank], stop - start))
                else:
                    source.copy(start, stop, cut(rows[rank][owner], stop - start))
            self._publish(_REDUCE, bounds[-1], partial(read_peers, rows, offset, own))

    def all_gather(self, flat: Tensor, bounds: Sequence[int]) -> None:
        # As bytes in numpy, whose slices cost a tenth of torch's.
        if not bounds[-1]:
            return
        data, size = as_real(flat).flatten().view(torch.uint8).numpy(), flat.itemsize

        def read_peers(slots: Any, ranges: list[tuple[int, int]]) -> None:
            for peer in self._peers:
                start, stop = ranges[peer]
                data[start:stop] = slots[peer, : stop - start]

        for _, ranges in columns([bound * size for bound in bounds], self._slot_bytes):
            slots = self._bytes[self._next_slot()]
            start, stop = ranges[self.group.rank]
            slots[self.group.rank, : stop - start] = data[start:stop]
            self._publish(_GATHER, bounds[-1], partial(read_peers, slots, ranges))

    def all_reduce(self, values: Numbers, reduction: Reduction) -> Numbers:
        result = np.empty(len(values))
        width = self._slot_bytes // result.itemsize

        def read_peers(rows: list[Numbers], start: int) -> None:
            result[start : start + width] = combine(rows, reduction)

        for start in range(0, len(values), width):
            part = values[start : start + width]
            rows = list(self._bytes[self._next_slot()].view(np.float64)[:, : len(part)])
            rows[self.group.rank][:] = part
            self._publish(_NUMBERS, len(values), partial(read_peers, rows, start))
        self.drain()
        return result

    def abandon(self) -> None:
        super().abandon()
        self._links.close()  # peers then fail at once, not at their timeout
