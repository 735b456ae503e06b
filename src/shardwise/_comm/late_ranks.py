"""Waiting for a rank that has not come: asking what keeps it, and telling the user.

A rank that is only late is waited for. One that has ended, or that itself waits for this one, will
not come: this rank then takes a slower route if there is one, and otherwise raises. So a clock may
choose the route, and only the process group's timeout fails a job. A step in which no rank is late
never comes here.
"""

import logging
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import cycle
from traceback import walk_stack
from typing import NamedTuple

import torch

from shardwise._comm.control import PeerError, Wait
from shardwise._comm.group import Group
from shardwise._utils import timeouts
from shardwise._utils.messages import log, warn_of_wait

# The kinds of wait. The first three have a slower route to the same result.
NEGOTIATION, TRANSFER, READ = "a negotiation", "a transfer", "a read"
SYNC_POINT, BARRIER, LOAD, END = "a sync point", "a barrier", "a load", "the end"
# For each kind, the waits of another rank's that end it. Where both could go on, only one does.
_ENDED_BY = {
    NEGOTIATION: (BARRIER, LOAD),
    TRANSFER: (BARRIER, LOAD),
    READ: (NEGOTIATION, TRANSFER, READ, SYNC_POINT, BARRIER, LOAD),
    SYNC_POINT: (),
    BARRIER: (SYNC_POINT, BARRIER),
    LOAD: (SYNC_POINT, BARRIER, LOAD),
    END: (),
}
_TORCH, _HERE = os.path.dirname(torch.__file__), os.path.dirname(__file__)
_OURS = tuple(os.path.join(_HERE, name) for name in ("channel.py", "control.py", "cpu.py"))
_C10D = os.path.join(_TORCH, "distributed", "distributed_c10d.py")
# Where a thread blocks in a collective: its own call, or DDP's in forward or in backward.
_BLOCKING = (
    _C10D,
    os.path.join(_TORCH, "nn", "parallel", "distributed.py"),
    os.path.join(_TORCH, "autograd", "graph.py"),
)
# Of a large group's ranks, the most that one asks before it looks for their arrival again.
_ASKED_AT_ONCE = 16

_logged: set[tuple[str, int]] = set()


class Status(NamedTuple):
    """What a rank's script is doing, as its shard server tells the rank that asks."""

    has_ended: bool
    # The kind of its wait and the call that it is for, once that has lasted.
    kind: str
    call: str
    # How many exchanges it has begun, and whose message the oldest that is not over lacks.
    exchanges: int
    awaited: int | None
    # The count of sync points after which it went over to remote reads.
    reads_alone_after: int | None
    # `ScriptCollectives.shared_with` the rank that asks.
    since: int
    collectives: int
    device_collectives: int
    # Its thread's instruction; whether that is in a collective of torch's or of ours; and if it
    # waits for a child process, its own id and the child's.
    place: str
    is_in_torch: bool
    is_in_ours: bool
    child: list[int | None] | None


def own_status(group: Group, asker: int, thread: int) -> Status:
    """Return this rank's status, with its script in that thread. Another thread calls this."""
    state, frame = group.sync_state, sys._current_frames().get(thread)
    file = frame.f_code.co_filename if frame else ""
    is_in_torch, child = file.startswith(_BLOCKING), None
    if frame and file == _C10D and frame.f_code.co_name in ("send", "recv"):
        peer = frame.f_locals.get("src", frame.f_locals.get("dst"))
        is_in_torch = peer == group.global_ranks[asker]
    elif frame and os.path.basename(file) in ("subprocess.py", "popen_fork.py"):
        child = [os.getpid(), getattr(frame.f_locals.get("self"), "pid", None)]
    callers = (each.f_code.co_filename for each, _ in walk_stack(frame)) if frame else ()
    exchanges, awaited = group.exchanges
    return Status(
        state.has_ended,
        *state.waiting,
        exchanges,
        awaited if state.awaited is None else state.awaited,
        state.reads_alone_after,
        *group.script_collectives.shared_with(group.global_ranks[asker]),
        f"{file}:{frame.f_lasti}" if frame else "",
        is_in_torch,
        any(each.startswith(_OURS) for each in callers),
        child,
    )


