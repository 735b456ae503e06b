"""The coordinator, which keeps the ranks of a process group in step for all its optimizers."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from shardwise._comm.control import PeerError
from shardwise._comm.group import Group, OutOfStepError, named
from shardwise._comm.plan import NEGOTIATE, Plan, Report
from shardwise._comm.router import Transports
from shardwise._comm.sync import SyncPoint, fingerprint, gather_objects, sync_ranks
from shardwise._grads import out_of_step
from shardwise._grads.calls import FOR_A_READ, SCHEDULED, Call, Operation, Participants
from shardwise._grads.consistency import read_hyperparameters
from shardwise._grads.grad_tensor import refuse_in_backward
from shardwise._grads.local_grad import EDITED_APART
from shardwise._grads.reduce_scatter import (
    HOLDS_GRADIENTS,
    Conditions,
    Progress,
    Reduction,
    Schedule,
    hook_timeout,
    warn_if_compiled_whole,
)
from shardwise._grads.reducer import Reducer, due_in_replicas
from shardwise._grads.replica_sync import ReplicaSync
from shardwise._grads.shards import ABSENT, ZERO
from shardwise._utils import timeouts, torch_private
from shardwise._utils.devices import CPU

_STEPS = (Operation.STEP, Operation.PLAIN_STEP)
_OPERATIONS = list(Operation)
# A rank's shards of one optimizer's gradients are freed between steps from this size on. With
# DTensors it is a sixteenth, since their backward passes have many exchanges anyway.
_LEAST_FREED_BYTES = 256 << 20
_KEEPS_ON_HOST = "moves the gradients that it has cleared to the host"

# By the group's identity.
_by_group: "weakref.WeakValueDictionary[object, Coordinator]" = weakref.WeakValueDictionary()


def coordinator_for(group: Group) -> "Coordinator":
    """Return the group's coordinator, or a new one on all ranks if any has lost it. Collective."""
    known = _by_group.get(group.identity)
    next_id = known.next_id if known and known.reducers and not known.failure else -1
    is_agreed = not sync_ranks(group, "a new optimizer", next_id=next_id).differs("next_id")
    group.restart_script_collectives()
    if known and is_agreed and next_id >= 0:
        return known
    if known:
        for reducer in known.reducers.values():
            reducer.close("was dropped, or failed, on another rank")
    fresh = _by_group[group.identity] = Coordinator(group)
    return fresh


@dataclass
class BackwardPass:
    """A backward pass that has reached one of our hooks, until its reduction ends."""

    call: Call
    sync_point: SyncPoint
    # A wait for a bucket blocks the host, as on a CPU.
    blocks_host: bool
    # The script's count of collectives as it began.
    collectives: int
    # A weak reference to its final callback, which autograd frees if the pass raises.
    end: Callable[[], object] = lambda: None
    # None while some rank has not entered the sync point.
    reduction: Reduction | None = None
    # The reduction's, by optimizer, for the hooks.
    progress: dict[int, Progress] = field(default_factory=dict)


class _Hooked(NamedTuple):
    """What a rank knows of a backward pass at its first hook."""

    # The model may make collectives of its own in it.
    has_collectives: bool
    blocks_host: bool


