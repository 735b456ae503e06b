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

from shardwise._comm.channel import OutOfStepError, named
from shardwise._comm.group import Group
from shardwise._comm.router import Transports
from shardwise._comm.sync import Meeting, fingerprint, gather_objects, meet
from shardwise._grads import calls
from shardwise._grads.calls import Call, Operation
from shardwise._grads.edits import ABSENT, ZERO
from shardwise._grads.grad_tensor import refuse_in_backward
from shardwise._grads.member import Member
from shardwise._grads.reduce_scatter import Reduction
from shardwise._grads.replica_sync import ReplicaSync
from shardwise._params import hyperparameters
from shardwise._utils import torch_private

# A hook on a CPU waits this long for another rank, which may be blocked in a collective of the
# model's own that needs this one. It then goes on, and leaves its gradients to the end of backward.
PATIENCE_SECONDS = 2.0
_STEPS = (Operation.STEP, Operation.PLAIN_STEP)

_by_group: "weakref.WeakValueDictionary[dist.ProcessGroup | None, Coordinator]" = (
    weakref.WeakValueDictionary()
)


def coordinator_for(group: Group) -> "Coordinator":
    """Collective. A rank may have collected the last one already; then all start afresh."""
    known = _by_group.get(group.process_group)
    serial = known.next_serial if known and known.members and not known.failure else -1
    if not meet(group, "a new optimizer", serial=serial).differs("serial") and serial >= 0:
        assert known is not None
        return known
    for member in list(known.members.values()) if known else ():
        member.close("was dropped, or failed, on another rank")
    fresh = _by_group[group.process_group] = Coordinator(group)
    return fresh


@dataclass
class BackwardPass:
    """A backward pass that has reached one of our hooks, until its reduction ends."""

    call: Call
    meeting: Meeting
    patience: float | None
    # Its callback, which autograd frees if the pass raises.
    end: Callable[[], object] = lambda: None
    # None while some rank has not come to the meeting.
    reduction: Reduction | None = None


