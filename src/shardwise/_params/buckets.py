"""A layout, bound to the parameters' memory.

Parameters stay where the user put them, and a bucket only *views* them as one flat range. So
whatever relies on their storage goes on working: cuDNN's flat weights, CUDA IPC, CUDA graphs, and
serialisers. At stage 3 a bucket has only this rank's shard of that range.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise, repeat
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise._comm.router import Router
from shardwise._comm.transport import FlatView
from shardwise._params.distribution import Distribution
from shardwise._params.layout import BucketLayout, Piece
from shardwise._params.options import SIXTEEN_BIT, Options
from shardwise._stage3.parameter import is_sharded
from shardwise._stage3.store import store_of
from shardwise._stage3.weight import WeightShard
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU, host_memory
from shardwise._utils.dtensors import local_of
from shardwise._utils.strides import memory_order

# Elements compared at a time. Temporaries stay in a CPU's cache, and small beside a GPU's memory.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 17, 1 << 25
# On a CPU, a call for each tensor costs more than an extra pass over tensors smaller than this.
SMALL_TENSOR = 1 << 13


class Slot:
    """A parameter's place in its bucket. Its elements lie there in its own memory order.

    Of a DTensor, the slot holds the local tensor, and has that one's shape.
    """

    def __init__(
        self,
        index: int,
        param: Tensor,
        offset: int,
        piece: Piece | None,
        sliced: bool,
        distribution: Distribution | None = None,
    ) -> None:
        self.index, self.param, self.offset, self.piece = index, param, offset, piece
        self.distribution, local = distribution, param if distribution is None else local_of(param)
        self.shape, self.numel, self.order = local.shape, local.numel(), memory_order(local)
        self.is_permuted = self.order != tuple(range(len(self.shape)))
        self.is_vector = len(self.shape) == 1
        # Whether its piece has the parameter's shape, and is not a flat slice.
        self.whole = not sliced or self.numel == 0 or not self.shape
        # Whether its update gathers the DTensor over its mesh. The state is then the global one.
        self.is_gathered = not sliced and distribution is not None and distribution.layout.count > 1

    @property
    def local(self) -> Tensor:
        """The tensor that has the parameter's memory on this rank."""
        return self.param if self.distribution is None else local_of(self.param)

    def cut_global(self, tensor: Tensor) -> Tensor:
        """Do `cut` for a tensor of the parameter's shape, which for a DTensor is the global one."""
        found = self.distribution
        return self.cut(tensor if found is None else found.layout.cut(tensor))

    def flatten(self, tensor: Tensor) -> Tensor:
        """Flatten a full tensor in the parameter's memory order.

        It is a view if the layouts match.
        """
        if self.is_vector:
            return tensor
        return (tensor.permute(self.order) if self.is_permuted else tensor).reshape(-1)

    def unflatten(self, flat: Tensor) -> Tensor:
        if not self.is_permuted:
            return flat.view(self.shape)
        inverse = sorted(range(len(self.order)), key=self.order.__getitem__)
        return flat.view([self.shape[dim] for dim in self.order]).permute(inverse)

    def cut(self, tensor: Tensor) -> Tensor:
        """Return this rank's piece of a full tensor, densely laid out as fused kernels need it."""
        assert self.piece is not None
        if not self.whole:
            return self.flatten(tensor)[self.piece.start : self.piece.stop].contiguous()
        if self.is_permuted:
            return self.unflatten(self.flatten(tensor).contiguous())
        return tensor.contiguous()

    def within(self, shard: Tensor) -> Tensor:
        """Return this rank's piece, as a view of a tensor that is laid out like its shard."""
        assert self.piece is not None
        flat = shard[self.piece.offset : self.piece.offset + self.piece.stop - self.piece.start]
        return self.unflatten(flat) if self.whole else flat


