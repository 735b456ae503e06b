"""The wrapper that stands where DistributedDataParallel would, at stage 2."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardwise import ShardedOptimizer, _torch_private
from shardwise._sync import describe, require_same
from shardwise._transport.group import Group, named

from ._optimizers import Optimizers, parameter_ids


class Replica(nn.Module):
    """Keeps buffers equal when DDP would. The sharded optimizers average the gradients."""

    def __init__(
        self,
        module: nn.Module,
        optimizers: Optimizers,
        process_group: ProcessGroup | None,
        syncs_buffers: bool,
    ) -> None:
        """Collective. Every rank gets rank 0's parameters and buffers."""
        super().__init__()
        self.module = module
        # As in DDP: a forward pass begins with a broadcast if the last one led to an average.
        self.buffers_are_due = True
        self._process_group, self._syncs_buffers = process_group, syncs_buffers
        self._is_syncing = True
        self._ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        self._optimizers, self._averaging = optimizers, _Averaging(optimizers)
        tensors = [*module.named_parameters(), *(module.named_buffers() if syncs_buffers else ())]
        self._copy_from_first_rank(tensors, compare=True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._before_forward()
        return self.module(*args, **kwargs)

    @_torch_private.never_compiled
    def _before_forward(self) -> None:
        if self._ignored:  # Fabric may be given the optimizer apart from the module
            require_replicated(self.module, self._optimizers.live())
        if self.buffers_are_due and self._syncs_buffers:
            self._copy_from_first_rank(self.module.named_buffers())
        self.buffers_are_due = torch.is_grad_enabled() and self._is_syncing
        if torch.is_grad_enabled() and self._is_syncing:
            self._averaging.update(self._shared(self.module.named_parameters()).values())

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside only accumulate."""
        params = self._shared(self.module.named_parameters()).values()
        self._averaging.update(params)
        before, self._is_syncing = self._is_syncing, False
        try:
            with ExitStack() as stack:
                for optimizer in self._averaging.optimizers_of(params):
                    stack.enter_context(optimizer.no_sync())
                yield
        finally:
            self._is_syncing = before

    def close(self) -> None:
        self._averaging.close()

    def _shared(self, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in tensors if name not in self._ignored}

    def _copy_from_first_rank(
        self, tensors: Iterable[tuple[str, Tensor]], compare: bool = False
    ) -> None:
        if not (shared := self._shared(tensors)):
            return
        group = Group.resolve(self._process_group, next(iter(shared.values())).device)
        with named("Copying rank 0's model" if compare else "Copying rank 0's buffers"):
            if compare:
                facts = [f"{name}: {describe(tensor)}" for name, tensor in shared.items()]
                require_same(group, facts, "models")
            group.copy_tensors(list(shared.values()), source=0)


class _Averaging:
    """Sees that every trainable parameter's gradient is averaged, as DDP does.

    Otherwise those that no sharded optimizer holds would show local norms, and a plain optimizer
    on them would let the ranks drift apart in silence.
    """

    def __init__(self, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        self._averager: ShardedOptimizer | None = None
        # Remembered, since the ranks collect a dropped optimizer at different times.
        self._held: set[int] = set()
        self._generation = optimizers.generation

    def __reduce__(self) -> tuple[Any, ...]:
        return _Averaging, (self._optimizers,)

    def update(self, params: Iterable[Tensor]) -> None:
        """Collective, if the trainable parameters that no optimizer holds have changed."""
        if self._generation != self._optimizers.generation:
            self._generation, self._held = self._optimizers.generation, set()
        self._held.update(*map(parameter_ids, self._optimizers.live()))
        covered = parameter_ids(self._averager) if self._averager else set()
        wanted = [
            param
            for param in params
            if id(param) not in self._held and (param.requires_grad or id(param) in covered)
        ]
        if set(map(id, wanted)) != covered:
            self.close()
            self._averager = self._optimizers.averager(wanted) if wanted else None

    def optimizers_of(self, params: Iterable[Tensor]) -> list[ShardedOptimizer]:
        own = set(map(id, params))
        candidates = [*self._optimizers.live(), *filter(None, [self._averager])]
        return [each for each in candidates if not own.isdisjoint(parameter_ids(each))]

    def close(self) -> None:
        if self._averager is not None:
            self._averager.close()
        self._averager = None


def require_replicated(module: nn.Module, optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """A parameter that DDP is told to ignore is each rank's own, so it cannot be sharded."""
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    held = set().union(*map(parameter_ids, optimizers))
    for name, param in module.named_parameters():
        if name in ignored and id(param) in held:
            raise ValueError(
                f"{name!r} is in _ddp_params_and_buffers_to_ignore, but a sharded optimizer keeps "
                "its parameters equal on all ranks. Use strategy='ddp'."
            )
