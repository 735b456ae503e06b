"""The gradients that an operation has made whole on this rank.

A whole gradient mirrors the shards and their notes until something writes to it. Its note is then
WRITTEN, and at the next meeting the ranks average it, and each folds its slice into its shard. So a
rank that only reads stays equal to one that does not.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.replicated import average_tensors_
from shardwise._grads.edits import WRITTEN
from shardwise._grads.shards import GradientShards
from shardwise._utils import torch_private
from shardwise._utils.devices import digest

_WRITTEN_TOO_EARLY = (
    "A view of p.grad was written while part of that gradient had not been averaged, as inside "
    "backward or after no_sync. Write through p.grad itself, after backward, or use stage=1 under "
    "DistributedDataParallel."
)


class Access(Enum):
    """What an operation does with a gradient. With SHARE, it may hand its memory on."""

    READ, SHARE, WRITE = range(3)


@dataclass
class _FullGrad:
    """An ordinary tensor, of which the gradient's handle is an alias."""

    tensor: Tensor
    # Set while others may hold its memory. Writes through numpy or `.data` show in nothing else.
    digest: Tensor | None = None


class FullGrads:
    """One is kept while it is written or viewed. Of those that were only read, the last is kept."""

    def __init__(self, shards: GradientShards, unreduced: Collection[int]) -> None:
        self._shards, self._unreduced = shards, unreduced
        self.kept: dict[int, _FullGrad] = {}

    @property
    def nbytes(self) -> int:
        return sum(full.tensor.nbytes for full in self.kept.values())

    def keep(self, index: int, tensor: Tensor) -> None:
        if self.kept:
            self.detect_writes([next(reversed(self.kept))])
        self.kept[index] = _FullGrad(tensor)

    def access(self, index: int, access: Access) -> Tensor:
        """A new alias, so that whoever keeps it counts as holding the memory."""
        full = self.kept[index]
        if access is Access.WRITE:
            self._shards.mark([index], WRITTEN)
        elif access is Access.SHARE and full.digest is None:
            full.digest = digest(full.tensor)
        return full.tensor.detach()

    def detect_writes(self, indices: Sequence[int] | None = None) -> None:
        """Notice writes through views, and let go of mirrors that nobody views any more."""
        for index in self._among(indices):
            full = self.kept[index]
            is_viewed = torch_private.shares_memory(full.tensor)
            if (is_viewed or index not in self._unreduced) and self._has_changed(full):
                if index in self._unreduced:
                    raise RuntimeError(_WRITTEN_TOO_EARLY)
                self._shards.mark([index], WRITTEN)
                full.digest = digest(full.tensor)
            if not is_viewed:
                full.digest = None
                if self._shards.pending_ops[index] is not WRITTEN:
                    del self.kept[index]

    @contextmanager
    def editing(self, indices: Sequence[int]) -> Iterator[list[Tensor]]:
        """The block makes one edit to both the notes and these tensors."""
        self.detect_writes(indices)
        # One that is listed twice is edited twice.
        full_grads = (
            [self.kept[index] for index in indices if index in self.kept] if self.kept else []
        )
        yield [full.tensor for full in full_grads]
        for full in full_grads:
            if full.digest is not None:
                full.digest = digest(full.tensor)

    def written(self) -> list[int]:
        return [index for index in self.kept if self._shards.pending_ops[index] is WRITTEN]

    def reshard_writes(self, group: Group) -> None:
        """Collective, after a meeting at which the ranks found that they wrote the same gradients.

        Comparing what they wrote would make the host wait, and equal values average to themselves.
        """
        written = sorted(self.written())
        average_tensors_(group, [self.kept[index].tensor for index in written], group.size)
        for index in written:
            full = self.kept[index]
            self._shards.overwrite(index, full.tensor)
            full.digest = None if full.digest is None else digest(full.tensor)
        self.detect_writes()

    @torch.no_grad()
    def refresh(self, indices: Sequence[int], read: Callable[[int], Tensor]) -> None:
        """The shards of these have changed. Views that the script holds must show that."""
        for index in self._among(indices):
            full = self.kept.pop(index)
            if torch_private.shares_memory(full.tensor):
                if self._has_changed(full):
                    raise RuntimeError(_WRITTEN_TOO_EARLY)
                full.digest = digest(full.tensor.copy_(read(index)))
                self.kept[index] = full

    def _among(self, indices: Sequence[int] | None) -> list[int]:
        return (
            list(self.kept)
            if indices is None or not self.kept
            else sorted(self.kept.keys() & indices)
        )

    @staticmethod
    def _has_changed(full: _FullGrad) -> bool:
        return full.digest is not None and not torch.equal(full.digest, digest(full.tensor))
