"""torch's Join: a rank that has run out of inputs goes on reducing and updating its shard."""

import weakref

import torch
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.utils.hooks import RemovableHandle

from shardwise._comm.sync import SyncPoint
from shardwise._grads.calls import Call, Operation
from shardwise._grads.replica_sync import copy_parameters
from shardwise._grads.stage_choice import find_ddp
from shardwise._optim import step
from shardwise._optim.engine import Engine, live_engines
from shardwise._utils import torch_private


class ShardJoinHook(JoinHook):
    """Has a rank that has run out of inputs take part in each of the others' sync points.

    Join runs `main_hook` once for each notice from its first joinable, so notices and sync points
    must pair up. If the first is one of our optimizers, each sync point gives notice. If it is DDP,
    each forward pass does, and each of our optimizers then holds exactly one sync point a pass.
    """

    def __init__(self, joinable: Joinable, engine: Engine, counts_joined_ranks: bool) -> None:
        self._joinable, self._engine, self._coordinator = joinable, engine, engine.coordinator
        self._forward_hooks: list[RemovableHandle] = []
        self._steps_at_forward: int | None = None
        if engine.group.size == 1:
            return
        engine.refuse_with_dtensors("Join", "Give every rank the same number of batches.")
        engine.joins.add(self)
        if engine.choice.decide() == 1:
            # Weakly, since Join skips `post_hook` when it is disabled or left by an exception.
            method = weakref.WeakMethod(self._before_forward)
            for wrapper in find_ddp(engine.parameters):
                hook = wrapper.register_forward_pre_hook(lambda *_: (call := method()) and call())
                weakref.finalize(self, hook.remove)
                self._forward_hooks.append(hook)
        if not self._forward_hooks:
            self._coordinator.counts_joined_ranks = counts_joined_ranks
            self._coordinator.join_notices.append(weakref.WeakMethod(self._notify))

    def _notify(self) -> bool:
        """Give Join notice, and tell whether this optimizer is the one whose notices count."""
        Join.notify_join_context(self._joinable)
        return bool(torch_private.is_first_joinable(self._joinable))

    def _before_forward(self) -> None:
        is_enabled = torch_private.is_join_enabled(self._joinable)
        if is_enabled and self._steps_at_forward == self._engine.steps:
            self._engine.sync_ranks(Operation.IDLE)
        self._steps_at_forward = self._engine.steps

    def main_hook(self) -> None:
        is_served = self._forward_hooks or torch_private.is_first_joinable(self._joinable)
        if self._engine.group.size > 1 and is_served:
            for engine in list(live_engines):
                engine.unsharded.before_step()
            self._coordinator.serve(self._follow)

    def post_hook(self, is_last_joiner: bool) -> None:
        """Ranks that ran out of inputs early catch up with the last."""
        engine = self._engine
        if engine.group.size == 1:
            return
        while self._forward_hooks:
            self._forward_hooks.pop().remove()
        self._coordinator.join_notices.clear()
        engine.joins.discard(self)
        if is_last_joiner:
            call = Call(Operation.END_JOIN, engine.reducer.optimizer_id)
            sync_point = self._coordinator.sync_ranks(call)
            with engine.exchanging(Operation.END_JOIN):
                self._follow(sync_point, call)
        else:
            self._coordinator.serve(self._follow)

    def _follow(self, sync_point: SyncPoint, call: Call) -> None:
        """Do this rank's part in another rank's call, to any optimizer of the process group."""
        reducer, operation = self._coordinator.reducers[call.optimizer_id], call.operation
        engine = next(each for each in live_engines if each.reducer is reducer)
        with engine.working():
            is_sharded = engine.gradients() is engine.sharded
            if operation is Operation.STEP:
                engine.parameters.refresh(rebind=True)
                engine.ignored.clear()
                step.update_and_gather(engine, sync_point, {}, None)
            elif operation is Operation.END_JOIN:
                step.copy_hyperparameters(engine, sync_point)
                if reducer.stands_in_for_ddp:
                    last = int(sync_point.highest("active_rank"))
                    copy_parameters(engine.group, engine.replica, source=last)
            elif operation is Operation.OWN_NORM and is_sharded:
                engine.ignored.clear()
                engine.ignored.add_to_norm(
                    torch.zeros((), device=engine.router.device), call.argument
                )
            elif operation is Operation.FULL_GRAD and is_sharded:
                engine.sharded.gather(int(call.argument))
            elif operation is Operation.EXPOSE and is_sharded:
                engine.sharded.apply_pending_ops()
            elif operation not in (Operation.CLIP, Operation.IDLE, Operation.PLAIN_STEP):
                raise RuntimeError(
                    f"Another rank called {operation.value} after this one ran out of inputs. "
                    "Call it outside Join."
                )
