"""Shards of the gradients that lie in host memory, as with `offload_gradients`."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from shardwise._utils.devices import OnStream, current_stream, host_memory, new_stream, wait_stream

# Shards that may still hold device memory as the next one leaves.
_IN_FLIGHT = 1


class HostShards:
    """Flat shards in host memory, by bucket. Copies to the host run on a side stream.

    Invariant: a shard's device memory is freed only once the current stream has waited for its
    copy. So that memory is reused at once, however far the host runs ahead of the device.
    """

    def __init__(self, needed: Callable[[], int]) -> None:
        """`needed` returns the bytes to offload, for errors."""
        self.flats: dict[int, Tensor] = {}
        self._needed = needed
        self._streams: dict[torch.device, torch.Stream | None] = {}
        # Copies that are under way: the bucket's number, the source, and the event at the end.
        self._leaving: deque[tuple[int, Tensor, torch.Event]] = deque()

    def write(self, number: int, flat: Tensor) -> None:
        """Start to copy a shard to the host."""
        device, home = flat.device, self.flats.get(number)
        if home is None or home.dtype != flat.dtype:
            home = self.flats[number] = host_memory(flat, device, self._needed)
        if device not in self._streams:
            self._streams[device] = new_stream(device)
        wait_stream(side := self._streams[device], current_stream(device))
        with OnStream(side):
            home.copy_(flat, non_blocking=True)
        if side is not None:
            self._leaving.append((number, flat, side.record_event()))
            self.wait(_IN_FLIGHT)

    def read(self, number: int) -> Tensor:
        """Return a shard, which the current stream may then copy. The host may not read it yet."""
        if any(number == each for each, *_ in self._leaving):
            self.wait()
        return self.flats[number]

    def wait(self, leave: int = 0) -> None:
        """Have the current stream wait for all copies but the last `leave`."""
        while len(self._leaving) > leave:
            _, flat, copied = self._leaving.popleft()
            copied.wait(current_stream(flat.device))
