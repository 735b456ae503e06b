"""Plans: the collectives of a stage-3 pass, which the ranks agree on once and then replay.

Each rank records what its passes needed. A plan is a sequence that contains every rank's recent
records, so ranks that run different layers or experts converge on their union.
"""

import heapq
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import reduce
from typing import ClassVar, NamedTuple, Protocol

import torch

from shardwise._comm.control import Control

# What a collective is for: to gather one weight, or a block in its forward or its backward pass; or
# to reduce a bucket of gradients.
WEIGHT, FORWARD, BACKWARD, BUCKET = range(4)
ROUNDINGS = (None, torch.bfloat16, torch.float16)
# What a rank says of a plan as a pass begins. The highest counts.
REPLAY, REBUILD, NEGOTIATE = range(3)
# A plan keeps what any of this many passes needed.
_REMEMBERED_PASSES = 32


class Step(NamedTuple):
    """One collective of a pass."""

    # The key of the `Gatherer` that holds the weights, or the id of the bucket's optimizer.
    owner: int
    kind: int
    # The number of the weight, the block or the bucket.
    number: int
    # For a block that travels rounded to 16 bits, the place of that dtype in `ROUNDINGS`.
    rounding: int = 0

    @property
    def exact(self) -> "Step":
        return Step(self.owner, self.kind, self.number)


Record = tuple[Step, ...]


class GatherPeer(Protocol):
    """A stage-3 `Gatherer`, as it takes part in gathers that only other ranks need."""

    def has_weights(self) -> bool: ...
    def prefetches(self) -> bool: ...
    def can_join(self, step: Step) -> bool: ...
    def join(self, step: Step) -> None: ...


class BucketSender(Protocol):
    """A `Reduction`, as it launches the buckets of a plan."""

    def send_if_ready(self, step: Step) -> bool: ...
    def send(self, step: Step) -> None: ...
    def resume(self) -> None: ...
    def can_send_early(self, steps: Iterable[Step]) -> bool: ...


@dataclass
class Plan:
    """One kind of pass. The first four fields are the same on every rank."""

    passes: int = 0
    # What it was built to contain, and the order of launch that follows from that.
    merged: Record = ()
    steps: Record = ()
    gatherers: set[int] = field(default_factory=set)
    # This rank's recent records, each with the number of the last pass that gave it.
    records: dict[Record, int] = field(default_factory=dict)
    is_outdated: bool = False
    is_void: bool = False
    # The script has made a collective during such a pass.
    has_collectives: bool = False


class Report(NamedTuple):
    """What one rank says before the ranks agree on the plan with that key."""

    key: int
    # If the ranks differ in this, one has lost its plan, and all begin anew.
    passes: int
    state: int
    # What the rank says that it can gather must stay until it has.
    peers: dict[int, GatherPeer]


@dataclass
class _Pass:
    """The pass that this rank is running."""

    plan: Plan
    # Tells whether the script has made a collective since it began.
    had_collectives: Callable[[], bool]
    sender: BucketSender | None
    is_replaying: bool
    record: list[Step] = field(default_factory=list)