class Coordinator:
    """The meetings and reductions of one process group."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.transports: Transports = {}
        self._members: dict[int, Member] = {}
        self.next_serial = 0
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
        self._dropped: list[Member] = []

    def enrol(self, member: Member) -> None:
        member.serial, self._members[self.next_serial] = self.next_serial, member
        self.next_serial += 1

    def close(self, member: Member, reason: str) -> None:
        self._members.pop(member.serial, None)
        member.close(reason)

    def drop(self, member: Member) -> None:
        """From the collector, at any time and on any thread."""
        self._dropped.append(member)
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
    def _keeping_members(self) -> Iterator[None]:
        """What a rank announces at a meeting must hold until it has acted on it."""
        with self.lock:
            self._meetings_under_way += 1
            try:
                yield
            finally:
                self._meetings_under_way -= 1
                self._close_dropped()

    @property
    def members(self) -> dict[int, Member]:
        """A copy, since the collector may drop an optimizer at any time."""
        return dict(self._members)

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

    def meet(self, call: Call, is_fresh: bool = False, skips: bool = False) -> Meeting:
        """Return once all ranks have come for `call`. Meanwhile, serve the others' calls.

        `is_fresh` spares the caller's optimizer a second look at its parameters. `skips` says that
        this rank's step has a flag which may cancel it.
        """
        self.require_idle(call.operation.value)
        self._refresh(but=call.serial if is_fresh else None)
        with self._keeping_members():
            return self._see_through(call, self._open(call, skips), skips)

    def serve(self, follow: Callable[[Meeting, Call], None]) -> None:
        """One meeting, for a rank that has run out of inputs in Join."""
        self._refresh()
        with self._keeping_members():
            meeting = self._open(None)
            with self.exchanging(Operation.IDLE):
                meeting, first = self._agree(None, meeting)
                if not self._take_part(meeting, first, joined=True):
                    follow(meeting, first)

    def _refresh(self, but: int | None = None) -> None:
        for serial, member in self.members.items():
            if serial != but:
                member.refresh()

    def _open(self, call: Call | None, skips: bool = False) -> Meeting:
        notices = [notice for notice in (each() for each in self.join_notices) if notice]
        if call and notices and not any(notice() for notice in notices):
            raise RuntimeError(
                "Without DistributedDataParallel, a sharded optimizer must come first in Join's "
                "list. To join with DistributedDataParallel, put all parameters under it."
            )
        with self.exchanging(call.operation if call else Operation.IDLE):
            return self._announce(call, skips)

    def _announce(self, call: Call | None, skips: bool) -> Meeting:
        members, operation = self.members, call.operation if call else Operation.IDLE
        shards = [member.local.shards for member in members.values()]
        notes: list[object] = [each.fingerprint() for each in shards]
        if any(each.has_device_factors() for each in shards):
            # A late rank's factors are wrong, though the host cannot see that.
            notes += [self._came_late, operation]
        is_step = call is not None and operation is Operation.STEP and call.serial in members
        stepping = call and is_step and hyperparameters.read(members[call.serial].parameters)
        layouts = [
            (each.parameters.signature, len(each.parameters.params)) for each in members.values()
        ]
        fields = {
            **calls.fields_of(call, self.group.rank),
            "members": fingerprint(list(members)),
            "layouts": fingerprint(layouts),
            "notes": fingerprint(notes),
            "hyperparameters": fingerprint(stepping) if is_step else None,
            "skips": skips,
            "replicas": self._replicas().checksum if operation in _STEPS else None,
            "has_weights": bool(self.group.meetings.servers),
            "assigned": any(each.local.assigned.powers is not None for each in members.values()),
        }
        return Meeting(self.group, "training", fields, operation.value)

    def _see_through(self, call: Call, meeting: Meeting, skips: bool = False) -> Meeting:
        while True:
            with self.exchanging(call.operation):
                meeting, first = self._agree(call, meeting, skips)
                if first.operation is call.operation:
                    self.has_read = False
                    return meeting
                self._take_part(meeting, first, joined=False)
            meeting = self._open(call, skips)

    def _agree(
        self, call: Call | None, meeting: Meeting, skips: bool = False
    ) -> tuple[Meeting, Call]:
        """The call that all ranks serve now. Raises on all if they differ in anything else."""
        while meeting.wait() and meeting.differs("members"):
            lists = gather_objects(self.group, list(self._members))
            for serial in self._members.keys() - set.intersection(*map(set, lists)):
                self.close(self._members[serial], "was dropped or closed on another rank")
            if not self._members:
                raise OutOfStepError(calls.DROPPED)
            meeting = self._announce(call, skips)
        first, members = calls.first_to_serve(meeting), self.members
        if first is None:
            raise calls.mismatch(self.group, call)
        if meeting.differs("layouts"):
            raise OutOfStepError(calls.LAYOUTS)
        if first.serial not in members:
            raise OutOfStepError(calls.DROPPED)
        if first.operation in _STEPS:
            self._sync_for_step(meeting, joined=call is None)
        if first.operation is Operation.STEP and meeting.differs("hyperparameters"):
            raise calls.hyperparameter_mismatch(self.group, members[first.serial], call is None)
        if meeting.differs("notes"):
            is_waiting = call is not None and call.operation is not first.operation
            lateness = 3 if call is None else 2 if is_waiting else int(self._came_late)
            calls.reconcile_notes(self.group, members, lateness, joined=call is None)
        self._came_late = False
        for member in members.values():
            if (device := member.parameters.device) not in (None, member.route.device):
                member.route.connect(device)
            if member.local.wholes.written():
                with member.source.changing(device, is_collective=True):
                    member.local.wholes.fold(self.group)
        return meeting, first

    def _replicas(self) -> ReplicaSync:
        return ReplicaSync(self.group, self.members, after_backward=False)

    def _sync_for_step(self, meeting: Meeting, joined: bool) -> None:
        """What has changed in the rest of the models since the last reduction."""
        if meeting.highest("replicas") > 0:
            is_agreed = not (meeting.differs("replicas") or meeting.has("joined"))
            ranks = self._active_ranks(meeting, joined)
            self._replicas().run(is_agreed, ranks, self._source(meeting), joined)
        for member in self.members.values():
            if member.replica.refusal:
                raise OutOfStepError(member.replica.refusal)

    def _source(self, meeting: Meeting) -> int:
        """Whose buffers all ranks take. As under DDP, in Join it is the last that has inputs."""
        is_in_join = any(notice() for notice in self.join_notices)
        return int(meeting.highest("active_rank")) if is_in_join else 0

    def _active_ranks(self, meeting: Meeting, joined: bool) -> int:
        """Collective in Join. What a sum of gradients is divided by."""
        if self.counts_joined_ranks or not meeting.has("joined"):
            return self.group.size
        count = self.group.all_reduce_(torch.tensor([int(joined)], device="cpu"), "sum")
        return self.group.size - int(count)

    def has_gradients(self) -> bool:
        """Whether any backward pass has reached this rank since they were cleared."""
        return any(
            member.local.pending
            or member.local.sparse
            or member.local.shards.by_note().keys() - {ABSENT, ZERO}
            for member in self.members.values()
        )

    def _take_part(self, meeting: Meeting, first: Call, joined: bool) -> bool:
        """In a reduction that other ranks have begun. False for any other call."""
        if first.operation is not Operation.BACKWARD:
            return False
        has_read, self.has_read = self.has_read, False
        self._finish(self._start_reduction(meeting, joined))
        self._came_late = True
        if has_read and not joined:
            warnings.warn(calls.READ_TOO_EARLY, stacklevel=2)
        return True

    # Reductions.

    def reduce_now(
        self, member: Member, kind: int = calls.SCHEDULED, is_late: bool = False
    ) -> None:
        """A rank that `is_late` may miss the others' edits, and then copies them."""
        with self._keeping_members():
            meeting = self.meet(Call(Operation.BACKWARD, member.serial, kind))
            with self.exchanging(Operation.BACKWARD):
                self._finish(self._start_reduction(meeting))
            self._came_late |= is_late

    def begin_backward(self, member: Member) -> BackwardPass:
        """From the first hook of a backward pass."""
        member.warn_if_compiled_whole()
        self._refresh()
        member.local.make_room(member.parameters)
        call = Call(Operation.BACKWARD, member.serial)
        blocks = self.group.is_gloo_on_cpu(member.route.device)
        with self._keeping_members():
            backward = BackwardPass(call, self._open(call), PATIENCE_SECONDS if blocks else None)
            with self.exchanging(Operation.BACKWARD):
                have_all_come = backward.meeting.wait(backward.patience, insists=True)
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
        with self._keeping_members():
            self.backward = None
            reduction = self._reduction_of(backward)
        with self.exchanging(Operation.BACKWARD):
            self._finish(reduction, has_raised)

    def _reduction_of(self, backward: BackwardPass) -> Reduction:
        if backward.reduction is None:
            meeting = self._see_through(backward.call, backward.meeting)
            with self.exchanging(Operation.BACKWARD):
                backward.reduction = self._start_reduction(meeting)
        return backward.reduction

    def _start_reduction(self, meeting: Meeting, joined: bool = False) -> Reduction:
        ranks, source = self._active_ranks(meeting, joined), self._source(meeting)

        def sync(replicas: ReplicaSync, is_agreed: bool, idle: list[int]) -> None:
            replicas.run(is_agreed and not meeting.has("joined"), ranks, source, joined, idle)

        lead = int(meeting.lowest("backward_serial"))
        kind = int(meeting.highest("backward_argument"))
        patience = PATIENCE_SECONDS if meeting.highest("has_weights") else None
        return Reduction(self.group, self.members, lead, ranks, kind, patience, sync)

    def _finish(self, reduction: Reduction, has_raised: bool = False) -> None:
        for serial, used in reduction.finish().items():
            member = reduction.members[serial]
            local = member.local
            if member.is_syncing:
                local.withdraw_absent()
            if not used or member.parameters.options.reduce_in_step:
                continue
            if not member.choice.is_decided:
                member.choice.stage, member.choice.is_decided = 2, True
            if member.closed_because:
                local.clear()
            elif has_raised:  # the user may have cleared the gradients since
                local.shards.mark([index for index in used if local.handles[index] is None], ABSENT)
            else:
                local.show(used)
            if local.wholes.kept and local.owner is not None:
                local.owner.refresh_views(used)
