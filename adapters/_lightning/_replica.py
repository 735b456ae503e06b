"""The wrapper that stands where DistributedDataParallel would, at stages 2 and 3."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise import ShardedOptimizer
from shardwise.integration import DataParallel, sync_module

from ._mesh import require_same_batch
from ._optimizers import Group, Optimizers


class Replica(DataParallel):
    """A `DataParallel` that looks up its optimizers at each use, since Lightning replaces them."""

    def __init__(
        self,
        module: nn.Module,
        optimizers: Optimizers,
        process_group: Group,
        syncs_buffers: bool,
    ) -> None:
        """Collective. Every rank gets rank 0's parameters and buffers."""
        super().__init__(module, (), process_group, "forward" if syncs_buffers else None)
        self._sharded, self.averaging = optimizers, _Averaging(optimizers)
        # The mesh, by each value of `torch.is_grad_enabled()` whose first batch is still to come.
        self._uncompared: dict[bool, DeviceMesh] = {}
        sync_module(module, process_group, () if syncs_buffers else dict(module.named_buffers()))

    def compare_first_batches(self, mesh: DeviceMesh) -> None:
        """Have the tensor-parallel ranks compare a batch of training, and one of evaluation."""
        self._uncompared = dict.fromkeys((True, False), mesh)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._uncompared:
            self._compare_batch((args, kwargs))
        self._follow_optimizers()
        return super().forward(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _compare_batch(self, batch: Any) -> None:
        if (mesh := self._uncompared.get(torch.is_grad_enabled())) is not None:
            require_same_batch(batch, self.module, mesh)
            del self._uncompared[torch.is_grad_enabled()]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _follow_optimizers(self) -> None:
        if torch.is_grad_enabled() and self.is_syncing:
            self.averaging.optimizers_of(self.module)

    def sharded_optimizers(self) -> Sequence[ShardedOptimizer]:
        return self.averaging.optimizers_of(self.module)


class ForwardingReplica(Replica):
    """A `Replica` that has the model's attributes too, as DeepSpeed's engine does."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
        return getattr(self.module, name)


class FSDPReplica(ForwardingReplica):
    """A `Replica` with what programs use of `FullyShardedDataParallel`."""

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        return nn.utils.clip_grad_norm_(self.parameters(), max_norm, norm_type)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)


class _Averaging:
    """Sees that a model's gradients are averaged, even if it has no sharded optimizer.

    Any sharded optimizer on a model averages all of them, so a model with none gets an empty one.
    """

    def __init__(self, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        self._averager: ShardedOptimizer | None = None
        # The generation at which the model last had an optimizer. Ranks garbage-collect a dropped
        # optimizer at different times, so its absence alone must not start a collective.
        self._generation: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Averaging, (self._optimizers,)

    def optimizers_of(self, module: nn.Module) -> list[ShardedOptimizer]:
        """The optimizers that average the module's gradients. Collective if it has to make one."""
        if found := self._optimizers.holding_any(module):
            self._generation = self._optimizers.generation
            self.close()
            return found
        is_lacking = self._averager is None and self._generation != self._optimizers.generation
        if is_lacking and any(param.requires_grad for param in module.parameters()):
            self._averager = self._optimizers.averager(module)
        return [] if self._averager is None else [self._averager]

    def close(self) -> None:
        if self._averager is not None:
            self._optimizers.close(self._averager)
        self._averager = None
