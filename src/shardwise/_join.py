"""torch's Join: a rank that has run out of inputs goes on reducing and updating its shard."""

import weakref

from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.utils.hooks import RemovableHandle

from shardwise import _torch_private
from shardwise._engine import Engine
from shardwise._gradients.choice import find_wrappers
from shardwise._gradients.roll_call import Call, Operation


class ShardJoinHook(JoinHook):
    """Join runs `main_hook` once for each notice from its first joinable.

    If that is one of our optimizers, each roll call gives notice. If it is DDP, each forward pass
    does, and each of our optimizers then makes exactly one roll call.
    """

    def __init__(self, joinable: Joinable, engine: Engine, counts_joined_ranks: bool) -> None:
        self._joinable, self._engine = joinable, engine
        self._forward_hooks: list[RemovableHandle] = []
        self._steps_at_forward: int | None = None
        if engine.sharded is None:
            return
        coordinator = engine.sharded.coordinator
        if engine.choice.decide() == 1:
            # Weakly, since Join skips `post_hook` when it is disabled or left by an exception.
            method = weakref.WeakMethod(self._before_forward)
            for wrapper in find_wrappers(engine.buffers.index_of):
                hook = wrapper.register_forward_pre_hook(lambda *_: (method() or _nothing)())
                weakref.finalize(self, hook.remove)
                self._forward_hooks.append(hook)
        if not self._forward_hooks:
            coordinator.counts_joined_ranks = counts_joined_ranks
            coordinator.join_notices.append(weakref.WeakMethod(self._notify))

    def _notify(self) -> bool:
        """Whether this optimizer is the one that gives notice."""
        Join.notify_join_context(self._joinable)
        return _torch_private.is_first_joinable(self._joinable)

    def _before_forward(self) -> None:
        sharded = self._engine.sharded
        assert sharded is not None
        is_enabled = _torch_private.is_join_enabled(self._joinable)
        if is_enabled and self._steps_at_forward == self._engine.steps:
            sharded.coordinator.call(Call(Operation.IDLE, sharded.serial))
        self._steps_at_forward = self._engine.steps

    def main_hook(self) -> None:
        sharded = self._engine.sharded
        if sharded and (self._forward_hooks or _torch_private.is_first_joinable(self._joinable)):
            sharded.coordinator.serve_once()

    def post_hook(self, is_last_joiner: bool) -> None:
        if self._engine.sharded is None:
            return
        while self._forward_hooks:
            self._forward_hooks.pop().remove()
        self._engine.sharded.coordinator.join_notices.clear()
        self._engine.end_join(is_last_joiner)


def _nothing() -> None:
    return None