class Bucket:
    """Parameters that travel together, with this rank's pieces of them and their fp32 master.

    Invariant: after a step, each weight is its master rounded. So a weight that differs from that
    was written by the script, and replaces its master before the next update. At stage 3 the master
    also serves as the shard of the weights, for as long as neither is written; see `WeightShard`.
    """

    def __init__(
        self,
        layout: BucketLayout,
        params: Sequence[Tensor],
        distributions: Mapping[int, Distribution],
        router: Router,
        options: Options,
        shard: WeightShard | None,
        needed: Callable[[], int],
        is_ignored: bool = False,
    ) -> None:
        """`distributions` has those of DTensors, by id. `shard` holds the weights at stage 3.

        `needed` returns the bytes to offload, for errors.
        """
        self.shard, self._needed, self.router = shard, needed, router
        # It holds one parameter that is this rank's own, whole. Nothing of it travels.
        self.is_ignored = is_ignored
        self.bounds, self.layout, self._options = layout.bounds, layout, options
        # This rank's shard.
        position = 0 if is_ignored else router.position
        self.start, self.stop = layout.bounds[position], layout.bounds[position + 1]
        # Unlike this rank's own size, it is the same on all ranks.
        loads = () if is_ignored else (spec.load for spec in layout.specs)
        self.mean_shard = sum(loads) / (len(layout.bounds) - 1)
        pieces = {piece.index: piece for piece in layout.pieces(position)}
        sliced = layout.owners is None
        self.slots: list[Slot] = []
        for spec, offset in zip(layout.specs, layout.offsets, strict=True):
            param, piece = params[spec.index], pieces.get(spec.index)
            distribution = distributions.get(id(param))
            self.slots.append(Slot(spec.index, param, offset, piece, sliced, distribution))
        self.owned = [slot for slot in self.slots if slot.piece is not None]
        self.indices = [slot.index for slot in self.slots]
        # The padding after each slot.
        ends = [*layout.offsets[1:], layout.numel]
        self._gaps = [end - s.offset - s.numel for s, end in zip(self.slots, ends, strict=True)]
        sizes = [
            [s.numel, gap][: 2 if gap else 1] for s, gap in zip(self.slots, self._gaps, strict=True)
        ]
        self._starts = list(accumulate((size for pair in sizes for size in pair), initial=0))
        # The pieces that are not empty; and the lengths into which they and the gaps cut the shard.
        spans = {
            s.index: (s.piece.offset, s.piece.stop - s.piece.start) for s in self.owned if s.piece
        }
        self.filled = {index: offset for index, (offset, length) in spans.items() if length}
        cuts = sorted(
            {0, self.stop - self.start, *(x for at, n in spans.values() for x in (at, at + n))}
        )
        self._lengths = [high - low for low, high in pairwise(cuts)]
        self._places = [bisect_left(cuts, offset) for offset in self.filled.values()]
        self.has_flat_pieces = not any(slot.whole for slot in self.owned)
        self.master: Tensor | None = None
        # With `offload_parameters`, the shard's copy on the device, during its update.
        self._visitor: Tensor | None = None
        self.bind()

    def bind(self) -> None:
        """Follow the parameters' present memory, dtype and device."""
        first = self.slots[0].param
        self.dtype, self.device = first.dtype, first.device
        # Padding is only ever written with zeros.
        self._zeros = torch.zeros(max(1, *self._gaps), dtype=self.dtype, device=self.device)
        self._padding = [
            (place + 1, self._zeros[:gap]) for place, gap in enumerate(self._gaps) if gap
        ][::-1]
        is_cheap = self.device != CPU or self.layout.numel < SMALL_TENSOR * len(self.slots)
        self._packs = is_cheap and not any(slot.is_permuted for slot in self.slots)
        if self.shard is None:
            for slot in self.slots:
                if not slot.local.permute(slot.order).is_contiguous():
                    slot.local.data = slot.unflatten(slot.flatten(slot.local.data).contiguous())
            self.weights = self.flat_view([slot.local.data for slot in self.slots], self.dtype)
            self._own = self.weights.narrow(self.start, self.stop)

        wire = None if self.is_ignored else self._options.gather_dtype
        is_rounded = wire and self.dtype.is_floating_point and wire.itemsize < self.dtype.itemsize
        # The dtype in which the weights travel.
        self.wire_dtype = wire if wire and is_rounded else self.dtype
        is_widened = self._options.master_weights and self.dtype in SIXTEEN_BIT
        self.update_dtype = torch.float32 if is_widened else self.dtype
        if is_widened or is_rounded:
            known = self.own.read(self.start, self.stop) if self.master is None else self.master
            like = torch.empty_like(known, dtype=self.update_dtype, device="meta")
            if self._options.offload_optimizer:
                self.master = host_memory(like, self.device, self._needed)
            else:
                self.master = torch.empty_like(like, device=self.device)
            self.master.copy_(known)
        else:
            self.master = None
        # What the inner optimizer updates, one for each of `owned`.
        self.pieces = self._cut_pieces()
        if self.shard is not None and self.master is not None and not self._options.is_offloaded:
            store_of(first).use_master(self.shard, self.master)

    def _cut_pieces(self) -> list[Tensor]:
        # Not torch views, which would keep their base alive after they have been moved.
        if self.master is None:
            return [self.own_weight(slot).data for slot in self.owned]
        return [slot.within(self.master).data for slot in self.owned]

    def flat_pieces(self, shard: Tensor) -> list[Tensor]:
        """Return flat views of the `filled` pieces of a tensor that is laid out like the shard."""
        if len(self._lengths) <= 1:
            return [shard.detach() for _ in self._places]
        return list(map(shard.split_with_sizes(self._lengths).__getitem__, self._places))

    @property
    def own(self) -> FlatView:
        """This rank's shard of the weights."""
        if self.shard is None:
            return self._own
        return FlatView.of(
            [self.shard.flat if self._visitor is None else self._visitor], self.start
        )

    def own_weight(self, slot: Slot) -> Tensor:
        """Return this rank's piece of a weight, as a view."""
        return slot.cut(slot.local.data) if self.shard is None else slot.within(self.own.parts[0])

    @property
    def gathered(self) -> FlatView:
        """The weights as they travel, below stage 3."""
        return self.weights.as_dtype(self.wire_dtype)

    def empty(self) -> Tensor:
        return torch.empty(self.layout.numel, dtype=self.dtype, device=self.device)

    def offloaded(self) -> list[Tensor]:
        """Return those of its master and its shard of the weights that live in host memory."""
        found: list[Tensor] = []
        if self.master is not None and self._options.offload_optimizer:
            found.append(self.master)
        if self.shard is not None and self._options.offload_parameters:
            found.append(self.own.parts[0])
        return found

    def move_offloaded(self, move: Callable[[Tensor], Tensor]) -> None:
        """Replace each of `offloaded` by what `move` returns. The pieces stay the same objects."""
        if not (tensors := self.offloaded()):
            return
        for tensor in tensors:
            if tensor is self.master:
                self.master = move(tensor)
            else:
                visitor = move(tensor)
                self._visitor = visitor if self._visitor is None else None
        self._move_pieces()

    def _move_pieces(self) -> None:
        for piece, moved in zip(self.pieces, self._cut_pieces(), strict=True):
            piece.data = moved

    def part_from_master(self) -> None:
        """Stop serving the weights from the master, as one of them is to leave the device."""
        if self.shard is not None:
            self.before_master_write()
            self.shard.master = None

    def follow_options(self, options: Options, move: Callable[[Tensor], Tensor]) -> None:
        """Take on other options of offload, after `part_from_master`. `move` places the master."""
        if self.master is not None and options.offload_optimizer != self._options.offload_optimizer:
            self.master = move(self.master)
        self._options = options
        self._move_pieces()
        if self.shard is not None and not options.is_offloaded:
            self.shard.master = self.master
            self.before_master_write()  # they are joined again before a pass, unless written since

    def flat_view(self, tensors: Sequence[Tensor | None], dtype: torch.dtype) -> FlatView:
        """Return one tensor for each slot as the bucket's flat range. None reads as zeros."""
        parts = [
            self._zeros[:1].expand(slot.numel) if tensor is None else slot.flatten(tensor)
            for slot, tensor in zip(self.slots, tensors, strict=True)
        ]
        return FlatView(self._padded(parts), self._starts, dtype, self.device)

    def pack(self, tensors: Sequence[Tensor | None], dtype: torch.dtype) -> FlatView:
        """Do `flat_view` for tensors that are only read. Where calls cost most, one joins them."""
        parts: list[Any] = list(tensors)
        if not self._packs or any(map(is_, parts, repeat(None))):
            return self.flat_view(tensors, dtype)
        flat = torch_private.flatten_together(self._padded(parts))
        return FlatView([flat], (0, self._starts[-1]), dtype, self.device)

    def _padded(self, parts: list[Tensor]) -> list[Tensor]:
        for place, padding in self._padding:
            parts.insert(place, padding)
        return parts

    @property
    def _is_master_the_shard(self) -> bool:
        return self.shard is not None and self.shard.flat is self.master

    def before_master_write(self) -> None:
        """Keep the weights as they are, before anything but a step writes to the master."""
        if self.shard is not None and is_sharded(param := self.slots[0].param):
            store_of(param).separate_from_master(self.shard)

    def absorb_outside_writes(self) -> None:
        """Replace the master wherever the script has written to the weight.

        Comparing values also catches writes through `.data`, which no version counter sees.
        """
        if self.master is not None and not self._is_master_the_shard:
            self._absorb_into(self.master)

    def current_master(self) -> Tensor | None:
        """Return the master as the next step would find it. It stays, as a write may be undone."""
        if self.master is None or self._is_master_the_shard:
            return self.master
        if all(rounded.eq(live).all() for _, rounded, live in self._chunks(self.master)):
            return self.master
        return self._absorb_into(self.master.clone())

    def _chunks(self, master: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        size, own = _CPU_CHUNK if master.is_cpu else _ACCELERATOR_CHUNK, self.own
        is_one = self.stop - self.start <= size
        for start in range(self.start, self.stop, size):
            stop = min(start + size, self.stop)
            exact = master if is_one else master[start - self.start : stop - self.start]
            live = own.join(start, stop) if is_one else own.read(start, stop)
            yield (
                exact,
                exact.to(self.wire_dtype),
                live if live.is_cpu == exact.is_cpu else live.to(exact.device),
            )

    def _absorb_into(self, master: Tensor) -> Tensor:
        for exact, rounded, live in self._chunks(master):
            # On a GPU the test would cost more than it saves: it waits for the device.
            if not (exact.is_cpu and rounded.dtype == live.dtype and _same_bits(rounded, live)):
                torch.where(rounded.eq(live), exact, live, out=exact)
        return master


def round_masters_into_weights(buckets: Iterable[Bucket]) -> None:
    """Write each rounded master into this rank's shard, so all ranks compute with the same."""
    # The targets and sources by dtype, since one kernel converts to only one.
    copies: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for bucket in buckets:
        if (master := bucket.master) is None or bucket.start == bucket.stop:
            continue
        if bucket.shard is not None and bucket.shard.master is not None:
            bucket.shard.flat = master
        elif bucket.wire_dtype != bucket.dtype or master.device != bucket.own.device:
            bucket.own.write((bucket.start, master.to(bucket.wire_dtype)))
        else:
            targets, sources = copies.setdefault(bucket.dtype, ([], []))
            targets += (parts := bucket.own.parts)
            sources += master.split_with_sizes(list(map(Tensor.numel, parts)))
    for targets, sources in copies.values():
        torch_private.foreach_copy_(targets, sources)


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return bool(np.array_equal(first.view(torch.int16).numpy(), second.view(torch.int16).numpy()))
