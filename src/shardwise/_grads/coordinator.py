"""Keeps the ranks of a process group in step, for all the optimizers on it.

One backward pass can reach several optimizers, in another order on each rank. So they share one
reduction, and the ranks meet on the control channel before anything collective.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from shardwise._comm.group import Group, OutOfStepError, named
from shardwise._comm.router import Transports
from shardwise._comm.sync import SyncPoint, fingerprint, gather_objects, sync_ranks
from shardwise._grads import calls
from shardwise._grads.calls import Call, Operation
from shardwise._grads.edits import ABSENT, ZERO
from shardwise._grads.grad_tensor import refuse_in_backward
from shardwise._grads.member import Reducer
from shardwise._grads.reduce_scatter import Reduction
from shardwise._grads.replica_sync import ReplicaSync
from shardwise._params import hyperparameters
from shardwise._utils import timeouts, torch_private

_STEPS = (Operation.STEP, Operation.PLAIN_STEP)

_by_group: "weakref.WeakValueDictionary[dist.ProcessGroup | None, Coordinator]" = (
    weakref.WeakValueDictionary()
)


def coordinator_for(group: Group) -> "Coordinator":
    """Collective. A rank may have collected the last one already; then all start afresh."""
    known = _by_group.get(group.process_group)
    optimizer_id = known.next_id if known and known.reducers and not known.failure else -1
    if (
        not sync_ranks(group, "a new optimizer", id=optimizer_id).differs("id")
        and optimizer_id >= 0
    ):
        assert known is not None
        return known
    for reducer in list(known.reducers.values()) if known else ():
        reducer.close("was dropped, or failed, on another rank")
    fresh = _by_group[group.process_group] = Coordinator(group)
    return fresh


@dataclass
class BackwardPass:
    """A backward pass that has reached one of our hooks, until its reduction ends."""

    call: Call
    sync_point: SyncPoint
    timeout: float | None
    # Its callback, which autograd frees if the pass raises.
    end: Callable[[], object] = lambda: None
    # None while some rank has not come to the meeting.
    reduction: Reduction | None = None


class Coordinator:
    """The meetings and reductions of one process group."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.transports: Transports = {}
        self._reducers: dict[int, Reducer] = {}
        self.next_id = 0
        self.failure: str | None = None
        # Autograd has a thread for each device.
        self.lock = threading.RLock()
        self.backward: BackwardPass | None = None
        # Inside torch's Join, one of these tells the joined ranks of each meeting.
        self.join_notices: list[weakref.WeakMethod[Callable[[], bool]]] = []
        self.counts_joined_ranks = True
        # This rank took part in the last reduction late, so it may have missed edits.
        self._came_late = False
        # The script has called `full_grad` since its last collective call.
        self.has_read = False
        self._meetings_under_way = 0
        self._dropped: list[Reducer] = []

    def enrol(self, reducer: Reducer) -> None:
        reducer.optimizer_id, self._reducers[self.next_id] = self.next_id, reducer
        self.next_id += 1

    def close(self, reducer: Reducer, reason: str) -> None:
        self._reducers.pop(reducer.optimizer_id, None)
        reducer.close(reason)

    def drop(self, reducer: Reducer) -> None:
        """From the collector, at any time and on any thread."""
        self._dropped.append(reducer)
        if self.lock.acquire(blocking=False):
            try:
                self._close_dropped()
            finally:
                self.lock.release()

    def _close_dropped(self) -> None:
        is_awaited = self.backward is not None and self.backward.reduction is None
        while self._dropped and not (self._meetings_under_way or is_awaited):
            self.close(self._dropped.pop(), "was dropped")

    @contextmanager
    def _keeping_reducers(self) -> Iterator[None]:
        """What a rank announces at a meeting must hold until it has acted on it."""
        with self.lock:
            self._meetings_under_way += 1
            try:
                yield
            finally:
                self._meetings_under_way -= 1
                self._close_dropped()

    @property
    def reducers(self) -> dict[int, Reducer]:
        """A copy, since the collector may drop an optimizer at any time."""
        return dict(self._reducers)

    @contextmanager
    def exchanging(self, operation: Operation) -> Iterator[None]:
        """After a failure in here, nobody knows which messages are still under way."""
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
            for transport in self.transports.values():
                transport.abandon()
            raise

    # Meetings.

    def sync_ranks(self, call: Call, is_fresh: bool = False, skips: bool = False) -> SyncPoint:
        """Return once all ranks have come for `call`. Meanwhile, serve the others' calls.

        `is_fresh` spares the caller's optimizer a second look at its parameters. `skips` says that
        this rank's step has a flag which may cancel it.
        """
        self.require_idle(call.operation.value)
        self._refresh(but=call.optimizer_id if is_fresh else None)
        with self._keeping_reducers():
            return self._see_through(call, self._open(call, skips), skips)

    def serve(self, follow: Callable[[SyncPoint, Call], None]) -> None:
        """One meeting, for a rank that has run out of inputs in Join."""
        self._refresh()
        with self._keeping_reducers():
            sync_point = self._open(None)
            with self.exchanging(Operation.IDLE):
                sync_point, first = self._agree(None, sync_point)
                if not self._take_part(sync_point, first, joined=True):
                    follow(sync_point, first)

    def _refresh(self, but: int | None = None) -> None:
        for optimizer_id, reducer in self.reducers.items():
            if optimizer_id != but:
                reducer.refresh()

    def _open(self, call: Call | None, skips: bool = False) -> SyncPoint:
        notices = [notice for notice in (each() for each in self.join_notices) if notice]
        if call and notices and not any(notice() for notice in notices):
            raise RuntimeError(
                "Without DistributedDataParallel, a sharded optimizer must come first in Join's "
                "list. To join with DistributedDataParallel, put all parameters under it."
            )
        with self.exchanging(call.operation if call else Operation.IDLE):
            return self._announce(call, skips)

    def _announce(self, call: Call | None, skips: bool) -> SyncPoint:
        reducers, operation = self.reducers, call.operation if call else Operation.IDLE
        shards = [reducer.local.shards for reducer in reducers.values()]
        pending_ops: list[object] = [each.fingerprint() for each in shards]
        if any(each.has_device_factors() for each in shards):
            # A late rank's factors are wrong, though the host cannot see that.
            pending_ops += [self._came_late, operation]
        is_step = call is not None and operation is Operation.STEP and call.optimizer_id in reducers
        stepping = call and is_step and hyperparameters.read(reducers[call.optimizer_id].parameters)
        layouts = [
            (each.parameters.signature, len(each.parameters.params)) for each in reducers.values()
        ]
        fields = {
            **calls.fields_of(call, self.group.rank),
            "optimizers": fingerprint(list(reducers)),
            "layouts": fingerprint(layouts),
            "notes": fingerprint(pending_ops),
            "hyperparameters": fingerprint(stepping) if is_step else None,
            "skips": skips,
            "replicas": self._replicas().checksum if operation in _STEPS else None,
            "has_weights": bool(self.group.sync_state.gatherers),
            "assigned": any(
                each.local.assigned.partial_norms is not None for each in reducers.values()
            ),
        }
        return SyncPoint(self.group, "training", fields, operation.value)

    def _see_through(self, call: Call, sync_point: SyncPoint, skips: bool = False) -> SyncPoint:
        while True:
            with self.exchanging(call.operation):
                sync_point, first = self._agree(call, sync_point, skips)
                if first.operation is call.operation:
                    self.has_read = False
                    return sync_point
                self._take_part(sync_point, first, joined=False)
            sync_point = self._open(call, skips)

    def _agree(
        self, call: Call | None, sync_point: SyncPoint, skips: bool = False
    ) -> tuple[SyncPoint, Call]:
        """The call that all ranks serve now. Raises on all if they differ in anything else."""
        while sync_point.wait() and sync_point.differs("optimizers"):
            lists = gather_objects(self.group, list(self._reducers))
            for optimizer_id in self._reducers.keys() - set.intersection(*map(set, lists)):
                self.close(self._reducers[optimizer_id], "was dropped or closed on another rank")
            if not self._reducers:
                raise OutOfStepError(calls.DROPPED)
            sync_point = self._announce(call, skips)
        first, reducers = calls.first_to_serve(sync_point), self.reducers
        if first is None:
            raise calls.mismatch(self.group, call)
        if sync_point.differs("layouts"):
            raise OutOfStepError(calls.LAYOUTS)
        if first.optimizer_id not in reducers:
            raise OutOfStepError(calls.DROPPED)
        if first.operation in _STEPS:
            self._sync_for_step(sync_point, joined=call is None)
        if first.operation is Operation.STEP and sync_point.differs("hyperparameters"):
            raise calls.hyperparameter_mismatch(
                self.group, reducers[first.optimizer_id], call is None
            )
        if sync_point.differs("notes"):
            is_waiting = call is not None and call.operation is not first.operation
            lateness = 3 if call is None else 2 if is_waiting else int(self._came_late)
            calls.reconcile_pending_ops(self.group, reducers, lateness, joined=call is None)
        self._came_late = False
        for reducer in reducers.values():
            if (device := reducer.parameters.device) not in (None, reducer.router.device):
                reducer.router.connect(device)
            if reducer.local.full_grads.written():
                with reducer.source.changing(device, is_collective=True):
                    reducer.local.full_grads.reshard_writes(self.group)
        return sync_point, first

    def _replicas(self) -> ReplicaSync:
        return ReplicaSync(self.group, self.reducers, after_backward=False)

    def _sync_for_step(self, sync_point: SyncPoint, joined: bool) -> None:
        """What has changed in the rest of the models since the last reduction."""
        if sync_point.highest("replicas") > 0:
            is_agreed = not (sync_point.differs("replicas") or sync_point.has("joined"))
            ranks = self._active_ranks(sync_point, joined)
            self._replicas().run(is_agreed, ranks, self._source(sync_point), joined)
        for reducer in self.reducers.values():
            if reducer.replica.refusal:
                raise OutOfStepError(reducer.replica.refusal)

    def _source(self, sync_point: SyncPoint) -> int:
        """Whose buffers all ranks take. As under DDP, in Join it is the last that has inputs."""
        is_in_join = any(notice() for notice in self.join_notices)
        return int(sync_point.highest("active_rank")) if is_in_join else 0

    def _active_ranks(self, sync_point: SyncPoint, joined: bool) -> int:
        """Collective in Join. What a sum of gradients is divided by."""
        if self.counts_joined_ranks or not sync_point.has("joined"):
            return self.group.size
        count = self.group.all_reduce_(torch.tensor([int(joined)], device="cpu"), "sum")
        return self.group.size - int(count)

    def has_gradients(self) -> bool:
        """Whether any backward pass has reached this rank since they were cleared."""
        return any(
            reducer.local.unreduced
            or reducer.local.sparse
            or reducer.local.shards.group_by_ops().keys() - {ABSENT, ZERO}
            for reducer in self.reducers.values()
        )

    def _take_part(self, sync_point: SyncPoint, first: Call, joined: bool) -> bool:
        """In a reduction that other ranks have begun. False for any other call."""
        if first.operation is not Operation.BACKWARD:
            return False
        has_read, self.has_read = self.has_read, False
        self._finish(self._start_reduction(sync_point, joined))
        self._came_late = True
        if has_read and not joined:
            warnings.warn(calls.READ_TOO_EARLY, stacklevel=2)
        return True

    # Reductions.

    def reduce_now(
        self, reducer: Reducer, kind: int = calls.SCHEDULED, is_late: bool = False
    ) -> None:
        """A rank that `is_late` may miss the others' edits, and then copies them."""
        with self._keeping_reducers():
            sync_point = self.sync_ranks(Call(Operation.BACKWARD, reducer.optimizer_id, kind))
            with self.exchanging(Operation.BACKWARD):
                self._finish(self._start_reduction(sync_point))
            self._came_late |= is_late

    def begin_backward(self, reducer: Reducer) -> BackwardPass:
        """From the first hook of a backward pass."""
        reducer.warn_if_compiled_whole()
        self._refresh()
        reducer.local.make_room(reducer.parameters)
        call = Call(Operation.BACKWARD, reducer.optimizer_id)
        blocks = self.group.is_gloo_on_cpu(reducer.router.device)
        with self._keeping_reducers():
            backward = BackwardPass(
                call, self._open(call), timeouts.BACKWARD_HOOK if blocks else None
            )
            with self.exchanging(Operation.BACKWARD):
                have_all_come = backward.sync_point.wait(backward.timeout, waits_for_laggards=True)
            if have_all_come:
                self._reduction_of(backward)
            self.backward = backward

        def end() -> None:
            with self.lock:
                if self.backward is backward:
                    self._end_backward(backward, has_raised=False)

        backward.end = weakref.ref(end)
        torch_private.after_outermost_backward(end)
        return backward

    def running_backward(self) -> BackwardPass | None:
        """First ends the reduction of a pass that raised, in which other ranks are waiting."""
        with self.lock:
            backward = self.backward
            if backward and not (backward.end() and torch_private.is_in_backward()):
                self._end_backward(backward, has_raised=True)
            return self.backward

    def require_idle(self, what: str) -> None:
        if self.backward is not None and self.running_backward() is not None:
            refuse_in_backward(what)

    def _end_backward(self, backward: BackwardPass, has_raised: bool) -> None:
        with self._keeping_reducers():
            self.backward = None
            reduction = self._reduction_of(backward)
        with self.exchanging(Operation.BACKWARD):
            self._finish(reduction, has_raised)

    def _reduction_of(self, backward: BackwardPass) -> Reduction:
        if backward.reduction is None:
            sync_point = self._see_through(backward.call, backward.sync_point)
            with self.exchanging(Operation.BACKWARD):
                backward.reduction = self._start_reduction(sync_point)
        return backward.reduction

    def _start_reduction(self, sync_point: SyncPoint, joined: bool = False) -> Reduction:
        ranks, source = self._active_ranks(sync_point, joined), self._source(sync_point)

        def sync(replicas: ReplicaSync, is_agreed: bool, idle: list[int]) -> None:
            replicas.run(is_agreed and not sync_point.has("joined"), ranks, source, joined, idle)

        lead = int(sync_point.lowest("backward_id"))
        kind = int(sync_point.highest("backward_argument"))
        timeout = timeouts.BACKWARD_HOOK if sync_point.highest("has_weights") else None
        return Reduction(self.group, self.reducers, lead, ranks, kind, timeout, sync)

    def _finish(self, reduction: Reduction, has_raised: bool = False) -> None:
        for optimizer_id, used in reduction.finish().items():
            reducer = reduction.reducers[optimizer_id]
            local = reducer.local
            if reducer.is_syncing:
                local.withdraw_absent()
            if not used or reducer.parameters.options.reduce_in_step:
                continue
            if not reducer.choice.is_decided:
                reducer.choice.stage, reducer.choice.is_decided = 2, True
            if reducer.closed_because:
                local.clear()
            elif has_raised:  # the user may have cleared the gradients since
                local.shards.mark(
                    [index for index in used if local.grad_tensors[index] is None], ABSENT
                )
            else:
                local.show(used)
            if local.full_grads.kept and local.owner is not None:
                local.owner.refresh_views(used)
