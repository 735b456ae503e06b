"""The memory behind a layout: parameters become views of flat buckets, so gathers run in place."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from shardwise._layout import BucketLayout, Entry, Piece, flat_layout, whole_layout
from shardwise._options import SIXTEEN_BIT, Options
from shardwise._sync import fingerprint
from shardwise._validation import memory_order

# Elements compared at a time, which bounds the temporaries.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 17, 1 << 23


class Slot:
    """A parameter's place in its bucket. Its elements lie there in its own memory order."""

    def __init__(
        self, index: int, param: Tensor, offset: int, piece: Piece | None, sliced: bool
    ) -> None:
        self.index, self.param, self.offset, self.piece = index, param, offset, piece
        self.shape, self.numel, self.order = param.shape, param.numel(), memory_order(param)
        self._is_permuted = self.order != tuple(range(len(self.shape)))
        self._is_vector = len(self.shape) == 1
        self.whole = not sliced or self.numel == 0 or not self.shape
        is_entire = piece is not None and piece.stop - piece.start == self.numel
        self._is_own_piece = is_entire and (self._is_vector or self.whole) and not self._is_permuted

    def flatten(self, tensor: Tensor) -> Tensor:
        """A view, if `tensor` is laid out like the parameter."""
        if self._is_vector:
            return tensor
        return (tensor.permute(self.order) if self._is_permuted else tensor).reshape(-1)

    def unflatten(self, flat: Tensor) -> Tensor:
        if not self._is_permuted:
            return flat.view(self.shape)
        inverse = sorted(range(len(self.order)), key=self.order.__getitem__)
        return flat.view([self.shape[dim] for dim in self.order]).permute(inverse)

    def cut(self, tensor: Tensor) -> Tensor:
        """This rank's piece of a full tensor, densely laid out as fused kernels need it."""
        assert self.piece is not None
        if self._is_own_piece:
            return tensor.contiguous()
        flat = self.flatten(tensor)
        if self.whole:
            return self.unflatten(flat.contiguous())
        return flat[self.piece.start : self.piece.stop].contiguous()

    def within(self, shard: Tensor) -> Tensor:
        """This rank's piece, in a tensor laid out like its shard of the bucket."""
        assert self.piece is not None
        flat = shard[self.piece.offset : self.piece.offset + self.piece.stop - self.piece.start]
        return self.unflatten(flat) if self.whole else flat


