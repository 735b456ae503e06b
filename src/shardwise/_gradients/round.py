"""One reduction of the gradients of all the optimizers on a process group."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from shardwise._gradients.ledger import DATA, STATUS, ByParameter, Indices
from shardwise._gradients.roll_call import OutOfStepError
from shardwise._gradients.source import GradientSource
from shardwise._options import SIXTEEN_BIT
from shardwise._transport.base import Transport, add_up
from shardwise._transport.group import Numbers

if TYPE_CHECKING:
    from shardwise._gradients.sharded import ShardedGradients

# An optimizer's serial number, and the number of one of its buckets.
Key = tuple[int, int]
Flags = npt.NDArray[np.bool_]
_SENT, _UNSENT, _SPARSE, _SQUARES, _READY_AT = range(5)


@dataclass
class Plan:
    """What recent backward passes that began with one optimizer did. The same on every rank."""

    order: list[Key] | None = None
    used: deque[dict[int, Flags]] = field(default_factory=lambda: deque(maxlen=2))

    def expected(self, serial: int, count: int) -> Flags:
        flags = np.zeros(count, dtype=bool)
        for used in (each[serial] for each in self.used if serial in each):
            flags[: len(used)] |= used
        return flags


class Round:
    """Buckets leave in the plan's order on every rank, each once its expected gradients are in.

    The plan decides only how early memory is freed. Whatever it misses is sent after the summary.
    """

    def __init__(
        self, members: Mapping[int, "ShardedGradients"], lead: int, control: Transport, ranks: int
    ) -> None:
        self.members, self._control, self._ranks = dict(members), control, ranks
        self._plan = members[lead].plan
        order = self._plan.order
        if order is None:
            order = [(lead, number) for number in range(len(members[lead].buffers.buckets))][::-1]
        self._queue = deque(key for key in order if key[0] in members)
        self._tallies = {serial: _Tally(member) for serial, member in members.items()}
        self._arrivals = 0
        self._waiting: dict[Key, set[int]] = {}
        for serial, member in members.items():
            params = member.buffers.params
            if self._plan.order is None:
                expected = np.array([param.requires_grad for param in params], dtype=bool)
            else:
                expected = self._plan.expected(serial, len(params))
            for number, bucket in enumerate(member.buffers.buckets):
                awaited = bucket.indices[expected[bucket.indices] & member.is_syncing]
                self._waiting[serial, number] = set(awaited.tolist())

    def arrive(self, serial: int, index: int) -> bool:
        """Whether a bucket can now leave."""
        member = self.members.get(serial)
        number = member.buffers.bucket_of.get(index, -1) if member else -1
        waiting = self._waiting.get((serial, number))
        if waiting is None:
            return False
        self._arrivals += 1
        waiting.discard(index)
        if waiting:
            return False
        self._tallies[serial].ready_at[number] = self._arrivals
        return bool(self._queue) and not self._waiting[self._queue[0]]

    def launch_ready(self) -> None:
        while self._queue and not self._waiting[self._queue[0]]:
            self._launch(*self._queue.popleft())

    @torch.no_grad()
    def _launch(self, serial: int, number: int) -> None:
        member, tally = self.members[serial], self._tallies[serial]
        bucket, ledger = member.buffers.buckets[number], member.local.ledger
        pending = member.local.pending if member.is_syncing else {}
        gradients = [pending.pop(index, None) for index in bucket.indices.tolist()]
        tally.sent[bucket.indices] = [gradient is not None for gradient in gradients]
        tally.launched.append(bucket.indices)

        wire = member.options.reduce_dtype if bucket.dtype.is_floating_point else None
        wire = wire or bucket.update_dtype
        # Dividing first keeps a 16-bit sum from overflowing. Otherwise the ledger only notes it.
        is_narrow = wire in SIXTEEN_BIT or bucket.update_dtype in SIXTEEN_BIT
        before = 1 / self._ranks if is_narrow else 1.0
        scale = tally.scales[bucket.indices] = member.route.scale_factor / self._ranks / before
        shard = ledger.shard(number)
        adds = bool((ledger.edits[STATUS, bucket.indices] == DATA).any())
        if adds:
            ledger.settle(number, scale)

        def deliver(offset: int, terms: Sequence[Tensor]) -> None:
            stop = offset + terms[0].numel()
            if stop == offset:
                return
            target = shard.flat[offset:stop]
            if wire != target.dtype and len(terms) > 1:
                # Summed as they travelled, which is how the backend's own reduction rounds.
                terms = [add_up(terms, torch.empty_like(terms[0]))]
            if adds:
                for term in terms:
                    target.add_(term)
            else:
                add_up(terms, target)
            # Measured now, while the shard is still in the cache.
            if stop == shard.length and shard.filled:
                tally.squares.add(shard.filled_indices, shard.squares())

        # A second hook for the same parameter would overwrite what is still being sent.
        is_parked = bucket.slots[0].index in member.local.parking
        source = GradientSource(bucket, gradients, wire, before, is_parked)
        member.route.reduce_scatter(source, bucket.layout.bounds, deliver)

    @torch.no_grad()
    def finish(self) -> dict[int, Indices]:
        """Send the rest. Gives, for each optimizer, the parameters that any rank used."""
        used = {s: np.zeros(len(tally.sent), dtype=bool) for s, tally in self._tallies.items()}
        ready_at: dict[Key, float] = {}
        sparse: list[str] = []
        while True:
            while self._queue:
                self._launch(*self._queue.popleft())
            for serial, summary in self._summaries().items():
                member = self.members[serial]
                used[serial] |= summary[_SENT] > 0
                sparse += map(member.parameters.label, np.flatnonzero(summary[_SPARSE]).tolist())
                for number in range(len(member.buffers.buckets)):
                    ready_at.setdefault((serial, number), summary[_READY_AT, number])
                self._record(member, summary)
                unsent = np.flatnonzero(summary[_UNSENT]).tolist()
                member.parameters.place(unsent)
                numbers = {member.buffers.bucket_of[index] for index in unsent}
                self._queue.extend((serial, number) for number in sorted(numbers))
            if not self._queue:
                break
        self._learn(used, ready_at)
        if sparse:
            raise OutOfStepError(sparse_message(sparse[0]))
        return {serial: np.flatnonzero(flags) for serial, flags in used.items()}

    def _summaries(self) -> dict[int, Numbers]:
        for member in self.members.values():
            member.route.drain()
        own = [tally.summary() for tally in self._tallies.values()]
        totals = self._control.all_reduce(np.hstack(own).ravel(), "sum").reshape(len(own[0]), -1)
        cuts = np.cumsum([summary.shape[1] for summary in own])[:-1]
        return dict(zip(self._tallies, np.hsplit(totals, cuts), strict=True))

    def _record(self, member: "ShardedGradients", summary: Numbers) -> None:
        tally, ledger = self._tallies[member.serial], member.local.ledger
        if tally.launched:
            launched, squares = np.concatenate(tally.launched), summary[_SQUARES]
            # A loss scaler must not take a square that overflowed for a gradient that did.
            if np.isinf(squares).any():
                squares = self._control.all_reduce(ledger.local_powers(2.0, exact=True), "sum")
            ledger.squares[launched], ledger.unmeasured[launched] = squares[launched], False
            sent = np.flatnonzero(summary[_SENT])
            ledger.mark(sent, DATA, tally.scales[sent])
            member.forget_norms()
        self._tallies[member.serial] = _Tally(member)

    def _learn(self, used: dict[int, Flags], ready_at: Mapping[Key, float]) -> None:
        self._plan.used.append(used)
        keys = []
        for serial, member in self.members.items():
            expected = self._plan.expected(serial, len(used[serial]))
            buckets = enumerate(member.buffers.buckets)
            keys += [(serial, number) for number, each in buckets if expected[each.indices].any()]
        keys.reverse()  # among equals, the last layers first
        self._plan.order = sorted(keys, key=lambda key: ready_at.get(key, math.inf))


class _Tally:
    """What this rank has sent of one optimizer since the last summary."""

    # Later than any real arrival, and small enough for a sum over ranks to stay exact.
    _NEVER = 2.0**30

    def __init__(self, member: "ShardedGradients") -> None:
        self._member = member
        count = len(member.buffers.params)
        self.sent = np.zeros(count, dtype=bool)
        self.scales = np.ones(count)
        self.ready_at = np.full(count, self._NEVER)
        self.launched: list[Indices] = []
        self.squares = ByParameter(count)

    def summary(self) -> Numbers:
        local = self._member.local
        rows = np.zeros((5, len(self.sent)))
        rows[_SENT], rows[_READY_AT] = self.sent, self.ready_at
        rows[_SQUARES] = self.squares.read()
        if self._member.is_syncing:
            rows[_UNSENT, list(local.pending)] = rows[_SPARSE, list(local.sparse)] = 1
            local.sparse.clear()
        return rows


def sparse_message(label: str) -> str:
    return (
        f"The gradient of {label} is sparse, and sparse gradients cannot be sharded. Build the "
        "embedding with sparse=False, or give it a plain optimizer of its own."
    )
