"""A Python object and its tensors as one stream of bytes, read from a device without a kernel."""

import pickle
from collections.abc import Iterator
from io import BytesIO
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._utils.devices import CPU


class Message(pickle.Pickler):
    """The object's pickle, and then each tensor's memory. Nothing is copied until `chunks`."""

    def __init__(self, value: Any) -> None:
        super().__init__(stream := BytesIO())
        self._parts: list[Tensor] = []
        self._tensor_bytes = 0
        self.dump(value)
        self._parts.insert(0, torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8))
        self.outline_bytes = len(self._parts[0])
        self.total_bytes = self.outline_bytes + self._tensor_bytes
        self.device = next((part.device for part in self._parts if not part.is_cpu), CPU)

    def persistent_id(self, value: Any) -> Any:
        if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided:
            return None
        start, memory = self._tensor_bytes, _memory_of(value.detach())
        self._parts.append(memory)
        self._tensor_bytes += len(memory)
        return start, tuple(value.shape), value.stride(), value.dtype

    def chunks(self, staging: Tensor) -> Iterator[Tensor]:
        """Yield the bytes by filling `staging` over and over.

        Copies from a device are only queued.
        """
        filled = 0
        for part in self._parts:
            while count := min(len(part), len(staging) - filled):
                staging[filled : filled + count].copy_(part[:count], non_blocking=True)
                part, filled = part[count:], filled + count
                if filled == len(staging):
                    yield staging
                    filled = 0
        if filled:
            yield staging[:filled]


class _Reader(pickle.Unpickler):
    """Unpickles a `Message`, and gives each tensor memory of its own."""

    def __init__(self, received: Tensor, outline_bytes: int) -> None:
        super().__init__(BytesIO(received[:outline_bytes].numpy().tobytes()))
        self._bytes = received[outline_bytes:]

    def persistent_load(self, saved: Any) -> Tensor:
        start, shape, strides, dtype = saved
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=CPU)
        memory = _memory_of(tensor)
        memory.copy_(self._bytes[start : start + len(memory)])
        return tensor


def open_message(received: Tensor, outline_bytes: int) -> Any:
    """Return the object in a received `Message`, with its tensors on the CPU."""
    return _Reader(received, outline_bytes).load()


def _memory_of(tensor: Tensor) -> Tensor:
    """Return a view of the bytes from the tensor's first element to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,)).view(torch.uint8)
