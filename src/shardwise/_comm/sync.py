"""What ranks tell one another on the control channel.

Every exchange begins with a `SyncPoint`, which always has the same size. So ranks that are out of
step get an error, where they would have hung or read one message as another.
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

from shardwise._comm.channel import Channel, OutOfStepError, Wait
from shardwise._comm.group import Group
from shardwise._utils.devices import CPU

# Room for the fields of any meeting, its topic included.
_FIELDS = 24
# A wish is its server's key times this, plus a number that the server understands.
WISHES = 1 << 24
# What a rank answers in a meeting's second exchange. The highest counts.
_PRESENT, _UNABLE, _LEFT = 0.0, 1.0, 2.0


def fingerprint(facts: object) -> int:
    return zlib.crc32(str(facts).encode())


class SyncPoint:
    """The highest and lowest value of each field, over the ranks that gave one and not None.

    All ranks on a `topic` list the same fields. `caller` is this rank's call, for errors.

    A rank may come with a *wish* for weights in place of a topic. All ranks then serve the lowest
    wish, whatever they came for, and those who want something else meet again.

    A rank that may tire of waiting says so, and a second exchange then tells whether any did. One
    that leaves sends its part of that at once. So a meeting takes place for all ranks or for none.
    """

    def __init__(
        self,
        group: Group,
        topic: str,
        fields: Mapping[str, float | None],
        caller: str = "",
        *,
        is_counted: bool = True,
        gives_way: bool = False,
    ) -> None:
        """Only a meeting that every rank comes to exactly once `is_counted`.

        One that `gives_way` is called off, and is no error, if another rank came for another topic.
        """
        self._group, self._caller, self._gives_way = group, caller or topic, gives_way
        common = {"topic": fingerprint(topic), "wish": None, "gives_way": gives_way, "may_leave": 0}
        self._fields = {**common, **fields}
        self._places = {name: place for place, name in enumerate(self._fields)}
        self._is_over = False
        if is_counted:
            group.sync_state.begin()

    def wait(self, timeout: float | None = None, insists: bool = False) -> bool:
        """False if the meeting is off, as when a rank has not come within `timeout` seconds.

        It can then be waited for again. Unless it `insists`, a rank does not wait for those who
        have not yet come to the last meeting that it left.
        """
        unfinished = self._group.control.unfinished
        unfinished.add(self)
        all_present = self._wait(timeout, insists)
        if all_present:  # so the ranks are in step, whatever was interrupted before
            unfinished.clear()
        unfinished.discard(self)
        return all_present

    def _wait(self, timeout: float | None, insists: bool) -> bool:
        abandoned, own_wish = self._group.sync_state.abandoned, self._fields["wish"]
        timeout = timeout if self._group.control.device == CPU else None
        while not self._is_over:
            while abandoned:
                if not abandoned[0](timeout if insists or timeout is None else 0):
                    return False
                abandoned.popleft()
            if not self._exchange(timeout):
                return False
            wish = int(self.lowest("wish")) if self.has("wish") else None
            server = None if wish is None else self._group.sync_state.servers.get(wish // WISHES)
            is_able = wish is None or (server is not None and server.can_serve(wish % WISHES))
            verdict = _PRESENT if is_able else _UNABLE
            if wish is not None or self.highest("may_leave"):
                verdict = self._confirm(verdict)
            if verdict == _LEFT:
                continue
            if wish is not None:
                if server is not None and verdict == _PRESENT:
                    server.serve(wish % WISHES)
                if wish == own_wish:
                    return verdict == _PRESENT
            elif not self.differs("topic"):
                self._is_over = True
            elif self._gives_way:
                return False
            elif not self.highest("gives_way"):
                callers = gather_objects(self._group, self._caller)
                rank = next(rank for rank, caller in enumerate(callers) if caller != callers[0])
                raise out_of_step((0, callers[0]), (rank, callers[rank]))
        return True

    def _exchange(self, timeout: float | None) -> bool:
        control, self._fields["may_leave"] = self._group.control, timeout is not None
        # One maximum finds both extremes, as the second row is negated.
        extremes = np.full((2, _FIELDS), -math.inf)
        for place, value in enumerate(self._fields.values()):
            if value is not None:
                extremes[:, place] = value, -value
        wait, result = _all_reduce(control, extremes)
        if not wait(timeout):
            self._group.sync_state.abandoned += wait, _all_reduce(control, np.array([_LEFT]))[0]
            return False
        self._extremes = extremes if control.device == CPU else result.cpu().numpy()
        return True

    def _confirm(self, verdict: float) -> float:
        """Every rank has come, and so answers within its patience."""
        wait, result = _all_reduce(self._group.control, np.array([verdict]))
        wait(None)
        return float(result)

    def highest(self, field: str) -> float:
        return float(self._extremes[0, self._places[field]])

    def lowest(self, field: str) -> float:
        return -float(self._extremes[1, self._places[field]])

    def has(self, field: str) -> bool:
        return self.highest(field) >= self.lowest(field)

    def differs(self, *fields: str) -> bool:
        return any(self.highest(field) > self.lowest(field) for field in fields)


@torch.inference_mode(False)  # gloo's own threads write the result
def _all_reduce(channel: Channel, values: np.ndarray) -> tuple[Wait, Tensor]:
    staged = torch.from_numpy(values).to(channel.device)
    return channel.all_reduce(staged, "max"), staged


def sync_ranks(group: Group, topic: str, **fields: float | None) -> SyncPoint:
    sync_point = SyncPoint(group, topic, fields)
    sync_point.wait()
    return sync_point


def out_of_step(first: tuple[int, str], second: tuple[int, str]) -> OutOfStepError:
    return OutOfStepError(
        f"The ranks are out of step: rank {first[0]} called {first[1]}, but rank {second[0]} "
        f"called {second[1]}. Every rank must make the same collective calls in the same order."
    )


@torch.inference_mode(False)  # gloo's own threads write the result
def gather_objects(group: Group, value: Any) -> list[Any]:
    if group.size == 1:
        return [value]
    own = _pickled(group, "a gather", pickle.dumps(value))
    everyone = own.new_empty(group.size * len(own))
    group.control.all_gather(everyone, own)(None)
    return [pickle.loads(row) for row in everyone.cpu().view(group.size, -1).numpy()]


def broadcast_object(group: Group, value: Any, source: int) -> Any:
    if group.size == 1:
        return value
    data = _pickled(group, "a broadcast", pickle.dumps(value) if group.rank == source else b"")
    group.control.broadcast({source: data})(None)
    return value if group.rank == source else pickle.loads(data.cpu().numpy().tobytes())


def _pickled(group: Group, topic: str, data: bytes) -> Tensor:
    """Padded to the longest of all ranks'. pickle ignores what follows its end."""
    size = int(sync_ranks(group, topic, size=len(data)).highest("size"))
    padded = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)
    return padded.to(group.control.device)


@contextmanager
def comparing(group: Group, what: str) -> Iterator[list[str]]:
    """The block lists facts. Its error on any rank, or the first difference, is raised on all."""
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
