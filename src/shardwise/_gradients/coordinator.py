"""Keeps the ranks of a process group in step, for all the optimizers on it.

One backward pass can reach several optimizers, in another order on each rank. So they share one
reduction, and one roll call before anything collective.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from shardwise import _torch_private
from shardwise._gradients import disagreements
from shardwise._gradients.roll_call import Call, Operation, OutOfStepError, Roll
from shardwise._gradients.round import Round
from shardwise._sync import fingerprint
from shardwise._transport.group import Group, named
from shardwise._transport.network import Network

if TYPE_CHECKING:
    from shardwise._gradients.sharded import ShardedGradients

_shared: "weakref.WeakValueDictionary[dist.ProcessGroup | None, Coordinator]" = (
    weakref.WeakValueDictionary()
)


def coordinator_for(group: Group, transport: str) -> "Coordinator":
    """Collective. A rank may have collected the last one already; then all start afresh."""
    known = _shared.get(group.process_group)
    usable = known is not None and known.failure is None and bool(known.members)
    if group.all_agree(known.next_serial if known and usable else -1) and known and usable:
        return known
    for member in list(known.members.values()) if known else ():
        member.close("was dropped, or failed, on another rank")
    fresh = _shared[group.process_group] = Coordinator(group, transport)
    return fresh


class Coordinator:
    def __init__(self, group: Group, transport: str) -> None:
        self.group, self.network = group, Network()
        self.control = self.network.transport(group, transport, group.control_device)
        self.members: dict[int, ShardedGradients] = {}
        self.next_serial = 0
        self.failure: str | None = None
        # Autograd has a thread for each device.
        self.lock = threading.RLock()
        # Inside torch's Join, one of these tells the joined ranks of each roll call.
        self.join_notices: list[weakref.WeakMethod[Callable[[], bool]]] = []
        self.counts_joined_ranks = True
        self._round: Round | None = None
        self._end_of_backward: Callable[[], Any] = lambda: None
        # This rank took part in the last reduction late, so it may have missed edits.
        self._came_late = False

    def enrol(self, member: "ShardedGradients") -> int:
        self.members[self.next_serial] = member
        self.next_serial += 1
        return self.next_serial - 1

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
            self.failure, self._round = f"{type(error).__name__} in {operation.value}", None
            self.network.abandon()
            raise

    def call(self, call: Call, is_fresh: bool = False) -> Roll:
        """Return once all ranks have come for `call`. Meanwhile, serve the others' calls.

        `is_fresh` spares the caller's optimizer a second look at its parameters.
        """
        self.require_idle(call.operation.value)
        self._refresh(but=call.serial if is_fresh else None)
        while True:
            self._notify_joined_ranks()
            with self.exchanging(call.operation):
                roll, winner = self._take_roll(call, joined=False)
                if winner.operation is call.operation:
                    return roll
                self._follow(roll, winner, joined=False)

    def _refresh(self, but: int | None = None) -> None:
        for member in list(self.members.values()):
            if member.serial != but:
                member.refresh()
                member.parameters.refresh()

    def _notify_joined_ranks(self) -> None:
        notices = [notice for notice in (each() for each in self.join_notices) if notice]
        if notices and not any(notice() for notice in notices):
            raise RuntimeError(
                "Without DistributedDataParallel, a sharded optimizer must come first in Join's "
                "list. To join with DistributedDataParallel, put all parameters under it."
            )

    def serve_once(self) -> None:
        """For a rank that has run out of inputs in Join."""
        self._refresh()
        with self.exchanging(Operation.IDLE):
            self._follow(*self._take_roll(None, joined=True), joined=True)

    def _take_roll(self, call: Call | None, joined: bool) -> tuple[Roll, Call]:
        while (roll := Roll(self.control, self._own_fields(call, joined))).differs("members"):
            everywhere = set.intersection(*map(set, self.group.gather_objects(list(self.members))))
            for serial in self.members.keys() - everywhere:
                self.members[serial].close("was dropped or closed on another rank")
            if not self.members:
                raise disagreements.dropped()
        winner = roll.winner()
        if winner is None:
            raise disagreements.of_calls(self.group, call)
        if roll.differs("layouts"):
            raise disagreements.of_layouts()
        if winner.serial not in self.members:
            raise disagreements.dropped()
        if winner.operation is Operation.NORM:
            return roll, winner
        if winner.operation is Operation.STEP and roll.differs("hyperparameters"):
            raise disagreements.of_hyperparameters(self.group, self.members[winner.serial], joined)
        if roll.differs("edits"):
            is_waiting = call is None or call.operation is not winner.operation
            lateness = 3 if joined else 2 if is_waiting else int(self._came_late)
            disagreements.settle_edits(self.group, self.members, lateness, joined)
        self._came_late = False
        for member in self.members.values():
            member.follow_device()
        return roll, winner

    def _own_fields(self, call: Call | None, joined: bool) -> dict[str, float]:
        members = list(self.members.values())
        fields = {
            "members": fingerprint(str([member.serial for member in members])),
            "layouts": fingerprint(str([member.layout_facts() for member in members])),
            "edits": fingerprint(str([member.local.ledger.fingerprint() for member in members])),
            "joined" if joined else "active_rank": self.group.rank,
        }
        if call is None:
            return dict(fields)
        if call.operation is Operation.STEP and call.serial in self.members:
            values = self.members[call.serial].parameters.hyperparameters()
            fields["hyperparameters"] = fingerprint(str(values))
        return {**fields, **call.fields(self.group.rank)}

    def _follow(self, roll: Roll, winner: Call, joined: bool) -> None:
        if winner.operation is Operation.BACKWARD:
            self._start_round(roll, joined)
            self._finish_round()
            self._came_late = True
        else:
            self.members[winner.serial].follow(roll, winner)

    def _start_round(self, roll: Roll, joined: bool = False) -> Round:
        ranks = self.group.size
        if roll.has("joined") and not self.counts_joined_ranks:
            ranks -= int(self.group.all_reduce([joined], "sum")[0])
        self._round = Round(self.members, roll.lowest("backward_serial"), self.control, ranks)
        return self._round

    def _finish_round(self, show: bool = True) -> None:
        current, self._round = self._round, None
        assert current is not None
        for serial, used in current.finish().items():
            current.members[serial].reduced(used, show)

    def reduce_now(self, serial: int) -> None:
        roll = self.call(Call(Operation.BACKWARD, serial))
        with self.exchanging(Operation.BACKWARD):
            self._start_round(roll)
            self._finish_round()

    def open_round(self, serial: int) -> Round:
        """From the first hook of a backward pass."""
        roll = self.call(Call(Operation.BACKWARD, serial))

        def end_of_backward() -> None:
            with self.exchanging(Operation.BACKWARD):
                self._finish_round()

        self._end_of_backward = weakref.ref(end_of_backward)
        _torch_private.after_outermost_backward(end_of_backward)
        with self.exchanging(Operation.BACKWARD):
            return self._start_round(roll)

    def running_round(self) -> Round | None:
        if self._round is not None and self._end_of_backward() is None:
            # Its backward pass raised, and the other ranks are waiting in it.
            with self.exchanging(Operation.BACKWARD):
                self._finish_round(show=False)
        return self._round

    def require_idle(self, what: str) -> None:
        if self.running_round() is not None:
            raise RuntimeError(
                f"At stage 2, {what} cannot run inside a backward pass: the gradients are still "
                "being reduced. Do it after backward, or use stage=1 under DistributedDataParallel."
            )
