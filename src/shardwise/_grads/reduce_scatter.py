"""One reduction: the reduce-scatter of the gradients of all the optimizers on a process group."""

import math
import warnings
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain, compress, repeat, takewhile
from operator import is_not

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from shardwise._comm.group import Group, OutOfStepError
from shardwise._comm.late_ranks import TRANSFER, Watch
from shardwise._comm.plan import BUCKET, Plan, Step, before_sync_point
from shardwise._comm.sync import SyncPoint
from shardwise._comm.transport import ReduceOutput, Waits, wait_all
from shardwise._grads import norms
from shardwise._grads.calls import WIDENED, WITHOUT_BACKWARD, Call, Participants
from shardwise._grads.consistency import SCALED_DIFFERENTLY, sparse_message
from shardwise._grads.reducer import Reducer, due_in_replicas
from shardwise._grads.replica_sync import ReplicaSync
from shardwise._grads.shards import GradientShards, scaled
from shardwise._params.options import SIXTEEN_BIT
from shardwise._params.parameters import Parameters
from shardwise._utils import timeouts, torch_private
from shardwise._utils.devices import CPU, OnStream, current_stream, on_device, wait_stream
from shardwise._utils.torch_private import profiler_label

# An optimizer's id, and the number of one of its buckets.
BucketKey = tuple[int, int]
Flags = npt.NDArray[np.bool_]
# The rows of a summary, which has a column for each parameter; _READY_AT uses one for each bucket.
_SENT, _UNSENT, _SPARSE, _READY_AT = range(4)
_NEVER = np.iinfo(np.int32).max
# Where only the model's own collectives call for sync points, aligned ranks make at most this many
# in a pass. The gradients that wait for the next are that share of the model's.
_MOST_SYNC_POINTS = 16
# To launch buckets before their gradients are in leaves those to be held until backward ends.
_MOST_HELD_BYTES = 256 << 20
_COMPILED_WHOLE = (
    "Most of this model is one compiled graph, which delivers all its gradients at once. The "
    "results are the same, but no gradient is sent or freed until backward has ended, which costs "
    "time and memory. Compile the blocks instead: for block in model.blocks: block.compile()"
)
HOLDS_GRADIENTS = "holds its gradients until backward ends"


def hook_timeout(blocks_host: bool) -> float:
    """Return how long a gradient hook waits for a rank that is only late.

    A GPU's hook never goes on without it, since the gradients might not fit.
    """
    return timeouts.LATE_RANK_IN_TRAINING if blocks_host else math.inf


@dataclass
class Schedule:
    """What the last backward passes that began with one optimizer did.

    It is the same on every rank, since it is made only from all-reduced summaries.
    """

    # The order in which the buckets became ready.
    order: list[BucketKey] | None = None
    # Two passes, so that a loop which alternates between two heads waits for both.
    used: deque[dict[int, Flags]] = field(default_factory=lambda: deque(maxlen=2))

    def expected(self, optimizer_id: int, count: int) -> Flags:
        """Return, for each parameter, whether those passes gave it a gradient on any rank."""
        flags = np.zeros(count, dtype=bool)
        for used in (each[optimizer_id] for each in self.used if optimizer_id in each):
            flags[: len(used)] |= used
        return flags


@dataclass(frozen=True)
class Conditions:
    """What the ranks have told one another about a backward pass as it began."""

    # Stage-3 weights may be gathered during it.
    has_gathers: bool
    # The model may make collectives of its own during it, on a device.
    has_collectives: bool
    # By optimizer, the parameters that it will reach on some ranks and not on others, if known.
    uneven: dict[int, Flags]


class Progress:
    """One optimizer's part in a reduction."""

    def __init__(self, reducer: Reducer, expected: Flags) -> None:
        parameters, device = reducer.parameters, reducer.router.device
        self.bucket_of = parameters.bucket_of
        # For each bucket, the gradients that it still waits for.
        is_awaited = (expected & reducer.is_syncing).tolist().__getitem__
        self.awaited = [set(filter(is_awaited, each.indices)) for each in parameters.buckets]
        self.summary = np.zeros((4, len(parameters.params)), dtype=np.int32)
        self.summary[_READY_AT] = _NEVER
        self.used = np.zeros(len(parameters.params), dtype=bool)
        # For each bucket that was launched, the factor that turns its sum into the mean.
        self.scales: dict[int, float] = {}
        self.squares = reducer.shards.zero_partial_norms()
        # All the reduction's work goes on this stream, whichever one a hook runs on.
        self.device, self.stream = device, current_stream(device)
        # Each hook asks whether it runs on that stream. `int` gives a CPU's constant answer.
        self.read_stream = int if self.stream is None else torch_private.stream_reader(device)
        self.stream_id = self.read_stream()
        # A shard is measured as it arrives, while it is in a CPU's cache or before it is offloaded.
        # Otherwise one call measures all of them at the end.
        self.measures_each = device == CPU or parameters.options.offload_gradients
        # The order in which buckets became ready; and the gradients sent since the last summary.
        self.ready_at: dict[int, int] = {}
        self.sent: list[int] = []