class Bucket:
    def __init__(
        self,
        layout: BucketLayout,
        params: Sequence[Tensor],
        position: int,
        options: Options,
    ) -> None:
        self.layout, self._options = layout, options
        self.own = slice(layout.bounds[position], layout.bounds[position + 1])
        pieces = {piece.index: piece for piece in layout.pieces(position)}
        sliced = layout.owners is None
        self.slots = [
            Slot(entry.index, params[entry.index], offset, pieces.get(entry.index), sliced)
            for entry, offset in zip(layout.entries, layout.offsets, strict=True)
        ]
        self.owned = [slot for slot in self.slots if slot.piece is not None]
        self.indices = np.array([slot.index for slot in self.slots])
        self.owned_indices = np.array([slot.index for slot in self.owned], dtype=np.intp)
        ends = [0, *(slot.offset + slot.numel for slot in self.slots)]
        self.is_packed_vectors = ends[:-1] == list(layout.offsets) and all(
            len(slot.shape) == 1 and slot.numel for slot in self.slots
        )
        self.master: Tensor | None = None
        self.bind()

    def bind(self) -> None:
        """Take the parameters' present values into new memory.

        New, because the user may have kept the old tensor of a parameter whose `.data` they set.
        """
        first = self.slots[0].param
        self.dtype, self.device = first.dtype, first.device
        if self._can_adopt(first):
            self.flat = self.slots[0].flatten(first.data)
        else:
            self.flat = torch.zeros(self.layout.numel, dtype=self.dtype, device=self.device)
            for slot in self.slots:
                self._move_in(slot)

        wire = self._options.gather_dtype
        is_rounded = wire and self.dtype.is_floating_point and wire.itemsize < self.dtype.itemsize
        self.gather_dtype = wire if wire and is_rounded else self.dtype
        is_widened = self._options.master_weights and self.dtype in SIXTEEN_BIT
        self.update_dtype = torch.float32 if is_widened else self.dtype
        shard = self.flat[self.own]
        if is_widened or is_rounded:
            known = shard if self.master is None else self.master
            shard = self.master = known.to(self.device, self.update_dtype, copy=True)
        else:
            self.master = None
        # What the inner optimizer updates, one for each of `owned`.
        self.weights = [slot.within(shard) for slot in self.owned]

    def _can_adopt(self, param: Tensor) -> bool:
        if len(self.slots) > 1 or self.layout.numel != param.numel():
            return False
        if not param.permute(self.slots[0].order).is_contiguous():
            return False
        # Spawned ranks inherit one copy of a CPU model, in shared memory.
        return len(self.layout.bounds) == 2 or not (param.is_cpu and param.is_shared())

    def _move_in(self, slot: Slot) -> None:
        if slot.numel == 0:
            return
        # A storage of its own keeps torch.save and safetensors from seeing the whole bucket.
        start, size = slot.offset * self.dtype.itemsize, slot.numel * self.dtype.itemsize
        storage = self.flat.untyped_storage()[start : start + size]
        view = slot.unflatten(self.flat.new_empty(0).set_(storage, 0, (slot.numel,), (1,)))
        view.copy_(slot.param.data)
        slot.param.data = view

    def absorb_outside_writes(self) -> None:
        """A weight that its master does not round to was written by the user, and wins."""
        if self.master is not None:
            self._absorb_into(self.master)

    def current_master(self) -> Tensor | None:
        """As the next step would find it. The master stays, since a write may yet be undone."""
        if self.master is None:
            return None
        if all(rounded.eq(live).all() for _, rounded, live in self._chunks(self.master)):
            return self.master
        return self._absorb_into(self.master.clone())

    def _chunks(self, master: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        size = _CPU_CHUNK if master.is_cpu else _ACCELERATOR_CHUNK
        for exact, live in zip(master.split(size), self.flat[self.own].split(size), strict=True):
            yield exact, exact.to(self.gather_dtype), live

    def _absorb_into(self, master: Tensor) -> Tensor:
        for exact, rounded, live in self._chunks(master):
            # On a GPU the test would cost more than it saves: it waits for the device.
            if not (exact.is_cpu and rounded.dtype == live.dtype and _same_bits(rounded, live)):
                torch.where(rounded == live, exact, live.to(exact.dtype), out=exact)
        return master


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return bool(np.array_equal(first.view(torch.int16).numpy(), second.view(torch.int16).numpy()))


class Buffers:
    """Parameters are known by index, and get a place once they train. Places never change."""

    def __init__(self, position: int, ranks: int, sliced: bool, options: Options) -> None:
        self.params: list[Tensor] = []
        self.index_of: dict[int, int] = {}
        self.buckets: list[Bucket] = []
        self.slots: dict[int, Slot] = {}
        self.bucket_of: dict[int, int] = {}
        # Equal on ranks whose layouts are.
        self.signature = 0
        # Counts the times that any bucket's `weights` were replaced.
        self.generation = 0
        self._position, self._ranks, self._options = position, ranks, options
        self._sliced = sliced and ranks > 1
        self._loads = [0] * ranks
        self._placed: list[Tensor] = []
        self._addresses: list[int] = []

    def register(self, params: Iterable[Tensor]) -> None:
        for param in params:
            self.index_of[id(param)] = len(self.params)
            self.params.append(param)

    def index(self, param: Tensor) -> int:
        if id(param) not in self.index_of:
            raise ValueError("That tensor is not one of this optimizer's parameters.")
        return self.index_of[id(param)]

    def cap_bytes(self, device: torch.device) -> float:
        return self._options.bucket_bytes(device)

    def update_dtype(self, index: int) -> torch.dtype:
        number = self.bucket_of.get(index)
        return self.params[index].dtype if number is None else self.buckets[number].update_dtype

    @torch.inference_mode(False)
    def place(self, indices: Iterable[int]) -> None:
        """Every rank must place the same parameters together."""
        new = sorted(set(indices) - self.slots.keys())
        if not new:
            return
        # Biases and norms sit between all the layers. Kept apart, they hold up no large bucket.
        new.sort(key=lambda index: self.params[index].dim() > 1)
        entries = [
            Entry(index, param.numel(), param.itemsize, param.dtype)
            for index, param in ((index, self.params[index]) for index in new)
        ]
        # One rank sends nothing, so each tensor stays where it is.
        cap = self.cap_bytes(self.params[new[0]].device) if self._ranks > 1 else -1
        if self._sliced:
            layouts = flat_layout(entries, self._ranks, cap)
        else:
            layouts = whole_layout(entries, self._loads, cap)
        for layout in layouts:
            bucket = Bucket(layout, self.params, self._position, self._options)
            for slot in bucket.slots:
                self.slots[slot.index], self.bucket_of[slot.index] = slot, len(self.buckets)
                self._placed.append(slot.param)
                self._addresses.append(slot.param.data_ptr())
            self.buckets.append(bucket)
        self.signature = fingerprint(f"{self.signature} {entries}")
        self.generation += 1

    @torch.inference_mode(False)
    def follow_parameters(self, types_only: bool = False) -> None:
        """Catch up with `model.to(...)` and with assignments to `.data`.

        Outside an update only a change of type counts: a swap of `.data` may yet be undone.
        """
        addresses = list(map(Tensor.data_ptr, self._placed))
        if addresses == self._addresses:
            return
        stop = 0
        for bucket in self.buckets:
            start, stop = stop, stop + len(bucket.slots)
            if addresses[start:stop] == self._addresses[start:stop]:
                continue
            kind = _common_type(bucket)
            if kind != (bucket.dtype, bucket.device):
                self.signature = fingerprint(f"{self.signature} {kind[0]} {kind[1].type}")
            elif types_only:
                continue
            bucket.bind()
            self._addresses[start:stop] = [slot.param.data_ptr() for slot in bucket.slots]
            self.generation += 1


def _common_type(bucket: Bucket) -> tuple[torch.dtype, torch.device]:
    kinds = {(slot.param.dtype, slot.param.device) for slot in bucket.slots}
    if len(kinds) > 1 or any(slot.param.shape != slot.shape for slot in bucket.slots):
        raise RuntimeError(
            "Since the optimizer was built, a parameter changed its shape, or only some changed "
            "their dtype or device. Resize or convert the model first, then build the optimizer."
        )
    return kinds.pop()