class Watch:
    """One wait for other ranks, during which this rank asks them why they have not come.

    Invariant: a wait with no slower route ends only if a rank gives the same status twice in a row,
    with a look for its arrival in between. So what that rank was just leaving does not count.
    """

    def __init__(
        self,
        group: Group,
        kind: str,
        call: str,
        timeout: float | None = None,
        ranks: Iterable[int] | None = None,
        has_raised: bool = False,
    ) -> None:
        """Begin a wait in `call`. After `timeout`, it stops waiting for a rank that is only late.

        By default that is the process group's timeout, at which a wait with a slower route raises.
        `ranks` are asked in turn; by default all others, or for an exchange the one that it lacks.
        A rank that `has_raised` may have left others inside a collective of ours.
        """
        self._group, self._kind, self._call = group, kind, call
        self._has_own_timeout = timeout not in (None, math.inf)
        self._timeout = timeout if timeout is not None and self._has_own_timeout else group.timeout
        if ranks is None:
            ranks = ((group.rank + step) % group.size for step in range(1, group.size))
        self._ranks, self._has_raised = list(ranks), has_raised
        self._turns, self._has_route = cycle(self._ranks), kind in (NEGOTIATION, TRANSFER, READ)
        self._is_exchange = kind in (NEGOTIATION, SYNC_POINT)
        self._start = self._next_ask = time.monotonic()
        self._pause = timeouts.ASK_IN_READ if kind == READ else timeouts.ASK
        self._has_warned = False
        self._silent_since: dict[int, float] = {}
        self._suspect: tuple[int, Status | None] | None = None
        # Once the wait has ended with no arrival: why; and whether that is the clock, or what the
        # other rank's script does.
        self.cause, self.has_timed_out, self.is_by_script = "", False, False

    @contextmanager
    def announced(self) -> Iterator["Watch"]:
        """Show this wait in the rank's status."""
        state = self._group.sync_state
        before = state.waiting, state.awaited
        state.waiting = self._kind, self._call
        state.awaited = self._ranks[0] if self._kind == LOAD else None
        try:
            yield self
        finally:
            state.waiting, state.awaited = before

    def until(self, wait: Wait) -> bool:
        """Return True once `wait` is over, or False with `cause` set. It asks at once."""
        with self.announced():
            while not self.gives_up():
                if wait(max(self._next_ask - time.monotonic(), 0)):
                    return True
        if self._has_route and self.has_timed_out and not self._has_own_timeout:
            raise PeerError(self.cause)
        return False

    def pause_first(self) -> "Watch":
        """Put off the first question, for a wait that has only just begun."""
        self._next_ask += min(self._pause, self._timeout)
        return self

    def gives_up(self) -> bool:
        """Tell whether to stop waiting. It may be called often, and asks only now and then."""
        if (now := time.monotonic()) < self._next_ask:
            return False
        waited, limit = now - self._start, self._timeout
        for _ in self._ranks[:_ASKED_AT_ONCE]:  # past those that are no suspects
            rank, status, cause = self._ask_next()
            has_ended = self._kind == END and status is not None and status.has_ended
            if cause or self._is_exchange or not (has_ended or self._is_here(status)):
                break
            self._suspect = None
        if cause and (self._has_route or self._suspect == (rank, status)):
            self.cause, self.is_by_script = f"rank {rank} {cause}", status is not None
            return True
        self._suspect = (rank, status) if cause else None
        if self._kind != END and waited >= limit:
            whose = "" if self._has_own_timeout else ", the process group's timeout"
            self.cause = f"{self._missing(rank)} did not come in {limit:g} s{whose}"
            self.has_timed_out = True
            return True
        if self._kind != END and waited >= timeouts.WARNING and not self._has_warned:
            self._has_warned = True
            warn_of_wait(self._group.rank, self._missing(rank), self._call, limit)
        left = limit - waited if waited < limit else math.inf
        self._next_ask = time.monotonic() + min(self._pause, left)
        self._pause = min(max(2 * self._pause, 0.001), timeouts.ANSWER)
        return False

    def _ask_next(self) -> tuple[int, Status | None, str | None]:
        """Return a rank, its status, and why it will not come if that is so."""
        group, is_exchange = self._group, self._is_exchange
        rank = self._suspect[0] if self._suspect else next(self._turns)
        if is_exchange and (partner := group.exchanges[1]) is not None:
            rank = partner
        asked = {group.rank}
        try:
            status = group.sync_state.ask(rank)
            # An exchange passes through other ranks, so follow them to the one that is missing.
            while is_exchange and status and status.kind != LOAD and status.awaited is not None:
                asked.add(rank)
                if status.awaited in asked:
                    return rank, status, None
                status = group.sync_state.ask(rank := status.awaited)
        except ConnectionError:
            # A lingering rank leaves when all have ended, and one that dies is heard of otherwise.
            return rank, None, None if self._kind == END else "has exited, or was killed"
        if status is not None:
            self._silent_since.pop(rank, None)
        elif self._kind == END:  # which has no timeout of its own, and a lost host closes nothing
            now = time.monotonic()
            is_lost = now - self._silent_since.setdefault(rank, now) > self._timeout
            return rank, None, "is silent" if is_lost else None
        return rank, status, status and self._why_not(rank, status)

    def _why_not(self, rank: int, status: Status) -> str | None:
        group, kind = self._group, self._kind
        if status.has_ended:
            return None if kind == END else "has ended its script"
        if status.child == [os.getppid(), os.getpid()]:
            return "waits for this process to end"
        since, count, on_device = group.script_collectives.shared_with(group.global_ranks[rank])
        if status.since == since and status.collectives > count:
            # That alone may be a send to a third rank, or a collective that the host has left.
            is_held = status.device_collectives > on_device and kind != SYNC_POINT
            if self._has_route or status.is_in_torch or is_held:
                return "waits in a collective of the script's own"
        is_ahead = status.exchanges > group.exchanges[0]
        if kind == READ and (is_ahead or status.reads_alone_after == group.sync_state.count):
            return "has gone on without this read"
        is_for_another = (status.kind == LOAD == kind and status.awaited != group.rank) or (
            status.kind in (NEGOTIATION, SYNC_POINT) and not is_ahead
        )
        if status.kind in _ENDED_BY[kind] and not (is_for_another or self._is_here(status)):
            return f"waits in {status.call}"
        if self._has_raised and status.is_in_ours and not self._is_here(status):
            return "waits in a collective that this rank has left"
        return None

    def _is_here(self, status: Status | None) -> bool:
        is_alike = status is not None and (status.kind, status.call) == (self._kind, self._call)
        return is_alike and self._kind != LOAD

    def _missing(self, last_asked: int) -> str:
        """Name the ranks that have not come."""
        if self._kind != BARRIER:
            return f"rank {last_asked}"
        missing = []
        for rank in self._ranks:
            try:
                status = self._group.sync_state.ask(rank)
            except ConnectionError:
                status = None
            if not self._is_here(status):
                missing.append(str(rank))
        if not missing or not self._group.sync_state.can_ask():
            return "the other ranks"
        more = f" and {len(missing) - 8} more" if len(missing) > 8 else ""
        return f"rank{'s' if len(missing) > 1 else ''} {', '.join(missing[:8])}{more}"

    def log_route(self, route: str) -> None:
        """Log the slower route that this rank now takes."""
        log_route(self._group, route, self.cause, is_unexpected=self.has_timed_out)


def log_route(group: Group, route: str, cause: str, is_unexpected: bool = False) -> None:
    """Log a slower route, the first time that it is taken."""
    level = logging.WARNING if is_unexpected else logging.INFO
    if (route, level) not in _logged:
        _logged.add((route, level))
        log.log(level, "Rank %d %s, since %s. The result is the same.", group.rank, route, cause)
