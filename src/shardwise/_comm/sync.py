"""Sync points, and the other exchanges on the control channel.

Every exchange begins with a `SyncPoint`, whose header always has the same size. So ranks that are
out of step get an error, where they would have hung or read one message as another.
"""

import math
import pickle
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from operator import add
from typing import Any

import numpy as np
import numpy.typing as npt
from torch import Tensor

from shardwise._comm.control import Exchange, PeerError, Wait, reduce_arrays
from shardwise._comm.group import Group, OutOfStepError
from shardwise._comm.late_ranks import NEGOTIATION, SYNC_POINT, Watch
from shardwise._comm.plan import BACKWARD, NEGOTIATE, ROUNDINGS, Plan, Step, before_sync_point
from shardwise._utils import timeouts

# Every sync point's header has six fields of its own, and room for the caller's.
_FIELDS = 28
_HEADER_BYTES = 2 * _FIELDS * 8
# A rank's answer in the confirmation round of a sync point. The highest counts.
_PRESENT, _CANNOT_GATHER, _TIMED_OUT = 0.0, 1.0, 2.0
# Weights and blocks are numbered below this.
_NUMBERS = 1 << 22
SAME_CALLS = "Every rank must make the same collective calls in the same order."
_READS_REMOTELY = "gathers weights by remote reads"


def fingerprint(facts: object) -> int:
    """Return a 32-bit hash of `facts` as text, which ranks can compare in a sync point."""
    return zlib.crc32(str(facts).encode())


