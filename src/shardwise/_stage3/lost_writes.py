"""Finding writes to a gathered block that torch did not count."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardwise._stage3.gather import GatherBuffer
from shardwise._utils.devices import Download, as_real, as_words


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
