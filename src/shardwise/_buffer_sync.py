"""Keeping module buffers, such as BatchNorm's statistics, equal where there is no DDP to do it."""

import weakref
from typing import Any

from torch import nn
from torch.distributed.algorithms.join import JoinHook

from shardwise._optimizer import ShardedOptimizer
from shardwise._sync import sync_buffers
from shardwise._transport.group import Group, named


def keep_buffers_equal(model: nn.Module, optimizer: ShardedOptimizer) -> None:
    """Give all ranks rank 0's buffers after each of the optimizer's steps at stage 2."""
    if next(model.buffers(), None) is None:
        return
    if "join_hook" not in vars(optimizer):
        keeper = _Keeper(optimizer)
        optimizer.register_step_post_hook(keeper.after_step)
        vars(optimizer)["join_hook"] = keeper
    vars(optimizer)["join_hook"].models.append(model)


class _Keeper:
    """Stands in for `join_hook`, since a rank that has run out of inputs calls no `step`."""

    def __init__(self, optimizer: ShardedOptimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.models = nn.ModuleList()
        # Weakly, since Join skips `post_hook` when it is disabled or left by an exception.
        self.joins: weakref.WeakSet[JoinHook] = weakref.WeakSet()

    def after_step(self, optimizer: Any, *_: Any) -> None:
        if optimizer.stage == 2 and not self.joins:
            sync_buffers(self.models, optimizer.process_group)

    def __call__(self, **kwargs: Any) -> JoinHook:
        optimizer = self._optimizer()
        assert optimizer is not None
        return _JoinHook(type(optimizer).join_hook(optimizer, **kwargs), optimizer, self)


class _JoinHook(JoinHook):
    def __init__(self, inner: JoinHook, optimizer: ShardedOptimizer, keeper: _Keeper) -> None:
        self._inner, self._optimizer, self._keeper = inner, optimizer, keeper
        keeper.joins.add(self)

    def main_hook(self) -> None:
        self._inner.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        """As under DDP, all ranks end with the buffers of the one that trained longest."""
        self._inner.post_hook(is_last_joiner)
        self._keeper.joins.discard(self)
        if self._optimizer.stage == 2:
            group = Group.resolve(self._optimizer.process_group, self._optimizer.join_device)
            with named("The end of Join"):
                (source,) = group.all_reduce([group.rank if is_last_joiner else -1], "max")
                group.copy_tensors(list(self._keeper.models.buffers()), int(source))
