"""Many tensors, read, written and broadcast as one flat tensor without being joined into one."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._utils.devices import on_device
from shardwise._utils.subclasses import plain_parts

# Large enough to hide a collective's latency, and small beside any model worth sharding.
_BUFFER_BYTES = 4 << 20


@dataclass
class FlatView:
    """1-D `parts` laid end to end. Part i covers `starts[i]:starts[i + 1]`."""

    parts: list[Tensor]
    starts: Sequence[int]
    # What a read gives. The parts themselves may be of another dtype.
    dtype: torch.dtype
    device: torch.device
    factor: float = 1.0
    # Whether the parts stay as they are until a transport is done with them.
    is_stable: bool = True

    @classmethod
    def of(cls, parts: list[Tensor], start: int = 0) -> "FlatView":
        starts = list(accumulate(map(len, parts), initial=start))
        return cls(parts, starts, parts[0].dtype, parts[0].device)

    def view(self, start: int, stop: int) -> Tensor | None:
        """The range's own memory, if it is one tensor that is fit to send."""
        first = bisect_right(self.starts, start) - 1
        if start == stop or stop > self.starts[first + 1] or self.factor != 1 or not self.is_stable:
            return None
        part = self.parts[first][start - self.starts[first] : stop - self.starts[first]]
        return part if part.dtype == self.dtype and part.is_contiguous() else None

    def empty(self, start: int, stop: int) -> Tensor:
        return torch.empty(stop - start, dtype=self.dtype, device=self.device)

    def read(self, start: int, stop: int, buffer: Tensor | None = None) -> Tensor:
        """A view or a copy, so it must not be written."""
        found = self.view(start, stop)
        return self.copy(start, stop, buffer) if found is None else found

    def copy(self, start: int, stop: int, buffer: Tensor | None = None) -> Tensor:
        """Into the first elements of `buffer`, which it gives."""
        out = self.empty(start, stop) if buffer is None else buffer[: stop - start]
        parts = self._cut(start, stop)
        if len(parts) > 1 and out.device == self.device:
            torch.cat(parts, out=out)
        elif parts:
            out.copy_(torch.cat(parts) if len(parts) > 1 else parts[0])
        return out if self.factor == 1 else out.mul_(self.factor)

    def write(self, *segments: tuple[int, Tensor]) -> None:
        """Each is a start, and the values from there on."""
        for start, values in segments:
            parts = self._cut(start, start + values.numel())
            if len(parts) == 1:
                parts[0].copy_(values)
            elif parts:
                sizes = list(map(Tensor.numel, parts))
                torch.split_with_sizes_copy(values.to(parts[0]), sizes, out=parts)

    def _cut(self, start: int, stop: int) -> list[Tensor]:
        if start == stop:
            return []
        starts = self.starts
        first, last = bisect_right(starts, start) - 1, bisect_right(starts, stop - 1) - 1
        if first == last:
            return [self.parts[first][start - starts[first] : stop - starts[first]]]
        parts = self.parts[first : last + 1]
        parts[0], parts[-1] = parts[0][start - starts[first] :], parts[-1][: stop - starts[last]]
        return parts


def broadcast_tensors(group: Group, tensors: Sequence[Tensor], source: int) -> None:
    """Collective. Each travels from its own device. Autograd's version counters do not move."""
    tensors = [_without_repeats(part) for tensor in tensors for part in plain_parts(tensor)]
    for device in dict.fromkeys(tensor.device for tensor in tensors):
        local = [tensor for tensor in tensors if tensor.device == device]
        broadcast_bytes(group, local, sum(tensor.nbytes for tensor in local), source, device)


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be written to, but the part that it repeats can."""
    if all(tensor.stride()):
        return tensor
    return tensor.data[tuple(slice(None if stride else 1) for stride in tensor.stride())]


@torch.no_grad()
def broadcast_bytes(
    group: Group,
    tensors: Sequence[Tensor],
    total: int,
    source: int,
    through: torch.device,
    buffer_bytes: int = _BUFFER_BYTES,
) -> None:
    """Collective. A rank's `tensors` share a device, and hold `total` bytes; or it passes none."""
    if group.size == 1 or total == 0:
        return
    channel = group.blocking_channel(through)
    device = through if through.type == channel.device.type else channel.device
    packed = [tensor.data.contiguous() for tensor in tensors]
    # as_strided, because a contiguous tensor of one element may have any stride.
    parts = [each.as_strided((each.numel(),), (1,)).view(torch.uint8) for each in packed]
    flat = FlatView.of(parts) if parts else None
    buffer = torch.empty(min(total, buffer_bytes), dtype=torch.uint8, device=device)
    for start in range(0, total, len(buffer)):
        stop = min(start + len(buffer), total)
        in_place = flat.view(start, stop) if flat and flat.device == device else None
        data = buffer[: stop - start] if in_place is None else in_place
        if flat and in_place is None and group.rank == source:
            flat.copy(start, stop, data)
        with on_device(device):
            channel.broadcast({source: data})(None)
        if flat and in_place is None and group.rank != source:
            flat.write((start, data))
    for tensor, received in zip(tensors, packed, strict=True):
        if group.rank != source and not tensor.is_contiguous():
            tensor.data.copy_(received)
