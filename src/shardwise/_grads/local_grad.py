"""`p.grad` while part of it is not yet averaged, as after `no_sync`.

As under DDP, it then shows this rank's own sum, and writes go to that. So neither needs any other
rank. A loop that does not look at gradients while it accumulates never comes here.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise._grads.full_grad import Access
from shardwise._utils import torch_private
from shardwise._utils.devices import digest

EDITED_APART = (
    "Every rank has read gradients that no_sync had left unaveraged, and some has then changed "
    "them, as a clip of the script's own does. As under DDP, each rank saw only its own sum. Run "
    "the last backward pass outside no_sync, or average first, with optimizer.clip_grad_norm(None)."
)


@dataclass
class _Copy:
    """A full copy of one gradient, as this rank sees it."""

    tensor: Tensor
    # Set while others may hold its memory.
    digest: Tensor | None = None
    is_written: bool = False


class LocalGrads:
    """Full copies of gradients, each the averaged part plus this rank's unreduced one.

    Invariant: a write to a copy reaches `unreduced` in `settle`, which runs before anything else
    uses that. A copy is kept only while it is written or viewed.
    """

    def __init__(self, unreduced: dict[int, Tensor]) -> None:
        self._unreduced = unreduced
        self.kept: dict[int, _Copy] = {}
        # Since the last reduction, and after `no_sync`: the script has seen such a gradient's
        # values, and has changed one after that.
        self.is_seen = self.is_edited = False

    @torch.no_grad()
    def access(
        self,
        index: int,
        access: Access,
        allocate: Callable[[], Tensor],
        averaged: Callable[[int], Tensor | None],
    ) -> Tensor:
        """Return an alias of a copy. `averaged` gives a gradient's averaged part, if it has one."""
        if index not in self.kept:
            self.settle(list(self.kept)[-1:], averaged)
            total = allocate().zero_()
            for part in averaged(index), self._unreduced.get(index):
                total += 0 if part is None else part
            self.kept[index] = _Copy(total)
        copy = self.kept[index]
        copy.is_written |= access is Access.WRITE
        if access is Access.SHARE and copy.digest is None:
            copy.digest = digest(copy.tensor)
        return copy.tensor.detach()

    def replace(self, index: int, value: Tensor) -> None:
        self.kept[index] = _Copy(value, is_written=True)

    @torch.no_grad()
    def settle(self, indices: Iterable[int], averaged: Callable[[int], Tensor | None]) -> None:
        """Carry the writes to these copies over, and free the copies that nobody views."""
        for index in [index for index in indices if index in self.kept]:
            copy = self.kept[index]
            is_viewed = torch_private.shares_memory(copy.tensor)
            now = digest(copy.tensor) if is_viewed or copy.digest is not None else None
            has_changed = now is not None and copy.digest is not None and now.ne(copy.digest)
            if copy.is_written or has_changed:
                self.is_edited |= self.is_seen
                # With neither part, DDP's `p.grad` would be None, and the script would skip it.
                if (part := averaged(index)) is not None:
                    self._unreduced[index] = copy.tensor - part
                elif index in self._unreduced:
                    self._unreduced[index].copy_(copy.tensor)
            copy.digest, copy.is_written = now, False
            if not is_viewed:
                del self.kept[index]

    @torch.no_grad()
    def apply(self, indices: Iterable[int], op: Callable[[list[Tensor]], object]) -> None:
        """Apply to the settled copies among these what has just been applied to the gradients."""
        for copy in (self.kept[index] for index in indices if index in self.kept):
            op([copy.tensor])
            copy.digest = digest(copy.tensor)
