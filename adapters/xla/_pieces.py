"""What a subclass sees of `base_optimizer` between the phases of a step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from shardwise._engine import Engine

from .._drop_in import combined_norm


class ShownPieces:
    """Showing the gradients costs a pass over them, which only subclasses are made to pay."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._shown: list[tuple[Tensor, Tensor | None]] = []
        self.are_shown = False

    @property
    def are_copies(self) -> bool:
        """At stage 1, and on one rank, the core clips `p.grad` and never sees these."""
        return self.are_shown and (self._engine.sharded is None or self._engine.choice.stage == 1)

    def show(self, update: Callable[..., None]) -> None:
        """Collective. Give the pieces their `.grad`, and make the inner `step` call `update`."""
        self._engine.expose_gradients()
        local = self._engine.parameters.local
        self.are_shown = True
        # Edits must stay out of `p.grad`, which at stage 1 is the same on all ranks.
        for _, piece in local.pieces() if self.are_copies else ():
            piece.grad = None if piece.grad is None else piece.grad.clone()
        self._shown = [(piece, piece.grad) for _, piece in local.pieces()]
        vars(local.optimizer)["step"] = lambda closure=None, **kwargs: update(**kwargs)

    def keep_assignments(self) -> None:
        """The core sees writes into a gradient, but not `piece.grad = other`."""
        for piece, shown in self._shown:
            if piece.grad is shown:
                continue
            if piece.grad is None or shown is None:
                raise RuntimeError(
                    "A piece in base_optimizer lost or gained its gradient between the phases of "
                    "step. Set the model's own p.grad, before _reduce_gradients."
                )
            piece.grad = shown.copy_(piece.grad)

    def norm(self, order: float, device: torch.device) -> Tensor:
        """Collective. The norm of the copies."""
        grads = [grad for _, grad in self._shown if grad is not None and grad.numel()]
        own = torch.nn.utils.get_total_norm(grads, order).to(device)
        return combined_norm(own, order, self._engine.group)

    def multiply(self, factor: float) -> None:
        for _, grad in self._shown:
            if grad is not None:
                grad.mul_(factor)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Inside, the core steps the inner optimizer with the gradients as they have been left."""
        self.keep_assignments()
        vars(self._engine.parameters.local.optimizer).pop("step", None)
        try:
            yield
        finally:
            self.hide()

    def hide(self) -> None:
        vars(self._engine.parameters.local.optimizer).pop("step", None)
        for piece, _ in self._shown:
            piece.grad = None
        self._shown, self.are_shown = [], False