class Reduction:
    """Moves every rank's unreduced gradients into the shards, a bucket at a time.

    Invariant: all ranks launch the same buckets in the same order, whatever gradients each has.

    1. Buckets leave in the schedule's order, each once the gradients that it expects are in.
    2. `finish` sends the rest of the schedule, with zeros for the gradients that this rank lacks.
    3. The ranks all-reduce a summary of which gradients were sent, and which any rank still holds,
       as after reentrant checkpointing. The buckets of the latter are sent, and step 3 repeats.
    4. One small all-reduce adds up the sums of squares, so that a clip needs no communication.

    So the schedule decides only how early memory is freed, and never the result.

    Buckets must also keep one order with all other collectives, or a GPU deadlocks. Where there are
    none, a bucket leaves as soon as it is ready. Among stage-3 gathers it has a fixed place in the
    pass's plan. Without a plan, and among the model's own collectives, it leaves at a sync point,
    and only if all ranks have launched the same ones of those. Otherwise it waits for step 2.
    """

    def __init__(
        self,
        group: Group,
        reducers: Mapping[int, Reducer],
        first: Call,
        schedule: Schedule,
        participants: Participants,
        conditions: Conditions,
        plan: Plan | None,
        blocks_host: bool,
    ) -> None:
        """Begin the reduction that the ranks have agreed on. `first` is the call that began it."""
        self._group, self.reducers, self.participants = group, dict(reducers), participants
        self._kind, self._conditions = max(first.argument, WITHOUT_BACKWARD), conditions
        self._needs_sync_points = conditions.has_gathers or conditions.has_collectives
        self._planner = group.sync_state.planner
        self._schedule = schedule = Schedule([]) if self._kind == WITHOUT_BACKWARD else schedule
        order = schedule.order
        if order is None:  # the first pass: guess that the last layers come first
            parameters = reducers[first.optimizer_id].parameters
            numbers = parameters.sharded_among(range(len(parameters.buckets)))
            order = [(first.optimizer_id, number) for number in reversed(numbers)]
        order = [key for key in order if key[0] in reducers]
        # A bucket that only some ranks complete would hold up the rest, so it waits for the end.
        self._held_back = [key for key in order if self._is_uneven(key)]
        self._queue = deque(key for key in order if key not in self._held_back)
        self._batch = 1 if conditions.has_gathers else math.ceil(len(order) / _MOST_SYNC_POINTS)
        # Pending factors that only the device knows, since adding to them would hide a difference.
        self._factors: dict[int, Tensor] = {}
        self.progress: dict[int, Progress] = {}
        for optimizer_id, reducer in reducers.items():
            if schedule.order is None:
                expected = np.array(reducer.parameters.trainable(), dtype=bool)
            else:
                expected = schedule.expected(optimizer_id, len(reducer.parameters.params))
            self.progress[optimizer_id] = Progress(reducer, expected)
            if reducer.shards.has_device_factors():
                self._factors[optimizer_id] = reducer.shards.scale_vector()
        for reducer in reducers.values():
            reducer.source.begin_change()
        self._ready_buckets = 0
        # A launch that was put aside, because another rank did not come in time.
        self._stalled: Waits | None = None
        # It runs in the hooks, and a wait for a bucket blocks the host.
        self._blocks_host = blocks_host
        if plan is not None:
            self._planner.begin(plan, group.script_collectives.count, sender=self)

    def _is_uneven(self, key: BucketKey) -> bool:
        uneven = self._conditions.uneven.get(key[0])
        indices = self.reducers[key[0]].parameters.buckets[key[1]].indices
        return uneven is not None and bool(uneven[indices].any())

    def mark_ready(self, optimizer_id: int, index: int) -> bool:
        """Record that a gradient is in, and tell whether a bucket can now be launched."""
        if (progress := self.progress.get(optimizer_id)) is None:
            return False
        # Autograd runs each node on the stream of its forward, which may still be writing.
        if progress.read_stream() != progress.stream_id and (own := progress.stream) is not None:
            wait_stream(own, current_stream(progress.device))
            if (gradient := self.reducers[optimizer_id].unreduced.get(index)) is not None:
                gradient.record_stream(own)
        if (number := progress.bucket_of.get(index)) is None:
            return False
        awaited = progress.awaited[number]
        awaited.discard(index)
        if awaited:
            return False
        if self._conditions.has_gathers and number not in progress.ready_at:
            self._planner.record(Step(optimizer_id, BUCKET, number))
        self._ready_buckets += 1
        progress.ready_at[number] = self._ready_buckets
        return bool(self._conditions.has_gathers and self._planner.owed) or self._can_launch()

    def launch_ready(self) -> None:
        """Launch the buckets that come next and are ready. Stops on a timeout."""
        if self._conditions.has_gathers and self._planner.owed:
            self._planner.send_ready()
            return
        with self._on_own_streams():
            while self._can_launch():
                if not self._needs_sync_points:
                    self._launch_or_stall(self._queue.popleft())
                    continue
                ready = sum(1 for _ in takewhile(self._is_ready, self._queue))
                if ready < min(self._batch, len(self._queue)):
                    return
                if not self._launch_at_sync_point(ready, is_last=False):
                    return

    def _can_launch(self) -> bool:
        return self._stalled is None and bool(self._queue) and self._is_ready(self._queue[0])

    def _is_ready(self, key: BucketKey) -> bool:
        return not self.progress[key[0]].awaited[key[1]]

    def _launch_or_stall(self, key: BucketKey) -> None:
        waits = self._launch(*key)
        for wait in waits:
            if wait(timeouts.ASK if self._blocks_host else None):
                continue
            watch = Watch(self._group, TRANSFER, "backward", hook_timeout(self._blocks_host))
            if not watch.until(wait):
                watch.log_route(HOLDS_GRADIENTS)
                self._stalled = chain([wait], waits)
                return

    def _launch_at_sync_point(self, ready: int, is_last: bool) -> bool:
        """Launch as many buckets as are ready on every rank. Returns False if it could not.

        `is_last` says that this rank's backward pass has ended.
        """
        fields = {"ready": ready, "is_last": is_last}
        sync_point = SyncPoint(self._group, "backward", fields, is_counted=False, is_in_pass=True)
        timeout = None if is_last else hook_timeout(self._blocks_host)
        if not sync_point.wait(timeout, HOLDS_GRADIENTS):
            return False
        is_safe = sync_point.is_aligned or not self._conditions.has_collectives
        if not (is_safe or sync_point.lowest("is_last")):
            return False
        for _ in range(int(sync_point.lowest("ready"))):
            wait_all(self._launch(*self._queue.popleft()))
        return True

    # The buckets of a plan. One that is not in the queue is passed over, on all ranks alike.

    def send_if_ready(self, step: Step) -> bool:
        key = step.owner, step.number
        if key in self._queue:
            if self._stalled is not None or not self._is_ready(key):
                return False
            self._queue.remove(key)
            with self._on_own_streams():
                self._launch_or_stall(key)
        return True

    def send(self, step: Step) -> None:
        if (key := (step.owner, step.number)) in self._queue:
            self._queue.remove(key)
            with self._on_own_streams():
                wait_all(self._launch(*key))

    def resume(self) -> None:
        """Complete the launch that was put aside, if there is one."""
        if self._stalled is not None:
            stalled, self._stalled = self._stalled, None
            with self._on_own_streams():
                wait_all(stalled)

    def can_send_early(self, steps: Iterable[Step]) -> bool:
        keys = {(step.owner, step.number) for step in steps}.intersection(self._queue)
        buckets = (self.reducers[owner].parameters.buckets[number] for owner, number in keys)
        return sum(each.layout.numel * each.dtype.itemsize for each in buckets) <= _MOST_HELD_BYTES

    def _launch(self, optimizer_id: int, number: int) -> Waits:
        """Start one bucket's reduce-scatter, from this rank's gradients into its shard."""
        reducer, progress = self.reducers[optimizer_id], self.progress[optimizer_id]
        bucket, shards = reducer.parameters.buckets[number], reducer.shards
        unreduced = reducer.unreduced if reducer.is_syncing else {}
        gradients = list(map(unreduced.pop, bucket.indices, repeat(None)))
        progress.sent += compress(bucket.indices, map(is_not, gradients, repeat(None)))

        # Unless told otherwise, gradients travel as they are and are added in the update's dtype.
        chosen = reducer.parameters.options.reduce_dtype if bucket.dtype.is_floating_point else None
        sum_dtype = chosen or bucket.update_dtype
        is_sent_wide = chosen or self._kind == WIDENED
        source = bucket.pack(gradients, sum_dtype if is_sent_wide else bucket.dtype)
        # A second hook for the same parameter would overwrite a reserved buffer that is being sent.
        source.is_stable = bucket.indices[0] not in reducer.reserved
        # Dividing first keeps a 16-bit sum from overflowing. Otherwise the division stays pending.
        router = bucket.router
        divisor = self.participants.divisor if router is reducer.router else len(router.holders)
        if sum_dtype in SIXTEEN_BIT or bucket.update_dtype in SIXTEEN_BIT:
            source.factor = 1 / divisor
        scale = progress.scales[number] = reducer.router.scale_factor / divisor / source.factor
        if accumulates := shards.has_data(bucket.indices):
            shards.apply_pending(number, leave=scale)
        output = ReduceOutput(shards.shard(number, not accumulates).flat, sum_dtype, accumulates)
        if progress.measures_each:
            output.on_complete = partial(_on_arrival, shards, number, progress.squares)
        return router.reduce_scatter(source, bucket.bounds, output)

    def finish(self) -> dict[int, list[int]]:
        """Send the rest, and return for each optimizer the parameters that any rank used."""
        ready_at: dict[BucketKey, int] = {}
        sparse: list[str] = []
        due = due_in_replicas(self.reducers, after_backward=True)
        before_sync_point(None)
        self.resume()
        with self._on_own_streams():
            while self._queue and self._needs_sync_points:  # a rank may still be in backward
                self._launch_at_sync_point(len(self._queue), is_last=True)
            if self._held_back:
                SyncPoint(self._group, "the end of backward", {}, is_counted=False).wait()
                self._queue += self._held_back
            while True:
                while self._queue:
                    wait_all(self._launch(*self._queue.popleft()))
                summaries, highest_due, lowest_due = self._all_reduce_summaries(due.checksum)
                for reducer in self.reducers.values():
                    reducer.router.finish()
                for optimizer_id, summary in summaries.items():
                    label = self.reducers[optimizer_id].parameters.label
                    sparse += map(label, np.flatnonzero(summary[_SPARSE]).tolist())
                    for number in range(len(self.progress[optimizer_id].awaited)):
                        ready_at.setdefault((optimizer_id, number), int(summary[_READY_AT, number]))
                    self._follow_summary(optimizer_id, summary)
                if not self._queue:
                    break
            self._group.restart_script_collectives()
            for optimizer_id, factors in self._factors.items():
                self.reducers[optimizer_id].checks.require_same([factors], SCALED_DIFFERENTLY)
            for optimizer_id, reducer in self.reducers.items():
                self._all_reduce_squares(optimizer_id)
                reducer.shards.send_home()
        for optimizer_id, progress in self.progress.items():
            wait_stream(current_stream(progress.device), progress.stream)
            self.reducers[optimizer_id].source.end_change(progress.device)
        self._update_schedule(ready_at)

        used = {key: np.flatnonzero(each.used).tolist() for key, each in self.progress.items()}
        if highest_due:
            idle = [optimizer_id for optimizer_id, indices in used.items() if not indices]
            sync = ReplicaSync(self._group, self.reducers, due, after_backward=True)
            sync.run(highest_due == lowest_due, self.participants, idle)
        if sparse:
            raise OutOfStepError(sparse_message(sparse[0]))
        return used

    def _all_reduce_summaries(self, checksum: int) -> tuple[dict[int, np.ndarray], int, int]:
        """Return the summaries' maxima over the ranks, and the highest and lowest `checksum`.

        It is a sync point, since a rank that is still in backward may request weights.
        """
        for optimizer_id, reducer in self.reducers.items():
            summary = (progress := self.progress[optimizer_id]).summary
            summary[_SENT, progress.sent], progress.sent = 1, []
            summary[_READY_AT, list(progress.ready_at)] = list(progress.ready_at.values())
            if reducer.is_syncing:
                summary[_UNSENT, list(reducer.unreduced)] = 1
                summary[_SPARSE, list(reducer.sparse)] = 1
                reducer.sparse.clear()
        own = [each.summary for each in self.progress.values()]
        fields, payload = {"checksum": checksum}, np.hstack(own)
        sync_point = SyncPoint(
            self._group, "a summary", fields, "backward", is_counted=False, payload=payload
        )
        sync_point.wait()
        assert sync_point.payload is not None
        summaries = np.hsplit(sync_point.payload, list(accumulate(x.shape[1] for x in own[:-1])))
        by_optimizer = dict(zip(self.progress, summaries, strict=True))
        return by_optimizer, int(sync_point.highest("checksum")), int(sync_point.lowest("checksum"))

    def _follow_summary(self, optimizer_id: int, summary: np.ndarray) -> None:
        """Mark the gradients that any rank sent, and queue the buckets of those still held."""
        reducer, progress = self.reducers[optimizer_id], self.progress[optimizer_id]
        was_sent, buckets = summary[_SENT].tolist(), reducer.parameters.buckets
        for number, scale in progress.scales.items():
            sent = filter(was_sent.__getitem__, buckets[number].indices)
            reducer.shards.mark(sent, scaled((), scale))
        progress.used |= summary[_SENT] > 0
        progress.summary[:_READY_AT] = 0
        unsent = np.flatnonzero(summary[_UNSENT]).tolist()
        reducer.parameters.place(unsent)
        numbers = sorted({progress.bucket_of[index] for index in unsent})
        self._queue.extend((optimizer_id, number) for number in numbers)

    def _all_reduce_squares(self, optimizer_id: int) -> None:
        """Sum the squares while all ranks are present, so a 2-norm later needs no sync point."""
        reducer, progress = self.reducers[optimizer_id], self.progress[optimizer_id]
        shards, parameters = reducer.shards, reducer.parameters
        # A written gradient may have been resharded, with no bucket sent.
        may_be_written = self._kind == WITHOUT_BACKWARD and shards.has_data(parameters.members)
        if not (progress.scales or may_be_written):
            return
        due = [
            number
            for number, bucket in enumerate(parameters.buckets)
            if (
                not progress.measures_each
                if number in progress.scales
                else shards.has_data(bucket.indices)
            )
        ]
        for numbers in [[number] for number in due] if progress.measures_each else [due]:
            shards.measure(numbers, progress.squares)
            shards.done_reading(numbers)
        shards.forget_norms()
        with on_device(progress.device):
            group = reducer.router.shard_group
            shards.partial_norms[2.0] = norms.all_reduce_norms_(progress.squares, 2.0, group)

    def _update_schedule(self, ready_at: Mapping[BucketKey, int]) -> None:
        self._schedule.used.append({key: each.used for key, each in self.progress.items()})
        keys = []
        for optimizer_id, reducer in self.reducers.items():
            parameters = reducer.parameters
            expected = self._schedule.expected(optimizer_id, len(parameters.params)).tolist()
            for number, bucket in enumerate(parameters.buckets):
                if any(map(expected.__getitem__, bucket.indices)):
                    keys.append((optimizer_id, number))
        keys.reverse()  # among equals, the last layers first
        self._schedule.order = sorted(keys, key=lambda key: ready_at.get(key, math.inf))

    def _on_own_streams(self) -> AbstractContextManager[object]:
        """Work without autograd, on the reduction's streams. As a rule a hook does so already."""
        everyone = self.progress.values()
        others = [each.stream for each in everyone if each.read_stream() != each.stream_id]
        if not (others or torch.is_grad_enabled() or torch_private.is_profiling()):
            return nullcontext()
        stack = ExitStack()
        for context in (
            torch.no_grad(),
            profiler_label("shardwise.reduce"),
            *map(OnStream, others),
        ):
            stack.enter_context(context)
        return stack


def _on_arrival(shards: GradientShards, number: int, squares: Tensor) -> None:
    shards.measure([number], squares)
    shards.send_home([number])


def warn_if_compiled_whole(parameters: Parameters) -> bool:
    """Warn if one compiled graph delivers most gradients at once, and tell whether it did."""
    total = sum(bucket.layout.numel for bucket in parameters.buckets)
    for leaves in torch_private.leaves_of_compiled_nodes():
        indices = {parameters.index_of.get(id(leaf), -1) for leaf in leaves}
        slots = [parameters.slots[index] for index in indices if index in parameters.slots]
        # Vectors have a bucket apart, and one more would have waited for its last anyway.
        is_spread = len({parameters.bucket_of[slot.index] for slot in slots}) > 2
        if is_spread and 2 * sum(slot.numel for slot in slots) > total:
            warnings.warn(_COMPILED_WHOLE, stacklevel=2)
            return True
    return False
