"""Sync points, and the other exchanges on the control channel.

Every exchange begins with a `SyncPoint`, whose message always has the same size. So ranks that are
out of step get an error, where they would have hung or read one message as another.
"""

import math
import pickle
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise._comm.group import BACKWARD, Channel, GatherRequest, Group, OutOfStepError, Wait
from shardwise._utils.devices import CPU

# The size of every sync point's message: its own four fields, and up to twenty of the caller's.
_FIELDS = 24
# A rank's answer in the confirmation round of a sync point. The highest counts.
_PRESENT, _CANNOT_GATHER, _TIMED_OUT = 0.0, 1.0, 2.0
# Weights and blocks are numbered below this.
_NUMBERS = 1 << 22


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

    At stage 3 a rank may arrive with a gather request (see `negotiate_gather`). All ranks then take
    part in the first of the requested gathers, whatever they came for, and start again. So a rank
    that waits for anything never keeps another from its weights.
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
    ) -> None:
        """Prepare the sync point. Nothing is sent until `wait`.

        Only one that every rank enters exactly once may be counted in the group's clock. One that
        `is_optional` is called off, with no error, if another rank came for another topic.
        """
        self._group, self._caller, self._is_optional = group, caller or topic, is_optional
        self._fields = {
            "topic": fingerprint(topic),
            "request": None,
            "is_optional": is_optional,
            "has_timeout": False,
            **fields,
        }
        self._places = {name: place for place, name in enumerate(self._fields)}
        self._is_complete = False
        if is_counted:
            group.sync_state.advance()

    def wait(self, timeout: float | None = None, waits_for_laggards: bool = False) -> bool:
        """Return True once all ranks are present, or False if the sync point is called off.

        After False it can be waited for again. While some rank has yet to enter the last sync point
        that this rank gave up on, a wait with a timeout fails at once, unless `waits_for_laggards`.
        """
        unfinished = self._group.control.unfinished
        unfinished.add(self)
        all_present = self._wait(timeout, waits_for_laggards)
        if all_present:  # so the ranks are in step, whatever was interrupted before
            unfinished.clear()
        unfinished.discard(self)
        return all_present

    def _wait(self, timeout: float | None, waits_for_laggards: bool) -> bool:
        control, state = self._group.control, self._group.sync_state
        if control.device != CPU:  # a wait on a device cannot be given up
            timeout = None
        self._fields["has_timeout"] = timeout is not None
        while not self._is_complete:
            while state.abandoned:
                if not state.abandoned[0](timeout if waits_for_laggards or timeout is None else 0):
                    return False
                state.abandoned.popleft()

            # The first round. One maximum finds both extremes, as the second row is negated.
            extremes = np.full((2, _FIELDS), -math.inf)
            for place, value in enumerate(self._fields.values()):
                if value is not None:
                    extremes[:, place] = value, -value
            wait, result = _all_reduce_max(control, extremes)
            if not wait(timeout):
                state.abandoned += wait, _all_reduce_max(control, np.array([_TIMED_OUT]))[0]
                return False
            self._extremes = extremes if control.device == CPU else result.cpu().numpy()

            if self.has("request"):
                first = int(self.lowest("request"))
                if first == self._fields["request"]:  # the caller launches its own gather
                    if (answer := self._confirm(_PRESENT)) != _TIMED_OUT:
                        return answer == _PRESENT
                else:
                    self._join_gather(_request_at(first))
            elif self.highest("has_timeout") and self._confirm(_PRESENT) == _TIMED_OUT:
                continue
            elif not self.differs("topic"):
                self._is_complete = True
            elif self._is_optional:
                return False
            elif not self.highest("is_optional"):
                callers = gather_objects(self._group, self._caller)
                rank = next(rank for rank, caller in enumerate(callers) if caller != callers[0])
                raise different_calls((0, callers[0]), (rank, callers[rank]))
        return True

    def _join_gather(self, request: GatherRequest) -> None:
        """Take part in a gather that only other ranks need, if every rank still has the weights."""
        gatherer = self._group.sync_state.gatherers.get(request.gatherer)
        if gatherer is None or not gatherer.can_join(request):
            self._confirm(_CANNOT_GATHER)
        elif self._confirm(_PRESENT) == _PRESENT:
            gatherer.join(request)

    def _confirm(self, answer: float) -> float:
        """Run the second round. It needs no timeout, since every rank has entered the first."""
        wait, result = _all_reduce_max(self._group.control, np.array([answer]))
        wait(None)
        return float(result)

    def highest(self, field: str) -> float:
        return float(self._extremes[0, self._places[field]])

    def lowest(self, field: str) -> float:
        return -float(self._extremes[1, self._places[field]])

    def has(self, field: str) -> bool:
        """Tell whether any rank gave a value for this field."""
        return self.highest(field) >= self.lowest(field)

    def differs(self, *fields: str) -> bool:
        return any(self.highest(field) > self.lowest(field) for field in fields)


