"""State, masters and weights that live in host memory, and visit the device for their update.

One stream copies a chunk of buckets up into a ring of slots, the model's stream updates it, and a
third copies it down. The class's own `step` does the update, so the result is the resident one.
"""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from shardwise._optim.inner import InnerOptimizer
from shardwise._params.buckets import Bucket
from shardwise._params.options import Options
from shardwise._params.parameters import Parameters
from shardwise._stage3.store import stores_of
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU, host_memory, wait_for

# One slot fills while one is updated and one empties.
SLOTS = 3
# Elements of this rank's in a chunk: enough to hide a call's cost, and 200 MB a slot with Adam.
ACCELERATOR_CHUNK, _CPU_CHUNK = 1 << 24, 1 << 18
# As the device's allocator aligns, so that kernels take the same path.
_ALIGNMENT_BYTES = 512


class Offload:
    """Moves one optimizer's offloaded tensors to the device for their update, and back.

    Invariant: outside a step they are in host memory, where copies may still be in flight. So the
    host calls `wait` before it touches them.
    """

    def __init__(self, parameters: Parameters, inner: InnerOptimizer) -> None:
        self._parameters, self._inner = parameters, inner
        self._follow_options()
        self._streams: dict[torch.device, tuple[Any, Any]] = {}
        # During a step: each slot's memory, and the event after which it is free.
        self._ring: Iterator[tuple[Tensor, Any]] = iter(())

    def _follow_options(self) -> None:
        options = self._parameters.options
        self.holds_state, self._inner.is_offloaded = options.offload_optimizer, options.is_offloaded
        self.is_on = options.is_offloaded or options.offload_gradients

    @property
    def _device(self) -> torch.device:
        return self._parameters.device or CPU

    @property
    def state_device(self) -> torch.device:
        return CPU if self.holds_state else self._device

    def wait(self) -> None:
        """Wait for the device's copies, before the host reads or writes what is offloaded."""
        if self.is_on:
            wait_for(self._device)

    def chunks(self, numbers: list[int]) -> list[list[int]]:
        """Split these buckets into chunks that visit the device together."""
        limit = _CPU_CHUNK if self._device == CPU else ACCELERATOR_CHUNK
        chunks: list[list[int]] = [[]]
        filled = 0
        for number in numbers:
            size = self._parameters.buckets[number].stop - self._parameters.buckets[number].start
            if filled and size and filled + size > limit:
                chunks, filled = [*chunks, []], 0
            chunks[-1].append(number)
            filled += size
        return chunks

    @contextmanager
    def streaming(self, chunks: Sequence[list[int]]) -> Iterator[None]:
        """Set up the ring around a step.

        Later device work finds all copied back; the host goes on.
        """
        device, module = self._device, torch.get_device_module(self._device)
        if device not in self._streams:
            self._streams[device] = module.Stream(), module.Stream()
        size = max((sum(map(_padded, self._on_host(chunk))) for chunk in chunks), default=0)
        slots = [torch.empty(size, dtype=torch.uint8, device=device) for _ in chunks[:SLOTS]]
        self._ring, (up, down) = (
            cycle([(slot, module.Event()) for slot in slots]),
            self._streams[device],
        )
        up.wait_stream(module.current_stream(device))
        try:
            yield
        finally:
            module.current_stream(device).wait_stream(down)
            self._ring = iter(())

    @contextmanager
    def on_device(self, chunk: list[int]) -> Iterator[None]:
        """Keep these buckets' pieces and state on the device inside the block."""
        device, module = self._device, torch.get_device_module(self._device)
        (slot, is_free), (up, down) = next(self._ring), self._streams[device]
        buckets, main = self._buckets(chunk), module.current_stream(device)
        # By the id of each copy: it, and its home.
        visitors: dict[int, tuple[Tensor, Tensor]] = {}
        filled = 0

        def bring(home: Tensor) -> Tensor:
            nonlocal filled
            if type(home) is not Tensor or not home.is_cpu:  # such as a quantised tensor
                return home.to(device)
            memory = slot[filled : filled + home.nbytes].view(home.dtype)
            copy = memory.as_strided(home.shape, torch.empty_like(home, device="meta").stride())
            visitors[id(copy)], filled = (copy, home), filled + _padded(home)
            with module.stream(up):
                return copy.copy_(home, non_blocking=True)

        is_free.wait(up)
        self._move_state(buckets, bring)
        for bucket in buckets:
            bucket.move_offloaded(bring)
        main.wait_stream(up)
        made: list[Tensor] = []

        def send_home(copy: Tensor) -> Tensor:
            if type(copy) is not Tensor:
                return copy.to(CPU)
            if id(copy) not in visitors:  # the class has just made it
                made.append(copy)
            home = visitors[id(copy)][1] if id(copy) in visitors else self._new_home(copy)
            with module.stream(down):
                return home.copy_(copy, non_blocking=True)

        try:
            yield
        finally:
            down.wait_stream(main)
            for bucket in buckets:
                bucket.move_offloaded(send_home)
            self._move_state(buckets, send_home)
            is_free.record(down)
            if made:  # they are freed now, and the next chunk's must not pile up on them
                main.wait_stream(down)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Surround the class's own loader, which puts all the state where it finds the pieces."""
        pieces = {piece: piece.data for _, piece in self._inner.pieces()} if self.is_on else {}
        for piece in pieces:
            piece.data = piece.new_empty((), device=self.state_device).expand(piece.shape)
        try:
            yield
        finally:
            for piece, data in pieces.items():
                piece.data = data
        if not self.holds_state:
            return
        for group in self._inner.optimizer.param_groups:
            counts_on_device = group.get("fused") or group.get("capturable")
            for entry in (self._inner.optimizer.state.get(piece, {}) for piece in group["params"]):
                for key, value in entry.items():
                    is_scalar = isinstance(value, Tensor) and not value.dim()
                    if is_scalar and (key != "step" or counts_on_device):
                        entry[key] = value.to(self._device)
        if self._device != CPU:
            self._move_state(self._parameters.buckets, self.pinned)

    @torch.inference_mode(False)
    def switch(self, options: Options) -> None:
        """Move the state, the masters and the shards of the weights to where `options` keep them.

        The optimizer is then as if it had been built with those. Every copy has ended before it
        replaces its source, so a remote read finds the values in either.
        """
        parameters, before = self._parameters, self._parameters.options
        moves_weights = options.offload_parameters != before.offload_parameters
        stores = stores_of(parameters.params) if moves_weights else []
        own = set(parameters.weight_shards)
        if any(w.is_trained and w.shard not in own for s in stores for w in s.weights.values()):
            raise RuntimeError(
                "These weights were sharded together with another optimizer's, and cannot move "
                "without them. Move only the state, or shard the two models one by one."
            )
        wait_for(self._device)
        parameters.options = options

        def move(tensor: Tensor) -> Tensor:
            is_pinned = options.offload_optimizer and type(tensor) is Tensor
            place = CPU if options.offload_optimizer else self._device
            return self.pinned(tensor) if is_pinned else tensor.to(place)

        if options.offload_optimizer != before.offload_optimizer:
            self.holds_state = True
            self._move_state(parameters.buckets, move)
        for bucket in parameters.buckets:
            bucket.part_from_master()
        for store in stores:
            store.set_offload(options.offload_parameters)
        for bucket in parameters.buckets:
            bucket.follow_options(options, move)
        self._follow_options()

    def pinned(self, tensor: Tensor) -> Tensor:
        """Return a copy of a piece of the state in host memory."""
        return self._new_home(tensor).copy_(tensor) if type(tensor) is Tensor else tensor

    def _new_home(self, like: Tensor) -> Tensor:
        return host_memory(like, self._device, self._parameters.bytes_to_offload)

    def _buckets(self, chunk: list[int]) -> list[Bucket]:
        return [self._parameters.buckets[number] for number in chunk]

    def _on_host(self, chunk: list[int]) -> list[Tensor]:
        buckets = self._buckets(chunk)
        found = [tensor for bucket in buckets for tensor in bucket.offloaded()]
        values = torch_private.leaves([list(entry.values()) for entry in self._entries(buckets)])
        return found + [value for value in values if type(value) is Tensor and value.dim()]

    def _entries(self, buckets: Sequence[Bucket]) -> list[MutableMapping[str, Any]]:
        self._inner.keep_replaced_state()
        state, slots = self._parameters.state, (s for bucket in buckets for s in bucket.owned)
        return [state[s.param] for s in slots if s.param in state] if self.holds_state else []

    def _move_state(self, buckets: Sequence[Bucket], move: Callable[[Tensor], Tensor]) -> None:
        """Replace these buckets' state by what `move` returns. Scalars stay where they are."""
        for entry in self._entries(buckets):
            for key, value in entry.items():
                if any(
                    torch.is_tensor(each) and each.dim() for each in torch_private.leaves(value)
                ):
                    entry[key] = torch_private.map_tensors(
                        lambda t: move(t) if t.dim() else t, value
                    )


def _padded(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
