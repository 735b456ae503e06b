"""CPU ranks on one host, each writing to a small ring of slots that the others read."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shardwise._comm import cpu
from shardwise._comm.channel import PeerError
from shardwise._comm.flat import FlatView
from shardwise._comm.group import Group
from shardwise._comm.transport import Bounds, ReduceOutput, Transport, Waits, chunks

# More would be no faster, since the same cores do the copying, and each takes two slots.
_IN_FLIGHT = 1
# A rank launches operation n only after it has finished n - IN_FLIGHT - 1, which every peer had
# launched, having itself finished n - 2 * IN_FLIGHT - 2. That slot is free with no word back.
_SLOTS = 2 * _IN_FLIGHT + 2
# The ring then stays in the cache, and fits beside data loaders in Docker's 64 MiB of /dev/shm.
_TOTAL_BYTES = 4 << 20
# Below this, a slot costs more in signals than in bytes.
_SMALLEST_SLOT_BYTES = 256 << 10


class SharedMemoryTransport(Transport):
    """A bucket crosses in chunks of one slot, with one copy in and one out."""

    name = "shared_memory"
    IN_FLIGHT = _IN_FLIGHT

    def __init__(self, group: Group) -> None:
        """Collective. Raises `cpu.Unavailable` on every rank, or on none."""
        super().__init__(group)
        slot_bytes = max(_TOTAL_BYTES // (_SLOTS * group.size), _SMALLEST_SLOT_BYTES)
        # A slot has a row for each peer.
        self._row_bytes = slot_bytes // (group.size - 1) // 64 * 64
        self._links = cpu.connect(group)
        nbytes = _SLOTS * group.size * (group.size - 1) * self._row_bytes
        self._memory = cpu.share_memory(group, self._links, nbytes)
        cpu.sync_over_local_sockets(group)
        self._peers = [peer for peer in range(group.size) if peer != group.rank]
        self._launched = 0
        self._rings: dict[torch.dtype, list[tuple[Tensor, ...]]] = {}

    def _next_slots(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """By the rank that writes."""
        if dtype not in self._rings:
            with torch.inference_mode(False):
                ring = torch.frombuffer(self._memory, dtype=dtype).view(_SLOTS, self.group.size, -1)
                self._rings[dtype] = [slots.unbind() for slots in ring]
        self._launched += 1
        return self._rings[dtype][self._launched % _SLOTS]

    def _publish(self, kind: str, bounds: Bounds, read_peers: Callable[[], None]) -> None:
        signature = f"{kind} {bounds[-1]:20}".encode()
        self._in_flight.append((self._links.exchange(signature, _require_equal), read_peers))

    def reduce_scatter(self, source: FlatView, bounds: Bounds, total: ReduceOutput) -> Waits:
        rank, width = self.group.rank, self._row_bytes // source.dtype.itemsize
        for offset, ranges in chunks(bounds, width):
            yield from self.drain(self.IN_FLIGHT)
            slots, terms = self._next_slots(source.dtype), [source.read(*ranges[rank])]
            for row, peer in enumerate(self._peers):
                source.copy(*ranges[peer], slots[rank][row * width :] if row else slots[rank])
                start = (rank - (rank > peer)) * width
                terms.append(slots[peer][start : start + terms[0].numel()])
            self._publish("reduce", bounds, partial(total.deliver, offset, terms))

    def all_gather(self, flat: FlatView, bounds: Bounds) -> Waits:
        for _, ranges in chunks(bounds, len(self._peers) * self._row_bytes // flat.dtype.itemsize):
            yield from self.drain(self.IN_FLIGHT)
            slots = self._next_slots(flat.dtype)
            flat.copy(*ranges[self.group.rank], slots[self.group.rank])
            theirs = ((*ranges[peer], slots[peer]) for peer in self._peers)
            segments = [(start, slot[: stop - start]) for start, stop, slot in theirs]
            self._publish("gather", bounds, partial(flat.write, *segments))

    def abandon(self) -> None:
        super().abandon()
        self._links.close()  # peers then fail at once, not at their timeout


def _require_equal(signatures: list[bytes]) -> None:
    if len(set(signatures)) > 1:
        raise PeerError("the ranks are in different operations")