@torch.inference_mode(False)  # gloo's own threads write the result
def _all_reduce_max(channel: Channel, values: np.ndarray) -> tuple[Wait, Tensor]:
    staged = torch.from_numpy(values).to(channel.device)
    return channel.all_reduce(staged, "max"), staged


def sync_ranks(group: Group, topic: str, **fields: float | None) -> SyncPoint:
    """Wait for all ranks at a sync point, and return it. Collective."""
    sync_point = SyncPoint(group, topic, fields)
    sync_point.wait()
    return sync_point


def negotiate_gather(group: Group, request: GatherRequest, timeout: float | None) -> bool:
    """Return True once all ranks have agreed to launch this gather now. The caller must launch it.

    Requests of other ranks that come first are served meanwhile. False means that some rank did not
    arrive within `timeout`, or no longer has the weights.
    """
    fields = {"request": _position_of(request)}
    return SyncPoint(group, "a gather request", fields, is_counted=False).wait(timeout)


def _position_of(request: GatherRequest) -> int:
    """Return the request's place in the order of serving, as one number that ranks can all-reduce.

    Blocks come in rising order in forward and in falling order in backward, so the rank that is
    furthest behind is served first, and catches up.
    """
    gatherer, kind, number = request
    return (gatherer * 4 + kind) * _NUMBERS + (
        _NUMBERS - 1 - number if kind == BACKWARD else number
    )


def _request_at(position: int) -> GatherRequest:
    """Invert `_position_of`."""
    rest, number = divmod(position, _NUMBERS)
    gatherer, kind = divmod(rest, 4)
    return GatherRequest(gatherer, kind, _NUMBERS - 1 - number if kind == BACKWARD else number)


def different_calls(first: tuple[int, str], second: tuple[int, str]) -> OutOfStepError:
    return OutOfStepError(
        f"The ranks are out of step: rank {first[0]} called {first[1]}, but rank {second[0]} "
        f"called {second[1]}. Every rank must make the same collective calls in the same order."
    )


@torch.inference_mode(False)  # gloo's own threads write the result
def gather_objects(group: Group, value: Any) -> list[Any]:
    """All-gather a picklable value. Collective."""
    if group.size == 1:
        return [value]
    own = _pickled(group, "a gather", pickle.dumps(value))
    everyone = own.new_empty(group.size * len(own))
    group.control.all_gather(everyone, own)(None)
    return [pickle.loads(row) for row in everyone.cpu().view(group.size, -1).numpy()]


def broadcast_object(group: Group, value: Any, source: int) -> Any:
    """Broadcast a picklable value from `source`. Collective."""
    if group.size == 1:
        return value
    data = _pickled(group, "a broadcast", pickle.dumps(value) if group.rank == source else b"")
    group.control.broadcast({source: data})(None)
    return value if group.rank == source else pickle.loads(data.cpu().numpy().tobytes())


def _pickled(group: Group, topic: str, data: bytes) -> Tensor:
    """Return `data` as a tensor, padded to the longest of all ranks'. pickle ignores padding."""
    size = int(sync_ranks(group, topic, size=len(data)).highest("size"))
    padded = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)
    return padded.to(group.control.device)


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