class SyncPoint:
    """A barrier on the control channel, which also gives each field's extremes over the ranks.

    All ranks on one `topic` list the same fields, and a rank that gives None for a field does not
    count in it. If ranks arrive with different topics, all raise, and `caller` names this rank's
    call in that error.

    Invariant: a sync point completes on all ranks or on none, so no rank launches a collective that
    another will miss. A rank that waits with a timeout says so in the first all-reduce, and all
    ranks then confirm in a second. A rank that times out posts its part of the second at once, so
    the others find it whenever they arrive, and start again.

    At stage 3 a rank may arrive with a request for a gather or for a plan. All ranks then take part
    in the first of the requested gathers, or else in the whole of the first plan, whatever they
    came for, and start again. So a rank that waits for anything never keeps another from its
    weights.
    """

    def __init__(
        self,
        group: Group,
        topic: str,
        fields: Mapping[str, float | None],
        caller: str = "",
        *,
        is_counted: bool = True,
        is_optional: bool = False,
        is_in_pass: bool = False,
        payload: npt.NDArray[np.int32] | None = None,
    ) -> None:
        """Prepare the sync point. Nothing is sent until `wait`.

        Only one that every rank enters exactly once may be counted in the group's clock. One that
        `is_optional` is called off, with no error, if another rank came for another topic. Unless
        it `is_in_pass`, it ends the recording of this rank's pass. `payload` becomes its maximum
        over the ranks, or None if their payloads differ in size.
        """
        self._group, self._caller, self._is_optional = group, caller or topic, is_optional
        self._continues = group.sync_state.planner if is_in_pass else None
        self._fields = {
            "topic": fingerprint(topic),
            "request": None,
            "plan": None,
            "is_optional": is_optional,
            "has_timeout": False,
            "collectives": 0,
            **fields,
        }
        self._places = {name: place for place, name in enumerate(self._fields)}
        self.payload = payload
        # The plan that this rank asked for, once all have agreed to it.
        self.plan: Plan | None = None
        self._is_complete = False
        if is_counted:
            group.sync_state.advance()

    def wait(self, timeout: float | None = None, route: str = "") -> bool:
        """Return True once all ranks are present, or False if the sync point is called off.

        A caller that has a slower `route` gives a `timeout` for ranks that are only late. It also
        gets False as soon as a rank is known not to come, where any other caller gets an error.
        After False it can be waited for again.
        """
        control = self._group.control
        if self._is_complete:
            return True
        before_sync_point(self._continues)
        control.unfinished.add(self)
        all_present = self._wait(timeout if control.can_give_up else None, route)
        if all_present:  # so the ranks are in step, whatever was interrupted before
            control.unfinished.clear()
        control.unfinished.discard(self)
        return all_present

    def _wait(self, timeout: float | None, route: str) -> bool:
        group, abandoned = self._group, self._group.sync_state.abandoned
        self._fields["has_timeout"] = timeout is not None
        self._fields["collectives"] = group.script_collectives.count()
        while True:
            while abandoned:
                if not self._has_come(abandoned[0], timeout, route, is_abandoned=True):
                    return False
                abandoned.popleft()
            group.sync_state.expired = -1.0

            first_round = group.control.exchange(self._message(), _combine)
            if not self._has_come(first_round, timeout, route):
                (second_round := self._begin_confirming(_TIMED_OUT))(0)
                abandoned += first_round, second_round
                return False
            result = first_round.value
            self._extremes = np.frombuffer(result, np.float64, 2 * _FIELDS).reshape(2, _FIELDS)

            if self.has("request"):
                first = int(self.lowest("request"))
                if first != self._fields["request"]:
                    self._join_gather(_request_at(first))
                    if self._fields["plan"] is not None:  # step by step, the ranks can catch up
                        return False
                elif (answer := self._confirm(_PRESENT)[0]) != _TIMED_OUT:
                    return bool(answer == _PRESENT)  # the caller launches its own gather
            elif self.has("plan"):
                if self._agree_on_plan(int(self.lowest("plan"))):
                    return True
            elif self.highest("has_timeout") and self._confirm(_PRESENT)[0] == _TIMED_OUT:
                continue
            elif not self.differs("topic"):
                if self.payload is not None:
                    highest = np.frombuffer(result, np.int32, offset=_HEADER_BYTES)
                    is_alike = highest.size == self.payload.size
                    self.payload = highest.reshape(self.payload.shape) if is_alike else None
                self._is_complete = True
                return True
            elif self._is_optional:
                return False
            elif not self.highest("is_optional"):
                callers = group.all_gather_objects(self._caller)
                rank = next(rank for rank, caller in enumerate(callers) if caller != callers[0])
                raise different_calls((0, callers[0]), (rank, callers[rank]))

    def _message(self) -> bytes:
        """Return the header and the payload. One maximum finds both extremes of a field."""
        extremes = np.full((2, _FIELDS), -math.inf)
        for place, value in enumerate(self._fields.values()):
            if value is not None:
                extremes[0, place], extremes[1, place] = value, -value
        return extremes.tobytes() + (b"" if self.payload is None else self.payload.tobytes())

    def _has_come(
        self, wait: Wait, timeout: float | None, route: str, is_abandoned: bool = False
    ) -> bool:
        """Wait for an exchange. One that this rank gave up on earlier costs no second timeout."""
        group, state = self._group, self._group.sync_state
        if not group.control.can_give_up:
            return wait(None)
        if wait(0 if is_abandoned and timeout is not None else timeouts.ASK):
            return True
        if timeout is None:
            if not (watch := Watch(group, SYNC_POINT, self._caller)).until(wait):
                advice = f". {SAME_CALLS}" if watch.is_by_script else ""
                group.control.fail(watch.cause + advice)
                raise PeerError(watch.cause + advice)
            return True
        if timeout <= state.expired:
            return False
        if (watch := Watch(group, NEGOTIATION, self._caller, timeout)).until(wait):
            return True
        state.expired = timeout if watch.has_timed_out else state.expired
        if route:
            watch.log_route(route)
        return False

    def _join_gather(self, request: Step) -> None:
        """Take part in a gather that only other ranks need, if every rank still has the weights."""
        gatherer = self._group.sync_state.planner.gatherers.get(request.owner)
        if gatherer is None or not gatherer.can_join(request):
            self._confirm(_CANNOT_GATHER)
        elif self._confirm(_PRESENT)[0] == _PRESENT:
            gatherer.join(request)

    def _agree_on_plan(self, key: int) -> bool:
        """Return True if this rank may now run its pass. Another rank's plan it serves at once."""
        planner = self._group.sync_state.planner
        report = planner.report(key)
        answer, state, most, least = self._confirm(_PRESENT, report.state, report.passes)
        if answer == _TIMED_OUT:
            return False
        state = state if self.is_aligned else NEGOTIATE
        plan = planner.agree(report, most == -least, int(state), self._group.control)
        if key != self._fields["plan"]:
            planner.settle()
            return False
        self.plan = plan
        return True

    def _confirm(self, answer: float, state: int = 0, passes: int = 0) -> npt.NDArray[np.float64]:
        """Run the second round. It needs no timeout, since every rank has entered the first."""
        (exchange := self._begin_confirming(answer, state, passes))(None)
        return np.frombuffer(exchange.value, np.float64)

    def _begin_confirming(self, answer: float, state: int = 0, passes: int = 0) -> Exchange:
        values = np.array([answer, state, passes, -passes], np.float64)
        return self._group.control.exchange(values.tobytes(), _highest_floats)

    @property
    def is_aligned(self) -> bool:
        """Whether all ranks have launched the same collectives of the script's.

        Only then may a collective of ours wait for the compute stream, and that stream for it.
        Otherwise one rank's stream could wait in a collective that another queues behind ours.
        """
        return not self.differs("collectives")

    def highest(self, field: str) -> float:
        return float(self._extremes[0, self._places[field]])

    def lowest(self, field: str) -> float:
        return -float(self._extremes[1, self._places[field]])

    def has(self, field: str) -> bool:
        """Tell whether any rank gave a value for this field."""
        return self.highest(field) >= self.lowest(field)

    def differs(self, *fields: str) -> bool:
        return any(self.highest(field) > self.lowest(field) for field in fields)