class Coordinator:
    """Runs the sync points and the reductions of one process group.

    One backward pass can reach several optimizers, in another order on each rank, so they share one
    coordinator and one reduction.

    Invariant: no rank launches a collective of the training loop before a sync point has shown that
    all ranks launch the same one, on the same optimizers, layouts and pending ops. A difference
    raises on every rank, with two exceptions:

    - A reduction goes first. A rank that came for something else takes part in it, and then repeats
      its call. That serves a rank whose backward pass reached no parameter, or that is in Join.
    - A rank that came late to a reduction copies the others' pending ops, which it could not have
      computed.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.transports: Transports = {}
        self._reducers: dict[int, Reducer] = {}
        self._schedules: dict[int, Schedule] = {}
        self.next_id = 0
        # What went wrong in an exchange, after which the ranks cannot go on.
        self.failure: str | None = None
        # Autograd has a thread for each device.
        self.lock = threading.RLock()
        self.backward: BackwardPass | None = None
        # Inside torch's Join, one of these tells the joined ranks of each sync point.
        self.join_notices: list[weakref.WeakMethod[Callable[[], bool]]] = []
        self.counts_joined_ranks = True
        # This rank took part in the last reduction late, so it may have missed pending ops.
        self._came_late = False
        # The script has called `full_grad` since its last collective call.
        self.has_read = False
        # By optimizer, the backward passes that began with it, until it is found compiled whole.
        self._passes: dict[int, int] = {}
        # By the count of the script's collectives between two backward passes: whether the second
        # has ever had any. A model that begins to make some shows it in forward, by a new count.
        self._has_collectives: dict[int, bool] = {}
        # What this rank said of the plan for its backward pass, until the ranks have agreed.
        self._report: Report | None = None
        self._open_sync_points = 0
        self._dropped: list[Reducer] = []

    # Backward.

    def begin_backward(self, reducer: Reducer) -> None:
        """Enter the sync point of a reduction, from the first hook of a backward pass."""
        if (key := reducer.optimizer_id) in self._passes:
            self._passes[key] += 1
            # Looking walks the heap, so it is done ever more rarely.
            if self._passes[key].bit_count() == 1 and warn_if_compiled_whole(reducer.parameters):
                del self._passes[key]
        self._refresh()
        reducer.preallocate()
        call = Call(Operation.BACKWARD, reducer.optimizer_id, SCHEDULED)
        blocks_host = self.group.is_gloo_on_cpu(reducer.router.device)
        collectives = self.group.script_collectives.count()
        has_collectives = self._has_collectives.get(collectives, True)
        with self._keeping_reducers():
            sync_point = self._enter(call, hooked=_Hooked(has_collectives, blocks_host))
            backward = BackwardPass(call, sync_point, blocks_host, collectives)
            # On any device, a rank may wait in the model's collective before its first gradient.
            timeout = hook_timeout(blocks_host) if blocks_host or has_collectives else None
            with self.exchanging(Operation.BACKWARD):
                all_present = sync_point.wait(timeout, HOLDS_GRADIENTS)
            if all_present:
                self._reduction_of(backward)
            self.backward = backward

        def end() -> None:
            with self.lock:
                if self.backward is backward:
                    self._end_backward(backward, has_raised=False)

        backward.end = weakref.ref(end)
        torch_private.after_outermost_backward(end)

    def on_gradient_ready(self, reducer: Reducer, index: int) -> None:
        """Launch the buckets that this gradient completes, if all ranks are in the reduction."""
        if (backward := self.backward) is None or (reduction := backward.reduction) is None:
            return
        if reduction.mark_ready(reducer.optimizer_id, index):
            with self.exchanging(Operation.BACKWARD):
                reduction.launch_ready()

    def _end_backward(self, backward: BackwardPass, has_raised: bool) -> None:
        known, before = self._has_collectives, backward.collectives
        known[before] = known.get(before, False) or self.group.script_collectives.count() != before
        with self._keeping_reducers():
            self.backward = None
            reduction = self._reduction_of(backward)
        with self.exchanging(Operation.BACKWARD):
            self._finish(reduction, has_raised)

    def _reduction_of(self, backward: BackwardPass) -> Reduction:
        """Return the pass's reduction, and first wait for the other ranks if it has not begun."""
        if backward.reduction is None:
            sync_point = self._complete(backward.call, backward.sync_point)
            with self.exchanging(Operation.BACKWARD):
                backward.reduction = self._start_reduction(sync_point, False, backward.blocks_host)
            backward.progress = backward.reduction.progress
        return backward.reduction

    def _start_reduction(
        self, sync_point: SyncPoint, joined: bool = False, blocks_host: bool = False
    ) -> Reduction:
        first = _first_call(sync_point)
        assert first is not None
        has_gathers = bool(sync_point.highest("has_weights"))
        is_on_device = not self.group.is_gloo_on_cpu(
            self._reducers[first.optimizer_id].router.device
        )
        has_collectives = is_on_device and sync_point.highest("has_collectives") > 0
        return Reduction(
            self.group,
            self.reducers,
            first,
            self._schedules[first.optimizer_id],
            self._participants(sync_point, joined),
            Conditions(has_gathers, has_collectives, self._uneven(sync_point)),
            self._agree_on_plan(sync_point) if has_gathers else None,
            blocks_host,
        )

    def _agree_on_plan(self, sync_point: SyncPoint) -> Plan:
        """Return the plan of a backward pass. It is empty unless all ranks began the same kind."""
        planner, (report, self._report) = self.group.sync_state.planner, (self._report, None)
        planner.has_strayed = False
        if (
            report is None
            or sync_point.differs("backward_id")
            or not sync_point.lowest("has_report")
        ):
            return Plan()
        is_shared, state = not sync_point.differs("passes"), int(sync_point.highest("plan_state"))
        return planner.agree(report, is_shared, state, self.group.control)

    def _reached(self) -> np.ndarray:
        """Return which parameters this backward pass will reach, and the same negated."""
        params = (p for each in self.reducers.values() for p in each.parameters.params)
        reached = np.array(list(map(torch_private.will_get_gradient, params)), dtype=np.int32)
        return np.stack([reached, -reached])

    def _uneven(self, sync_point: SyncPoint) -> dict[int, np.ndarray]:
        """Return, by optimizer, which parameters the pass will reach on only some ranks."""
        if sync_point.payload is None or not (differs := sync_point.payload.sum(0) > 0).any():
            return {}
        reducers = self.reducers
        ends = np.cumsum([len(each.parameters.params) for each in reducers.values()])
        return dict(zip(reducers, np.split(differs, ends), strict=False))

    def _finish(self, reduction: Reduction, has_raised: bool = False) -> None:
        for optimizer_id, used in reduction.finish().items():
            reduction.reducers[optimizer_id].after_reduction(used, has_raised)

    def reduce_now(self, reducer: Reducer, kind: int = SCHEDULED, is_late: bool = False) -> None:
        """Run a reduction outside backward. A rank that `is_late` may miss the others' next ops."""
        with self._keeping_reducers():
            sync_point = self.sync_ranks(Call(Operation.BACKWARD, reducer.optimizer_id, kind))
            with self.exchanging(Operation.BACKWARD):
                self._finish(self._start_reduction(sync_point))
            self._came_late |= is_late
        if sync_point.lowest("local_use") and sync_point.highest("local_use") > 1:
            raise OutOfStepError(EDITED_APART)

    def running_backward(self) -> BackwardPass | None:
        """Return the backward pass that is running, if any.

        If one has raised, this first ends its reduction, in which the other ranks are waiting.
        """
        with self.lock:
            backward = self.backward
            if backward and not (backward.end() and torch_private.is_in_backward()):
                self._end_backward(backward, has_raised=True)
            return self.backward

    def require_idle(self, what: str) -> None:
        """Raise if a backward pass is running. `what` names the caller's operation."""
        if self.backward is not None and self.running_backward() is not None:
            refuse_in_backward(what)

    def has_gradients(self) -> bool:
        """Tell whether any backward pass has reached this rank since the gradients were cleared."""
        return any(
            each.unreduced or each.sparse or each.shards.group_by_ops().keys() - {ABSENT, ZERO}
            for each in self.reducers.values()
        )

    # Cleared gradients.

    def free_cleared(self, reducer: Reducer) -> None:
        """Free a device's shards of the gradients if the script has cleared them all.

        Otherwise they would add to the peak, as backward begins. A rank that has yet to clear its
        own may still read them, so this waits for the others, and keeps the values on the host if
        any does not come. Only large shards are worth that exchange.
        """
        parameters, shards = reducer.parameters, reducer.shards
        if not shards.takes_memory or parameters.device == CPU or not reducer.has_grad_tensors:
            return
        total = sum(b.mean_shard * b.update_dtype.itemsize for b in parameters.buckets)
        is_large = total >= _LEAST_FREED_BYTES // (1 if parameters.mesh is None else 16)
        is_busy = self.backward is not None or any(each() for each in self.join_notices)
        if not is_large or is_busy or self.failure or parameters.options.offload_gradients:
            return
        if not reducer.is_cleared():
            return
        may_be_read = reducer.source.allows_remote_reads
        if may_be_read and dist.is_initialized():
            fields = {"optimizer": reducer.optimizer_id}
            sync_point = SyncPoint(
                self.group, "zero_grad", fields, is_counted=False, is_optional=True
            )
            with suppress(PeerError), self.lock:  # the next exchange that matters reports that
                all_present = sync_point.wait(timeouts.LATE_RANK, _KEEPS_ON_HOST)
                may_be_read = not all_present or sync_point.differs("optimizer")
        shards.free(may_be_read)

    def before_pass(self) -> None:
        """Before a stage-3 model's pass, see to what `model.zero_grad()` has cleared unseen."""
        for reducer in self.reducers.values():
            self.free_cleared(reducer)

    # Sync points.

    def sync_ranks(self, call: Call, is_fresh: bool = False, skips: bool = False) -> SyncPoint:
        """Return once all ranks have come for `call`. Meanwhile, take part in their reductions.

        `is_fresh` says that the caller has just refreshed its own reducer. `skips` says that this
        rank's step has an overflow flag, which may cancel it.
        """
        self.require_idle(call.operation.value)
        self._refresh(but=call.optimizer_id if is_fresh else None)
        with self._keeping_reducers():
            return self._complete(call, self._enter(call, skips), skips)

    def serve(self, follow: Callable[[SyncPoint, Call], None]) -> None:
        """Take part in the others' next call, as a rank that has run out of inputs in Join."""
        self._refresh()
        with self._keeping_reducers(), self.exchanging(Operation.IDLE):
            sync_point, first = self._agree(None, self._enter(None))
            if first.operation is Operation.BACKWARD:
                self._reduce_late(sync_point, joined=True)
            else:
                follow(sync_point, first)

    def _refresh(self, but: int | None = None) -> None:
        for optimizer_id, reducer in self.reducers.items():
            if optimizer_id != but:
                reducer.refresh()

    def _enter(
        self,
        call: Call | None,
        skips: bool = False,
        is_repeat: bool = False,
        hooked: "_Hooked | None" = None,
    ) -> SyncPoint:
        """Return a sync point with all that the ranks compare. None is a rank that has joined."""
        notices = [notice for each in self.join_notices if (notice := each())]
        if call and notices and not is_repeat and not any(notice() for notice in notices):
            raise RuntimeError(
                "Without DistributedDataParallel, a sharded optimizer must come first in Join's "
                "list. To join with DistributedDataParallel, put all parameters under it."
            )
        reducers, operation = self.reducers, call.operation if call else Operation.IDLE
        everyone = reducers.values()
        with self.exchanging(operation):
            pending_ops: list[object] = [each.shards.fingerprint() for each in everyone]
            if any(each.shards.has_device_factors() for each in everyone):
                # A late rank's factors are wrong, though the host cannot see that.
                pending_ops += [self._came_late, operation]
            layouts = [
                (each.parameters.signature, len(each.parameters.params)) for each in everyone
            ]
            hyperparameters = due = None
            if call and operation is Operation.STEP and call.optimizer_id in reducers:
                stepping = reducers[call.optimizer_id].parameters
                hyperparameters = fingerprint(read_hyperparameters(stepping))
            if operation in _STEPS:
                due = due_in_replicas(reducers, after_backward=False).checksum
            planner, report, reached = self.group.sync_state.planner, None, None
            has_weights = any(each.has_weights() for each in planner.gatherers.values())
            if call and hooked and has_weights:
                report = self._report = planner.report(
                    fingerprint(["reduction", call.optimizer_id])
                )
            if hooked and hooked.has_collectives and not hooked.blocks_host:
                reached = self._reached()
            # After a forward pass that left its plan, backward would too, and that costs memory.
            must_negotiate = planner.has_strayed or (hooked and hooked.has_collectives)
            fields = {
                **_fields_of(call, self.group.rank),
                "optimizers": fingerprint(list(reducers)),
                "layouts": fingerprint(layouts),
                "pending_ops": fingerprint(pending_ops),
                "hyperparameters": hyperparameters,
                "skips": skips,
                "is_hooked": hooked is not None,
                "local_use": max(
                    (each.local_grads.is_seen + each.local_grads.is_edited for each in everyone),
                    default=0,
                ),
                "state_changes": fingerprint([each.state_changes.checksum for each in everyone]),
                "due_in_replicas": due,
                "has_weights": has_weights,
                "has_collectives": is_repeat or bool(hooked and hooked.has_collectives),
                "has_report": report is not None,
                "passes": report and report.passes,
                "plan_state": report and (NEGOTIATE if must_negotiate else report.state),
                "assigned": any(each.assigned.partial_norms is not None for each in everyone),
            }
            return SyncPoint(self.group, "training", fields, operation.value, payload=reached)

    def _complete(self, call: Call, sync_point: SyncPoint, skips: bool = False) -> SyncPoint:
        """Wait at sync points until one is for `call`, and return that one."""
        while True:
            with self.exchanging(call.operation):
                sync_point, first = self._agree(call, sync_point, skips)
                if first.operation is call.operation:
                    self.has_read = False
                    return sync_point
                self._reduce_late(sync_point, joined=False)
            sync_point = self._enter(call, skips)

    def _agree(
        self, call: Call | None, sync_point: SyncPoint, skips: bool = False
    ) -> tuple[SyncPoint, Call]:
        """Wait for all ranks, and return the call that all serve now.

        Raises on all if they differ.
        """
        while sync_point.wait() and sync_point.differs("optimizers"):
            lists = gather_objects(self.group, list(self._reducers))
            for optimizer_id in self._reducers.keys() - set.intersection(*map(set, lists)):
                self.close(self._reducers[optimizer_id], "was dropped or closed on another rank")
            if not self._reducers:
                raise OutOfStepError(out_of_step.DROPPED)
            sync_point = self._enter(call, skips, is_repeat=True)

        first, reducers, joined = _first_call(sync_point), self.reducers, call is None
        if first is None:
            raise out_of_step.call_mismatch(self.group, call)
        if sync_point.differs("layouts"):
            raise OutOfStepError(out_of_step.LAYOUTS)
        if first.optimizer_id not in reducers:
            raise OutOfStepError(out_of_step.DROPPED)
        if sync_point.highest("is_hooked") and sync_point.lowest("backward_argument") == FOR_A_READ:
            raise OutOfStepError(out_of_step.READ_WHILE_ACCUMULATING)
        if first.operation in _STEPS:
            self._sync_replicas(sync_point, joined)
        if first.operation is Operation.STEP and sync_point.differs("hyperparameters"):
            stepping = reducers[first.optimizer_id]
            raise out_of_step.hyperparameter_mismatch(self.group, stepping, joined)
        if sync_point.differs("pending_ops"):
            is_waiting = call is not None and call.operation is not first.operation
            lateness = 3 if joined else 2 if is_waiting else int(self._came_late)
            out_of_step.reconcile_pending_ops(self.group, reducers, lateness, joined)
        self._came_late = False

        # All ranks are present, so what had to wait for that can be done.
        for reducer in reducers.values():
            if (device := reducer.parameters.device) not in (None, reducer.router.device):
                reducer.router.connect(device)
            if reducer.full_grads.kept and reducer.full_grads.written():
                with reducer.source.changing(device):
                    reducer.full_grads.reshard_writes(reducer.parameters.group_of)
        return sync_point, first

    def _sync_replicas(self, sync_point: SyncPoint, joined: bool) -> None:
        """Before a step, sync what has changed in the rest of the models since backward."""
        reducers = self.reducers
        if sync_point.highest("due_in_replicas") > 0:
            participants = self._participants(sync_point, joined)
            due = due_in_replicas(reducers, after_backward=False)
            sync = ReplicaSync(self.group, reducers, due, after_backward=False)
            sync.run(not sync_point.differs("due_in_replicas"), participants)
        for reducer in reducers.values():
            if reducer.replica.refusal:
                raise OutOfStepError(reducer.replica.refusal)

    def _reduce_late(self, sync_point: SyncPoint, joined: bool) -> None:
        """Take part in a reduction that other ranks have begun without this one."""
        has_read, self.has_read = self.has_read, False
        self._finish(self._start_reduction(sync_point, joined))
        self._came_late = True
        if has_read and not joined:
            warnings.warn(out_of_step.READ_TOO_EARLY, stacklevel=2)

    def _participants(self, sync_point: SyncPoint, joined: bool) -> Participants:
        """Work out which ranks contribute. Inside Join it may be collective."""
        divisor, is_any_joined = self.group.size, sync_point.has("joined")
        if is_any_joined and not self.counts_joined_ranks:
            count = self.group.all_reduce_(torch.tensor([int(joined)], device="cpu"), "sum")
            divisor -= int(count)
        # As under DDP, in Join the buffers are those of the last rank that has inputs.
        is_in_join = any(notice() for notice in self.join_notices)
        source = int(sync_point.highest("active_rank")) if is_in_join else 0
        return Participants(divisor, source, joined, is_any_joined)

    @contextmanager
    def exchanging(self, operation: Operation) -> Iterator[None]:
        """Surround communication. After a failure in it all further calls raise.

        Nobody then knows which messages are still in flight. An `OutOfStepError` is no such
        failure.
        """
        if self.failure is not None:
            raise RuntimeError(
                f"{operation.value} cannot run, because an earlier exchange between the ranks "
                f"failed ({self.failure}). Restart the job from a checkpoint."
            )
        try:
            with self.lock, named(operation.value):
                yield
        except OutOfStepError:
            raise
        except BaseException as error:
            self.failure, self.backward = f"{type(error).__name__} in {operation.value}", None
            self.group.sync_state.planner.abandon()
            for transport in self.transports.values():
                transport.abandon()
            raise

    # Optimizers that come and go.

    @property
    def reducers(self) -> dict[int, Reducer]:
        """The open reducers, by optimizer id.

        A copy, since the collector may drop one at any time.
        """
        return dict(self._reducers)

    def register(self, reducer: Reducer) -> None:
        key = reducer.optimizer_id = self.next_id
        self._reducers[key], self._schedules[key], self._passes[key] = reducer, Schedule(), 0
        self.next_id += 1

    def close(self, reducer: Reducer, reason: str) -> None:
        for by_id in self._reducers, self._schedules, self._passes:
            by_id.pop(reducer.optimizer_id, None)
        reducer.close(reason)

    def drop(self, reducer: Reducer) -> None:
        """Close a reducer as soon as that is safe. The collector calls this, on any thread."""
        self._dropped.append(reducer)
        if self.lock.acquire(blocking=False):
            try:
                self._close_dropped()
            finally:
                self.lock.release()

    def _close_dropped(self) -> None:
        is_awaited = self.backward is not None and self.backward.reduction is None
        while self._dropped and not (self._open_sync_points or is_awaited):
            self.close(self._dropped.pop(), "was dropped")

    @contextmanager
    def _keeping_reducers(self) -> Iterator[None]:
        """Put off closing dropped reducers.

        What a rank says at a sync point must hold until it has acted on it.
        """
        with self.lock:
            self._open_sync_points += 1
            try:
                yield
            finally:
                self._open_sync_points -= 1
                self._close_dropped()


def _fields_of(call: Call | None, rank: int) -> dict[str, float | None]:
    """Return a call as the fields of a sync point.

    A reduction has fields apart, as it goes first.
    """
    backward = call if call and call.operation is Operation.BACKWARD else None
    other = None if backward else call
    return {
        "backward_id": backward.optimizer_id if backward else None,
        "backward_argument": backward.argument if backward else None,
        "other_operation": _OPERATIONS.index(other.operation) if other else None,
        "other_id": other.optimizer_id if other else None,
        "other_argument": other.argument if other else None,
        "joined": None if call else rank,
        "active_rank": rank if call else None,
    }


def _first_call(sync_point: SyncPoint) -> Call | None:
    """Return the call that all ranks serve first, or None if their calls cannot be reconciled."""
    if sync_point.has("backward_id"):
        operation, prefix = Operation.BACKWARD, "backward"
    elif sync_point.differs("other_operation", "other_id", "other_argument"):
        return None
    else:
        operation, prefix = _OPERATIONS[int(sync_point.lowest("other_operation"))], "other"
    optimizer_id = int(sync_point.lowest(f"{prefix}_id"))
    return Call(operation, optimizer_id, sync_point.highest(f"{prefix}_argument"))
