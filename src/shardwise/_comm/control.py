"""What ranks tell one another on the control channel.

Every conversation begins with a `Meeting`, which always has the same size. So ranks that are out of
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

from shardwise._comm.channel import OutOfStepError
from shardwise._comm.group import Group
from shardwise._utils import CPU

# Room for the fields of any meeting, its topic included.
_FIELDS = 24


def fingerprint(facts: object) -> int:
    return zlib.crc32(str(facts).encode())


class Meeting:
    """The highest and lowest value of each field, over the ranks that gave one and not None.

    All ranks on a `topic` list the same fields. `caller` is this rank's call, for errors.
    """

    def __init__(
        self, group: Group, topic: str, fields: Mapping[str, float | None], caller: str = ""
    ) -> None:
        self._group, self._caller = group, caller or topic
        fields = {"topic": fingerprint(topic), **fields}
        self._places = {name: place for place, name in enumerate(fields)}
        # One maximum finds both, as the second row is negated.
        self._extremes = np.full((2, _FIELDS), -math.inf)
        for place, value in enumerate(fields.values()):
            if value is not None:
                self._extremes[:, place] = value, -value
        self._staged = torch.from_numpy(self._extremes).to(group.control.device)
        group.meetings.begin()
        self._wait = group.control.all_reduce(self._staged, "max")

    def wait(self, patience: float | None = None) -> bool:
        """False if some rank has not come within `patience` seconds."""
        if not self._wait(patience):
            return False
        if self._staged.device != CPU:
            self._extremes = self._staged.cpu().numpy()
        if self.differs("topic"):
            callers = gather_objects(self._group, self._caller)
            rank = next(rank for rank, caller in enumerate(callers) if caller != callers[0])
            raise out_of_step((0, callers[0]), (rank, callers[rank]))
        return True

    def highest(self, field: str) -> float:
        return float(self._extremes[0, self._places[field]])

    def lowest(self, field: str) -> float:
        return -float(self._extremes[1, self._places[field]])

    def has(self, field: str) -> bool:
        return self.highest(field) >= self.lowest(field)

    def differs(self, *fields: str) -> bool:
        return any(self.highest(field) > self.lowest(field) for field in fields)


def meet(group: Group, topic: str, **fields: float | None) -> Meeting:
    meeting = Meeting(group, topic, fields)
    meeting.wait()
    return meeting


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
    size = int(meet(group, topic, size=len(data)).highest("size"))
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
        meeting = Meeting(group, "comparing", fields, f"a comparison of {what}")
        meeting.wait()
        if meeting.highest("problem"):
            problems = gather_objects(group, problem and f"{type(problem).__name__}: {problem}")
            rank, text = next(pair for pair in enumerate(problems) if pair[1])
            raise problem or ValueError(f"Rank {rank} failed with {text}")
        if meeting.differs("facts"):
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
