"""The wrapper that stands where DistributedDataParallel would, at stages 2 and 3."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import ShardedOptimizer
from shardwise.integration import DataParallel, parameters_of, sync_module

from ._optimizers import Group, Optimizers, held_by


class Replica(DataParallel):
    """The core's wrapper, for optimizers that come and go and may not hold every parameter."""

    def __init__(
        self,
        module: nn.Module,
        optimizers: Optimizers,
        process_group: Group,
        syncs_buffers: bool,
    ) -> None:
        """Collective. Every rank gets rank 0's parameters and buffers."""
        ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        super().__init__(module, (), process_group, "forward" if syncs_buffers else None, ignored)
        self._ignored, self._sharded, self.averaging = ignored, optimizers, _Averaging(optimizers)
        own_buffers = () if syncs_buffers else dict(module.named_buffers())
        sync_module(module, process_group, ignored.union(own_buffers))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._follow_optimizers()
        return super().forward(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _follow_optimizers(self) -> None:
        if self._ignored:  # Fabric may be given the optimizer apart from the module
            require_replicated(self.module, held_by(self._sharded.live()))
        if torch.is_grad_enabled() and self.is_syncing:
            self.averaging.update(self._replicated())

    def sharded_optimizers(self) -> Sequence[ShardedOptimizer]:
        self.averaging.update(self._replicated())
        return self.averaging.optimizers_of(self._replicated())

    def _replicated(self) -> list[Tensor]:
        return [p for name, p in self.module.named_parameters() if name not in self._ignored]


class _Averaging:
    """Sees that every trainable parameter's gradient is averaged, as DDP does.

    Otherwise those that no sharded optimizer holds would show local norms, and a plain optimizer
    on them would let the ranks drift apart in silence.
    """

    def __init__(self, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        self._averager: ShardedOptimizer | None = None
        # Remembered, since the ranks collect a dropped optimizer at different times.
        self._held: set[Tensor] = set()
        self._generation = optimizers.generation

    def __reduce__(self) -> tuple[Any, ...]:
        return _Averaging, (self._optimizers,)

    def update(self, params: Iterable[Tensor]) -> None:
        """Collective, if the trainable parameters that no optimizer holds have changed."""
        if self._generation != self._optimizers.generation:
            self._generation, self._held = self._optimizers.generation, set()
        self._held.update(*map(parameters_of, self._optimizers.live()))
        covered = set(parameters_of(self._averager) if self._averager else ())
        wanted = [p for p in params if p not in self._held and (p.requires_grad or p in covered)]
        if set(wanted) != covered:
            self.close()
            self._averager = self._optimizers.averager(wanted) if wanted else None

    def optimizers_of(self, params: Iterable[Tensor]) -> list[ShardedOptimizer]:
        own = set(params)
        candidates = [*self._optimizers.live(), *filter(None, [self._averager])]
        return [each for each in candidates if not own.isdisjoint(parameters_of(each))]

    def close(self) -> None:
        if self._averager is not None:
            self._optimizers.close(self._averager)
        self._averager = None


def require_replicated(module: nn.Module, sharded: Iterable[Tensor]) -> None:
    """A parameter that DDP is told to ignore is each rank's own, so it cannot be sharded."""
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    held = set(sharded)
    for name, param in module.named_parameters():
        if name in ignored and param in held:
            raise ValueError(
                f"{name!r} is in _ddp_params_and_buffers_to_ignore, but sharding keeps "
                "parameters equal on all ranks. Use strategy='ddp'."
            )