class Planner:
    """The plans of one process group, and the collectives that this rank owes the others.

    Invariant: once the ranks have agreed to replay a plan, each launches all of its steps in order,
    needed or not, before its next sync point and before its pass ends. So all ranks launch the same
    collectives in the same order, and none waits for a rank that is waiting for it. The exception
    would be a rank that blocks in a collective of the model's own, so a pass that has ever made one
    is negotiated step by step.
    """

    # The planner whose pass is running. There is one at most, since a sync point of any process
    # group ends it: a rank must not wait in one group while it owes another.
    running: ClassVar["Planner | None"] = None

    def __init__(self) -> None:
        self.gatherers: weakref.WeakValueDictionary[int, GatherPeer] = weakref.WeakValueDictionary()
        self.plans: dict[int, Plan] = {}
        self.owed: deque[Step] = deque()
        self._pass: _Pass | None = None
        self._peers: dict[int, GatherPeer] = {}
        # The key of the plan that the running pass will ask for, after that many gathers.
        self._entry: tuple[int, int] | None = None
        # Since the last reduction, a forward pass has needed a block that no plan had.
        self.has_strayed = False

    # Beginning and ending a pass.

    def expect(self, key: int, after: int = 0) -> bool:
        """Announce a pass, which the caller must `end`; or return False if one is running.

        A pass that gathers nothing never needs the other ranks.
        """
        if Planner.running is not None:
            return False
        self._entry, Planner.running = (key, after), self
        return True

    def take_entry(self) -> int | None:
        """Before a gather: return the key of the plan that the ranks must now agree on, if any."""
        if self._entry is None:
            return None
        key, after = self._entry
        self._entry = (key, after - 1) if after else None
        return None if after else key

    def report(self, key: int) -> Report:
        peers = {key: peer for key, peer in self.gatherers.items() if peer.has_weights()}
        plan = self.plans.get(key, Plan())
        if plan.is_void or not plan.gatherers <= peers.keys():
            plan = self.plans[key] = Plan()
        state = NEGOTIATE if plan.has_collectives else REBUILD if plan.is_outdated else REPLAY
        return Report(key, plan.passes, state, peers)

    def agree(self, report: Report, is_shared: bool, state: int, control: Control) -> Plan:
        """Take on a plan's steps as owed, now that all ranks have reported. Collective.

        `is_shared` says that all gave the same number of passes, and `state` is the highest.
        """
        key, self._peers = report.key, report.peers
        plan = self.plans[key] = self.plans.get(key, Plan()) if is_shared else Plan()
        plan.passes += 1
        if state != NEGOTIATE and plan.passes > 1:
            # Now and then in any case, to drop what no rank needs any more.
            is_due = plan.passes.bit_count() == 1 or plan.passes % _REMEMBERED_PASSES == 0
            if state == REBUILD or is_due:
                self._rebuild(plan, control)
            self.owed.extend(plan.steps)
        return plan

    def forget(self) -> None:
        """Have the ranks drop all plans at their next use, since the blocks have changed."""
        for plan in self.plans.values():
            plan.is_void = True

    def begin(
        self, plan: Plan, count_collectives: Callable[[], int], sender: BucketSender | None = None
    ) -> None:
        """Begin to record this rank's pass."""
        before = count_collectives()
        self._pass = _Pass(plan, lambda: count_collectives() != before, sender, bool(self.owed))
        self._entry = None
        Planner.running = self

    def end(self) -> None:
        """Launch what is owed, and keep the record."""
        try:
            self.settle()
        finally:
            ended, self._pass, self._entry = self._pass, None, None
            if Planner.running is self:
                Planner.running = None
        if ended is not None:
            plan, record = ended.plan, tuple(ended.record)
            # A reduction knows better when its pass has collectives.
            plan.has_collectives |= ended.sender is None and ended.had_collectives()
            plan.is_outdated |= not contains(plan.merged, record)
            plan.records[record] = plan.passes
            _forget_old_records(plan)

    # During a pass.

    @property
    def is_replaying(self) -> bool:
        """Whether this pass began with a plan, and has needed nothing else so far."""
        return self._pass is not None and self._pass.is_replaying

    @property
    def is_reducing(self) -> bool:
        return self._pass is not None and self._pass.sender is not None

    def record(self, step: Step) -> None:
        """Record that this rank uses a gather now, or has a bucket ready."""
        if self._pass is not None:
            self._pass.record.append(step)

    def serving(self, step: Step) -> Step:
        """Return the gather to launch for one that is needed: the exact one, if that is owed."""
        return step.exact if step.rounding and step.exact in self.owed else step

    def take(self, step: Step) -> bool:
        """If `step` is owed, launch all before it and return True. The caller must launch it."""
        if step not in self.owed:
            return False
        while (earlier := self.owed.popleft()) != step:
            self._launch(earlier)
        self._resume()
        return True

    def send_ready(self) -> None:
        """Launch the buckets that come next, as far as their gradients are in."""
        sender = self._pass and self._pass.sender
        while sender and self.owed and self.owed[0].kind == BUCKET:
            if not sender.send_if_ready(self.owed[0]):
                return
            self.owed.popleft()

    def can_settle(self) -> bool:
        """Tell whether launching all that is owed now would leave this rank's memory bounded."""
        sender = self._pass and self._pass.sender
        return not sender or sender.can_send_early(s for s in self.owed if s.kind == BUCKET)

    def settle(self) -> None:
        """Launch all that is owed."""
        try:
            while self.owed:
                self._launch(self.owed.popleft())
            self._resume()
        finally:
            self.owed.clear()
            self._peers = {}
            if self._pass is not None:
                self._pass.is_replaying = False

    def abandon(self) -> None:
        """Forget the running pass, after a failure or an interrupt in a channel."""
        self.owed.clear()
        self._pass = None
        self.end()

    def _resume(self) -> None:
        """Complete the launch of a bucket that was put aside, since it comes first."""
        if self._pass is not None and self._pass.sender is not None:
            self._pass.sender.resume()

    def _launch(self, step: Step) -> None:
        self._resume()
        if step.kind != BUCKET:
            self._peers[step.owner].join(step)
        elif self._pass is not None and self._pass.sender is not None:
            self._pass.sender.send(step)

    # Building a plan.

    def _rebuild(self, plan: Plan, control: Control) -> None:
        """Merge all ranks' recent records into the plan. Collective."""
        _forget_old_records(plan)
        own = reduce(merge, (_Merged(record, len(record)) for record in plan.records), _Merged())
        merged = control.combined_objects(own, merge).steps or ()
        lacking = {step for step in merged if step.kind != BUCKET and not self._can_join(step)}
        lacking = control.combined_objects(lacking, set.union)
        # Ranks may finish a bucket at different places, and it is sent once, at the last.
        last = {step: place for place, step in enumerate(merged) if step.kind == BUCKET}
        # A block that any rank needs exactly travels once, and serves those that need it rounded.
        exact = {step for step in merged if not step.rounding}
        lacking |= {step for step in merged if step.rounding and step.exact in exact}
        steps = [s for n, s in enumerate(merged) if s not in lacking and last.get(s, n) == n]
        plan.gatherers = {step.owner for step in steps if step.kind != BUCKET}
        if any(self._peers[key].prefetches() for key in plan.gatherers):
            steps = _with_prefetching(steps)
        plan.merged, plan.steps, plan.is_outdated = merged, tuple(steps), False

    def _can_join(self, step: Step) -> bool:
        return step.owner in self._peers and self._peers[step.owner].can_join(step)


