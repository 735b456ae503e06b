"""Tensors that the script assigned to `p.grad`. Each is copied, as this rank's local gradient.

Two habits then go wrong where nothing else would see it: writing to the tensor once it has been
copied, and clipping by each rank's own norm.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._grads import norms
from shardwise._params.parameters import Parameters
from shardwise._utils import torch_private
from shardwise._utils.devices import digest, widest_float

CLIPPED_APART = (
    "The gradients that were assigned to p.grad differ between the ranks but have the same norm. "
    "If a clip of the script's own did that, each rank clipped by its own norm, not by that "
    "of the average. Use clip_grad_norm_ or optimizer.clip_grad_norm, which average first."
)


@dataclass
class _Copied:
    """An assigned tensor, as it was."""

    tensor: Tensor
    writes: int
    # For part of a buffer, whose count of writes is that of all its parts.
    digest: Tensor | None


class AssignedGradients:
    """One optimizer's, until their gradients are cleared."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._copied: dict[int, _Copied] = {}
        # Since the last step, of those that were edited in place: the powers of orders 2 and 1.
        self.partial_norms: Tensor | None = None

    def watch(self, index: int, grad: Tensor) -> None:
        if grad.layout != torch.strided or grad.is_inference() or not grad.numel():
            return
        tensor, writes = grad.detach(), torch_private.write_count(grad)
        is_part = tensor.untyped_storage().nbytes() > tensor.nbytes
        self._copied[index] = _Copied(tensor, writes, digest(tensor) if is_part else None)
        if writes:
            partial_norms = torch.cat([norms.partial_norms([tensor], order) for order in (2, 1)])
            self.partial_norms = (
                partial_norms if self.partial_norms is None else self.partial_norms + partial_norms
            )

    def forget(self, indices: Iterable[int]) -> None:
        for index in indices if self._copied else ():
            self._copied.pop(index, None)

    def require_unchanged(self) -> None:
        for index, copied in list(self._copied.items()):
            if not torch_private.shares_memory(copied.tensor):
                del self._copied[index]
            elif (
                torch_private.write_count(copied.tensor) != copied.writes
                if copied.digest is None
                else not torch.equal(copied.digest, digest(copied.tensor))
            ):
                raise RuntimeError(
                    f"The script has written to the tensor that it assigned as the gradient of "
                    f"{self._parameters.label(index)}. At stage 2 that tensor was copied, and is "
                    "the gradient no longer. Assign it to p.grad again after each write, or pass "
                    "reduce_in_step=True, which leaves p.grad alone."
                )

    def were_clipped_apart(self, group: Group, device: torch.device) -> Tensor:
        """Collective. A flag on the device."""
        own, self.partial_norms = self.partial_norms, None
        if own is None:
            own = torch.zeros(2, dtype=widest_float(device), device=device)
        highest, spread = group.highest_and_spread(own)
        rounding = max((torch.finfo(b.dtype).eps for b in self._parameters.buckets), default=0)
        is_same = spread <= max(2e-5, 2 * rounding) * highest
        return torch.logical_and(is_same[0], ~is_same[1])
