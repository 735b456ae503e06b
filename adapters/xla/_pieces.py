"""What a subclass sees of `base_optimizer` between the phases of a step."""

from collections.abc import Callable

from torch import Tensor

from shardwise._engine import Engine


class ShownPieces:
    """Showing the gradients costs a pass over them, which only subclasses are made to pay."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._shown: list[tuple[Tensor, Tensor | None]] = []
        self.are_shown = False

    def show(self, update: Callable[..., None]) -> None:
        """Collective. Give the pieces their `.grad`, and make the inner `step` call `update`."""
        self._engine.state.local()  # the masters take up what was written to the model
        self._engine.expose_gradients()
        local = self._engine.parameters.local
        self._shown, self.are_shown = [(piece, piece.grad) for _, piece in local.pieces()], True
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

    def hide(self) -> None:
        vars(self._engine.parameters.local.optimizer).pop("step", None)
        for piece, _ in self._shown:
            piece.grad = None
        self._shown, self.are_shown = [], False