_highest_floats = partial(reduce_arrays, dtype=np.float64, op="max")


def _combine(lower: bytes, upper: bytes) -> bytes:
    header = _highest_floats(lower[:_HEADER_BYTES], upper[:_HEADER_BYTES])
    if not len(lower) == len(upper) > _HEADER_BYTES:
        return header
    return header + reduce_arrays(lower[_HEADER_BYTES:], upper[_HEADER_BYTES:], np.int32, "max")


def sync_ranks(group: Group, topic: str, **fields: float | None) -> SyncPoint:
    """Wait for all ranks at a sync point, and return it. Collective."""
    sync_point = SyncPoint(group, topic, fields)
    sync_point.wait()
    return sync_point


def negotiate_gather(group: Group, request: Step, timeout: float | None) -> SyncPoint | None:
    """Return the sync point at which all ranks agreed on this gather. The caller must launch it.

    Requests of other ranks that come first are served meanwhile. None means that some rank did not
    arrive within `timeout`, or no longer has the weights.
    """
    fields = {"request": _position_of(request)}
    sync_point = SyncPoint(group, "a gather request", fields, is_counted=False, is_in_pass=True)
    return sync_point if sync_point.wait(timeout, _READS_REMOTELY) else None


def negotiate_plan(group: Group, key: int, timeout: float | None) -> None:
    """Begin this rank's pass with the plan of that key, if all ranks arrive within `timeout`."""
    sync_point = SyncPoint(group, "a pass", {"plan": key}, is_counted=False, is_in_pass=True)
    if sync_point.wait(timeout, _READS_REMOTELY) and sync_point.plan is not None:
        group.sync_state.planner.begin(sync_point.plan, group.script_collectives.count)


def _position_of(request: Step) -> int:
    """Return the request's place in the order of serving, as one number that ranks can all-reduce.

    Blocks come in rising order in forward and in falling order in backward, so the rank that is
    furthest behind is served first, and catches up.
    """
    gatherer, kind, number, rounding = request
    place = _NUMBERS - 1 - number if kind == BACKWARD else number
    return ((gatherer * 4 + kind) * _NUMBERS + place) * len(ROUNDINGS) + rounding


def _request_at(position: int) -> Step:
    """Invert `_position_of`."""
    rest, rounding = divmod(position, len(ROUNDINGS))
    rest, number = divmod(rest, _NUMBERS)
    gatherer, kind = divmod(rest, 4)
    return Step(gatherer, kind, _NUMBERS - 1 - number if kind == BACKWARD else number, rounding)


def different_calls(first: tuple[int, str], second: tuple[int, str]) -> OutOfStepError:
    return OutOfStepError(
        f"The ranks are out of step: rank {first[0]} called {first[1]}, but rank {second[0]} "
        f"called {second[1]}. {SAME_CALLS}"
    )


def gather_objects(group: Group, value: Any) -> list[Any]:
    """All-gather a picklable value. Collective."""
    if group.size == 1:
        return [value]
    sync_ranks(group, "a gather")
    return group.all_gather_objects(value)


def broadcast_object(group: Group, value: Any, source: int) -> Any:
    """Broadcast a picklable value from `source`. Collective."""
    if group.size == 1:
        return value
    sync_ranks(group, "a broadcast")
    data = group.control.combined(pickle.dumps(value) if group.rank == source else b"", add)
    return value if group.rank == source else pickle.loads(data)


@contextmanager
def comparing(group: Group, what: str) -> Iterator[list[str]]:
    """Compare the facts that the block appends between the ranks. Collective.

    The first difference, or an error inside the block on any rank, is raised on all ranks.
    """
    facts: list[str] = []
    problem = None
    try:
        yield facts
    except Exception as error:
        problem = error
    if group.size > 1:
        fields = {"facts": fingerprint(facts), "problem": problem is not None}
        sync_point = SyncPoint(group, "comparing", fields, f"a comparison of {what}")
        sync_point.wait()
        if sync_point.highest("problem"):
            problems = gather_objects(group, problem and f"{type(problem).__name__}: {problem}")
            rank, text = next(pair for pair in enumerate(problems) if pair[1])
            raise problem or ValueError(f"Rank {rank} failed with {text}")
        if sync_point.differs("facts"):
            raise _first_difference(gather_objects(group, facts), what)
    if problem:
        raise problem


def _first_difference(everyone: Sequence[Sequence[str]], what: str) -> ValueError:
    row = next(row for row in zip_longest(*everyone, fillvalue="nothing") if len(set(row)) > 1)
    rank = next(rank for rank, fact in enumerate(row) if fact != row[0])
    return ValueError(
        f"The ranks have different {what}. Where rank 0 has [{row[0]}], rank {rank} has "
        f"[{row[rank]}]. Build the same on every rank."
    )


def describe(tensor: Tensor) -> str:
    return f"shape {tuple(tensor.shape)}, {tensor.dtype}"
