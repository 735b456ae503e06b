"""This rank's shards of the averaged gradients, with a note of the edits to each gradient.

Between two meetings of the ranks only the notes change, and never the memory.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.sync import fingerprint
from shardwise._grads import edits, norms
from shardwise._grads.edits import ABSENT, Edits, Note
from shardwise._params.buckets import Bucket
from shardwise._params.parameters import Parameters
from shardwise._utils.devices import CPU, upload, widest_float

# On a CPU, a call for each piece costs more than an extra pass over pieces smaller than this.
_SMALL_PIECE = 1 << 13
# In a smaller sum, squares that float32 has lost could matter.
_LEAST_EXACT_SQUARE = 1e-24


class Shard:
    """One bucket's unedited gradients. The memory stays from step to step."""

    @torch.inference_mode(False)
    def __init__(self, bucket: Bucket, old: "Shard | None") -> None:
        length = bucket.stop - bucket.start
        self.flat = torch.zeros(length, dtype=bucket.update_dtype, device=bucket.device)
        if old is not None:
            self.flat.copy_(old.flat)
        # Shaped like the bucket's `pieces`; and as flat runs, by index, unless they are empty.
        self.pieces = [slot.within(self.flat) for slot in bucket.owned]
        self.runs = {
            slot.index: slot.flatten(piece) if slot.whole else piece
            for slot, piece in zip(bucket.owned, self.pieces, strict=True)
            if piece.numel()
        }
        self.indices = upload(list(self.runs), bucket.device, torch.int64)
        self._starts = [int(run.storage_offset()) for run in self.runs.values()]

    def squares(self) -> Tensor:
        """Each run's sum of squares. None may overflow or underflow, as it may yet be scaled."""
        flat, runs = self.flat, list(self.runs.values())
        if flat.is_cpu:
            is_fine = flat.numel() < _SMALL_PIECE * len(runs)
            if is_fine and flat.dtype in (torch.float32, torch.float64):
                with np.errstate(all="ignore"):  # the gaps between runs hold zeros
                    sums = np.add.reduceat(np.square(flat.numpy()), self._starts)
                squares = torch.from_numpy(sums).double()
            else:
                squares = norms.powers(runs)
            for place, value in enumerate(squares.tolist()):
                if not _LEAST_EXACT_SQUARE < value < math.inf and runs[place].count_nonzero():
                    squares[place] = norms.powers([runs[place]], exact=True)[0]
            return squares
        # On a GPU float64 costs little here, while a look at the result would wait for it.
        return norms.powers(runs, exact=True)


