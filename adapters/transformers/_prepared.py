"""What `prepare` returns for an optimizer: Accelerate's wrapper around a sharded one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch.optim import Optimizer

from shardwise import MemoryReport, ShardedOptimizer
from shardwise.integration import Controls, resolve_set_to_none


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """What `prepare` returns: it takes both spellings of `zero_grad`, and gathers to save."""

    optimizer: ShardedOptimizer

    def __init__(self, sharded: ShardedOptimizer, given: Optimizer, scaler: Any) -> None:
        # The state is beside its parameters already; placing it would need all of it on each rank.
        super().__init__(sharded, device_placement=False, scaler=scaler)
        self.given = given
        self._being_saved: dict[str, Any] | None = None

    def zero_grad(
        self, set_to_none: bool | None = None, *, set_grads_to_None: bool | None = None
    ) -> None:
        super().zero_grad(resolve_set_to_none(set_to_none, set_grads_to_None))

    @property
    def step_was_skipped(self) -> bool:
        # Accelerate never sees the overflow of a fused optimizer, so its schedule moves on.
        is_fused = getattr(self.given, "_step_supports_amp_scaling", False)
        return not is_fused and bool(super().step_was_skipped)

    def memory_report(self) -> MemoryReport:
        return self.optimizer.memory_report()

    def consolidate_state_dict(
        self, to: int | None = None, *, recipient_rank: int | None = None
    ) -> None:
        self.optimizer.consolidate_state_dict(to, recipient_rank=recipient_rank)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict() if self._being_saved is None else self._being_saved

    @contextmanager
    def saving(self, writes: bool) -> Iterator[None]:
        """Inside, `state_dict()` is the full state on ranks that write, and else empty."""
        if not writes:
            Controls(self.optimizer).join_state_dict()
        self._being_saved = self.optimizer.state_dict() if writes else {}
        try:
            yield
        finally:
            self._being_saved = None
