"""What needs a module: weights and buffers kept equal, and a wrapper where DDP would stand."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import nn

from shardwise._comm.group import Group, GroupOrMesh, named
from shardwise._comm.replicated import broadcast_tensors
from shardwise._comm.sync import comparing, describe
from shardwise._optim.optimizer import ShardedOptimizer
from shardwise._params.distribution import (
    copy_from_first_replica,
    distribute,
    dtensors_in,
    with_meshes,
)
from shardwise._params.validation import can_be_copied
from shardwise._utils import torch_private
from shardwise._utils.dtensors import is_dtensor
from shardwise._utils.modules import Ignored


def sync_buffers(model: nn.Module, process_group: GroupOrMesh = None) -> None:
    """Give every rank rank 0's buffers, such as BatchNorm's statistics. Collective.

    DDP, or without it a sharded optimizer, does this in training. Call it where neither does.
    """
    _broadcast(model, process_group, ())


def sync_module(
    model: nn.Module, process_group: GroupOrMesh = None, ignored: Collection[str] = ()
) -> None:
    """Give every rank rank 0's parameters and buffers, but those named in `ignored`. Collective.

    A DTensor gets the values of the first rank that holds the same local tensor.
    """
    _broadcast(model, process_group, ignored, with_parameters=True)


def _broadcast(
    model: nn.Module,
    process_group: GroupOrMesh,
    ignored: Collection[str],
    with_parameters: bool = False,
) -> None:
    tensors = [*(model.named_parameters() if with_parameters else ()), *model.named_buffers()]
    own = Ignored([model])
    if shared := {
        name: tensor
        for name, tensor in tensors
        if name not in ignored and tensor not in own and can_be_copied(tensor)
    }:
        group = Group.resolve(process_group, next(iter(shared.values())).device)
        with named("Copying rank 0's model" if with_parameters else "sync_buffers"):
            with comparing(group, "models") as facts:
                facts += (f"{name}: {describe(tensor)}" for name, tensor in shared.items())
            broadcast_tensors(group, list(shared.values()), source=0)
    if with_parameters and any(is_dtensor(tensor) for _, tensor in tensors):
        left = {f"model.{name}" for name in ignored}
        dtensors = {name: each for name, each in dtensors_in([model]).items() if name not in left}
        with named("Copying rank 0's model"):
            everyone = with_meshes(Group.resolve(process_group), dtensors.values())
            copy_from_first_replica(dtensors, distribute(everyone, dtensors))


class DataParallel(nn.Module):
    """Stands where DDP would at stage 2: it has `no_sync`, and keeps the buffers equal.

    The optimizers average the gradients. Building this communicates nothing; see `sync_module`.

    Args:
        module: The model.
        optimizers: The sharded optimizers that train it.
        process_group: The ranks that hold copies of it. By default, all.
        sync_buffers: When all ranks take rank 0's buffers. "forward" is when DDP does: before each
            forward pass that follows one which led to an average. "step" leaves it to the
            optimizers, which do so after backward and in `step`; one rank can then evaluate alone,
            and the wrapper need not be called. None is never.
        ignored: The names of buffers that are each rank's own.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[ShardedOptimizer] = (),
        process_group: GroupOrMesh = None,
        sync_buffers: Literal["forward", "step"] | None = "forward",
        ignored: Collection[str] = (),
    ) -> None:
        if sync_buffers not in ("forward", "step", None):
            raise ValueError(
                f"sync_buffers must be 'forward', 'step' or None, not {sync_buffers!r}."
            )
        super().__init__()
        self.module = module
        # False inside `no_sync`.
        self.is_syncing = True
        # Whether the next forward pass begins with a broadcast.
        self.buffers_are_due = True
        self._given_optimizers, self._syncs_in_forward = list(optimizers), sync_buffers == "forward"
        self._process_group_of_buffers, self._ignored_buffers = process_group, ignored
        for optimizer in optimizers:
            left = ignored if sync_buffers == "step" else None
            optimizer._engine.replica.choose_buffers(module, left)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._before_forward()
        return self.module(*args, **kwargs)

    @torch_private.never_compiled
    def _before_forward(self) -> None:
        if self.buffers_are_due and self._syncs_in_forward:
            _broadcast(self.module, self._process_group_of_buffers, self._ignored_buffers)
        self.buffers_are_due = torch.is_grad_enabled() and self.is_syncing

    def sharded_optimizers(self) -> Sequence[ShardedOptimizer]:
        """Those that `no_sync` holds back. Override it if they change."""
        return self._given_optimizers

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside only accumulate; the next one outside, or `step`, averages."""
        with ExitStack() as stack:
            for optimizer in self.sharded_optimizers():
                stack.enter_context(optimizer.no_sync())
            before, self.is_syncing = self.is_syncing, False
            try:
                yield
            finally:
                self.is_syncing = before