class GradientShards:
    """A gradient is its raw piece on each rank, with its entry in `notes` carried out."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self.notes: list[Note] = []
        # By order: each raw gradient's `norms.powers` over all ranks, where known.
        self.powers: dict[float, Tensor] = {}
        # The same with the edits made, for gradients that are clamped.
        self.edited_powers: dict[float, Tensor] = {}
        self._shards: dict[int, Shard] = {}

    def grow(self) -> None:
        self.notes += [ABSENT] * (len(self._parameters.params) - len(self.notes))
        self.forget_powers()

    def shard(self, number: int) -> Shard:
        bucket, shard = self._parameters.buckets[number], self._shards.get(number)
        kind = (bucket.update_dtype, bucket.device)
        if shard is None or (shard.flat.dtype, shard.flat.device) != kind:
            shard = self._shards[number] = Shard(bucket, shard)
        return shard

    # Notes.

    def by_note(self, indices: Sequence[int] | None = None) -> dict[Note, Sequence[int]]:
        """These gradients, or all, grouped. Nearly always there is one group."""
        notes = self.notes if indices is None else list(map(self.notes.__getitem__, indices))
        indices = range(len(notes)) if indices is None else indices
        if notes and notes.count(notes[0]) == len(notes):
            return {notes[0]: indices}
        found: dict[Note, list[int]] = {}
        for index, note in zip(indices, notes, strict=True):
            found.setdefault(note, []).append(index)
        return dict(found)

    def has_data(self, indices: Sequence[int]) -> bool:
        return any(isinstance(note, tuple) for note in self.by_note(indices))

    def mark(self, indices: Iterable[int], note: Note) -> None:
        """These gradients have changed."""
        notes = self.notes
        for index in indices:
            notes[index] = note
        self.edited_powers.clear()

    def edit(self, indices: Sequence[int], change: Callable[[Edits], Note]) -> None:
        if len(set(indices)) < len(indices):  # one that is listed twice is edited twice
            for index in indices:
                self.edit([index], change)
            return
        for note, members in self.by_note(indices).items():
            self.mark(members, change(note) if isinstance(note, tuple) else note)

    def fingerprint(self) -> int:
        """Equal on ranks whose notes are, as far as the host can tell."""
        outlines = {note: edits.outline(note) for note in self.by_note()}
        distinct = set(outlines.values())
        return fingerprint(distinct if len(distinct) == 1 else [outlines[n] for n in self.notes])

    def notes_on_host(self) -> list[Note]:
        """Waits for the device, if it holds a factor."""
        read = {note: edits.read_on_host(note) for note in self.by_note()}
        return [read[note] for note in self.notes]

    def has_device_factors(self) -> bool:
        return any(map(edits.device_factors, self.by_note()))

    def scales(self, indices: Sequence[int] | None = None) -> float | Tensor:
        """The product of each gradient's factors, or the one product that they share."""
        indices = range(len(self.notes)) if indices is None else indices
        distinct = {note: code for code, note in enumerate(self.by_note(indices))}
        values = list(map(edits.scale_of, distinct))
        if len(values) == 1:
            return values[0]
        device = self._device
        wide = widest_float(device)
        on_host = upload([1.0 if torch.is_tensor(v) else v for v in values], device, wide).split(1)
        table = [v.to(wide) if isinstance(v, Tensor) else on_host[n] for n, v in enumerate(values)]
        return select(torch.cat(table), [distinct[self.notes[index]] for index in indices])

    def scale_vector(self) -> Tensor:
        """`scales`, in a form that does not depend on how a rank came by them."""
        return torch.ones_like(self.blank_powers()) * self.scales()

    # Memory.

    def carry_out(self, number: int, leave: float = 1.0) -> None:
        """Rewrite a bucket's memory, so that the factor `leave` is the only edit left.

        Gradients that are zero or absent become zeros. The caller sees to `powers`.
        """
        shard, groups = self.shard(number), self.by_note(self._parameters.buckets[number].indices)
        left = edits.scaled((), leave)
        for note, members in groups.items():
            if note == left:
                continue
            due = edits.scaled(note, 1 / leave) if isinstance(note, tuple) else note
            runs = (shard.runs[index] for index in members if index in shard.runs)
            for run in runs if len(groups) > 1 else [shard.flat]:
                edits.carry_out_(run, due)
            for index in members if isinstance(note, tuple) else ():
                self.notes[index] = left

    def take_scale(self, indices: Sequence[int]) -> float:
        """If their only edit is one factor that the host knows, the caller now applies it."""
        note, *others = self.by_note(indices)
        scale = note[0] if not others and isinstance(note, tuple) and len(note) == 1 else None
        # Fused kernels divide by its inverse, in float32.
        if not isinstance(scale, float) or not 1e-30 < scale < 1e30:
            return 1.0
        for index in indices:
            self.notes[index] = ()
        return scale

    def carry_out_squares(self) -> None:
        """Before every bucket that has data is carried out. 2-norms then still need no meeting."""
        squares = self.powers.get(2.0)
        self.forget_powers()
        if squares is not None and not any(map(edits.is_clamped, self.by_note())):
            scales = self.scales()
            self.powers[2.0] = squares.to(self._device) * scales * scales

    def raw_run(self, index: int) -> Tensor:
        """This rank's piece, flat and unedited. Other ranks ask for it, from another thread."""
        return self._shards[self._parameters.bucket_of[index]].runs[index]

    @torch.no_grad()
    def overwrite(self, index: int, whole: Tensor) -> None:
        self._parameters.place([index])
        if (slot := self._parameters.slots[index]).piece is not None:
            slot.within(self.shard(self._parameters.bucket_of[index]).flat).copy_(slot.cut(whole))
        self.mark([index], ())
        self.forget_powers()

    # Norms.

    def forget_powers(self) -> None:
        self.powers.clear()
        self.edited_powers.clear()

    def blank_powers(self) -> Tensor:
        return torch.zeros(len(self.notes), dtype=widest_float(self._device), device=self._device)

    def measure(self, number: int, squares: Tensor) -> None:
        """Write this rank's part of a bucket's sums of squares."""
        if (shard := self.shard(number)).runs:
            squares.index_copy_(0, shard.indices, shard.squares())

    @torch.no_grad()
    def exchange_powers(self, group: Group, order: float, edited: bool) -> Tensor:
        """Collective. Of the raw memory, or with the edits made."""
        own = self.blank_powers()
        for shard in map(self.shard, self._shards):
            runs = [
                edits.carry_out_(run.clone(), self.notes[index]) if edited else run
                for index, run in shard.runs.items()
            ]
            if runs:
                exact = order not in (1, math.inf)
                own.index_copy_(0, shard.indices, norms.powers(runs, order, exact))
        return norms.over_ranks_(own, order, group)

    @property
    def _device(self) -> torch.device:
        return self._parameters.device or CPU


def select(values: Tensor, indices: Sequence[int]) -> Tensor:
    """`values[indices]`, which as written would wait for the device."""
    if len(indices) == 1:
        return values[indices[0] : indices[0] + 1]
    return values.index_select(0, upload(indices, values.device, torch.int64))