def _forget_old_records(plan: Plan) -> None:
    # The first passes differ from the steady ones, so they are soon forgotten.
    oldest = plan.passes - min(_REMEMBERED_PASSES, plan.passes // 2)
    plan.records = {record: last for record, last in plan.records.items() if last >= oldest}


def contains(sequence: Sequence[Step], record: Sequence[Step]) -> bool:
    """Tell whether leaving out steps of `sequence` can give `record`."""
    rest = iter(sequence)
    return all(step in rest for step in record)


class _Merged(NamedTuple):
    """A sequence that contains some records, or None if replaying one would not pay."""

    steps: Record | None = ()
    longest_record: int = 0


def merge(first: _Merged, second: _Merged) -> _Merged:
    """Return a short sequence that contains both."""
    ours, theirs = first.steps, second.steps
    longest = max(first.longest_record, second.longest_record)
    if ours is None or theirs is None:
        return _Merged(None, longest)
    if contains(ours, theirs) or contains(theirs, ours):
        return _Merged(max(ours, theirs, key=len), longest)
    steps: list[Step] = []
    for tag, a, b, c, d in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        # Where each has steps that the other lacks, a pass with both would run the blocks in order.
        steps += ours[a:b] if tag == "equal" else heapq.merge(ours[a:b], theirs[c:d], key=_order)
    # Passes that run the blocks in ever new orders have no short plan.
    is_short = len(steps) <= 2 * max(longest, len(set(steps)))
    return _Merged(tuple(steps) if is_short else None, longest)


def _order(step: Step) -> tuple[bool, int]:
    return step.kind == BUCKET, step.number if step.kind < BACKWARD else -step.number


def _with_prefetching(steps: Sequence[Step]) -> list[Step]:
    """Move each bucket behind the next gather, which begins while the bucket's block runs."""
    result: list[Step] = []
    buckets: list[Step] = []
    for step in steps:
        if step.kind == BUCKET:
            buckets.append(step)
        else:
            result += step, *buckets
            buckets.clear()
    return result + buckets


def before_sync_point(continues: Planner | None) -> None:
    """Launch all that this rank owes, and end its pass, unless the sync point `continues` that."""
    if Planner.running is None:
        return
    if Planner.running is continues:
        Planner.running.settle()
    else:
        Planner.running.end()
