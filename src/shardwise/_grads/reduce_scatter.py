"""One reduction: the reduce-scatter of the gradients of all the optimizers on a process group."""

import math
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, takewhile

import numpy as np
import numpy.typing as npt
import torch

from shardwise._comm.group import Group, OutOfStepError
from shardwise._comm.sync import SyncPoint
from shardwise._comm.transport import ReduceOutput, Waits, wait_all
from shardwise._grads import norms
from shardwise._grads.calls import WIDENED, WITHOUT_BACKWARD, Call, Participants
from shardwise._grads.consistency import SCALED_DIFFERENTLY, sparse_message
from shardwise._grads.reducer import Reducer, due_in_replicas
from shardwise._grads.replica_sync import ReplicaSync
from shardwise._grads.shards import scaled
from shardwise._params.options import SIXTEEN_BIT
from shardwise._params.parameters import Parameters
from shardwise._utils import timeouts, torch_private
from shardwise._utils.devices import on_device
from shardwise._utils.torch_private import profiler_label

# An optimizer's id, and the number of one of its buckets.
BucketKey = tuple[int, int]
Flags = npt.NDArray[np.bool_]
# The rows of a summary, which has a column for each parameter; _READY_AT uses one for each bucket.
_SENT, _UNSENT, _SPARSE, _READY_AT = range(4)
_NEVER = np.iinfo(np.int32).max
_COMPILED_WHOLE = (
    "Most of this model is one compiled graph, which delivers all its gradients at once. The "
    "results are the same, but no gradient is sent or freed until backward has ended, which costs "
    "time and memory. Compile the blocks instead: for block in model.blocks: block.compile()"
)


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


class _Progress:
    """One optimizer's part in a reduction."""

    def __init__(self, reducer: Reducer, expected: Flags) -> None:
        parameters, device = reducer.parameters, reducer.router.device
        self.bucket_of = parameters.bucket_of
        # For each bucket, the gradients that it still waits for.
        is_awaited = (expected & reducer.is_syncing).tolist()
        self.awaited = [{i for i in each.indices if is_awaited[i]} for each in parameters.buckets]
        self.summary = np.zeros((4, len(parameters.params)), dtype=np.int32)
        self.summary[_READY_AT] = _NEVER
        self.used = np.zeros(len(parameters.params), dtype=bool)
        # For each bucket that was launched, the factor that turns its sum into the mean.
        self.scales: dict[int, float] = {}
        self.squares = reducer.shards.zero_partial_norms()
        # All the reduction's work goes on this stream, whichever one a hook runs on.
        self.module = torch.get_device_module(device)
        self.device, self.stream = device, self.module.current_stream(device)


class Reduction:
    """Moves every rank's unreduced gradients into the shards, a bucket at a time.

    Invariant: all ranks launch the same buckets in the same order, whatever gradients each has.

    1. Buckets leave in the schedule's order, each once the gradients that it expects are in.
    2. `finish` sends the rest of the schedule, with zeros for the gradients that this rank lacks.
    3. The ranks all-reduce a summary of which gradients were sent, and which any rank still holds,
       as after reentrant checkpointing. The buckets of the latter are sent, and step 3 repeats.
    4. One small all-reduce adds up the sums of squares, so that a clip needs no communication.

    So the schedule decides only how early memory is freed, and never the result.
    """

    def __init__(
        self,
        group: Group,
        reducers: Mapping[int, Reducer],
        first: Call,
        schedule: Schedule,
        participants: Participants,
        has_gathers: bool,
    ) -> None:
        """Begin the reduction that the ranks have agreed on. `first` is the call that began it.

        If ranks gather stage-3 weights meanwhile, `has_gathers` has the buckets launched at sync
        points too, so that all ranks launch both kinds of collective in one order.
        """
        self._group, self.reducers, self.participants = group, dict(reducers), participants
        self._kind, self._has_gathers = first.argument, has_gathers
        self._schedule = schedule = Schedule([]) if self._kind == WITHOUT_BACKWARD else schedule
        order = schedule.order
        if order is None:  # the first pass: guess that the last layers come first
            parameters = reducers[first.optimizer_id].parameters
            numbers = parameters.sharded_among(range(len(parameters.buckets)))
            order = [(first.optimizer_id, number) for number in reversed(numbers)]
        self._queue = deque(key for key in order if key[0] in reducers)
        self._progress: dict[int, _Progress] = {}
        for optimizer_id, reducer in reducers.items():
            if schedule.order is None:
                expected = np.array(reducer.parameters.trainable(), dtype=bool)
            else:
                expected = schedule.expected(optimizer_id, len(reducer.parameters.params))
            self._progress[optimizer_id] = _Progress(reducer, expected)
            if reducer.shards.has_device_factors():  # adding to them would hide a difference
                reducer.checks.require_same([reducer.shards.scale_vector()], SCALED_DIFFERENTLY)
        for reducer in reducers.values():
            reducer.source.begin_change(is_collective=True)
        self._ready_buckets = 0
        # A launch that was put aside, because another rank did not come in time.
        self._stalled: Waits | None = None

    def mark_ready(self, optimizer_id: int, index: int) -> bool:
        """Record that a gradient is in, and tell whether a bucket can now be launched."""
        if (progress := self._progress.get(optimizer_id)) is None:
            return False
        # Autograd runs each node on the stream of its forward, which may still be writing.
        if (stream := progress.module.current_stream(progress.device)) != progress.stream:
            progress.stream.wait_stream(stream)
            if (gradient := self.reducers[optimizer_id].unreduced.get(index)) is not None:
                gradient.record_stream(progress.stream)
        if (number := progress.bucket_of.get(index)) is None:
            return False
        awaited = progress.awaited[number]
        awaited.discard(index)
        if awaited:
            return False
        self._ready_buckets += 1
        progress.summary[_READY_AT, number] = self._ready_buckets
        return self._can_launch()

    def launch_ready(self, timeout: float | None) -> None:
        """Launch the buckets at the head of the queue that are ready. Stops on a timeout."""
        with self._on_own_streams():
            while self._can_launch():
                if self._has_gathers:
                    ready = sum(1 for _ in takewhile(self._is_ready, self._queue))
                    if not self._launch_at_sync_point(ready, timeouts.BACKWARD_HOOK):
                        return
                    continue
                waits = self._launch(*self._queue.popleft())
                for wait in waits:
                    if not wait(timeout):
                        self._stalled = chain([wait], waits)
                        return

    def _can_launch(self) -> bool:
        return self._stalled is None and bool(self._queue) and self._is_ready(self._queue[0])

    def _is_ready(self, key: BucketKey) -> bool:
        return not self._progress[key[0]].awaited[key[1]]

    def _launch_at_sync_point(self, ready: int, timeout: float | None) -> bool:
        """Launch as many buckets as are ready on every rank. Returns False on a timeout."""
        sync_point = SyncPoint(self._group, "backward", {"ready": ready}, is_counted=False)
        if all_present := sync_point.wait(timeout):
            for _ in range(int(sync_point.lowest("ready"))):
                wait_all(self._launch(*self._queue.popleft()))
        return all_present

    def _launch(self, optimizer_id: int, number: int) -> Waits:
        """Start one bucket's reduce-scatter, from this rank's gradients into its shard."""
        reducer, progress = self.reducers[optimizer_id], self._progress[optimizer_id]
        bucket, shards = reducer.parameters.buckets[number], reducer.shards
        unreduced = reducer.unreduced if reducer.is_syncing else {}
        gradients = [unreduced.pop(index, None) for index in bucket.indices]
        progress.summary[_SENT, bucket.indices] = [each is not None for each in gradients]

        # Unless told otherwise, gradients travel as they are and are added in the update's dtype.
        chosen = reducer.parameters.options.reduce_dtype if bucket.dtype.is_floating_point else None
        sum_dtype = chosen or bucket.update_dtype
        is_sent_wide = chosen or self._kind == WIDENED
        source = bucket.flat_view(gradients, sum_dtype if is_sent_wide else bucket.dtype)
        # A second hook for the same parameter would overwrite a reserved buffer that is being sent.
        source.is_stable = bucket.indices[0] not in reducer.reserved
        # Dividing first keeps a 16-bit sum from overflowing. Otherwise the division stays pending.
        divisor = self.participants.divisor
        if sum_dtype in SIXTEEN_BIT or bucket.update_dtype in SIXTEEN_BIT:
            source.factor = 1 / divisor
        scale = progress.scales[number] = reducer.router.scale_factor / divisor / source.factor
        if accumulates := shards.has_data(bucket.indices):
            shards.apply_pending(number, leave=scale)
        # Measured at once, while the shard is still in the cache.
        measure = partial(shards.measure, number, progress.squares)
        output = ReduceOutput(shards.shard(number).flat, sum_dtype, accumulates, measure)
        return reducer.router.reduce_scatter(source, bucket.bounds, output)

    def finish(self) -> dict[int, list[int]]:
        """Send the rest, and return for each optimizer the parameters that any rank used."""
        ready_at: dict[BucketKey, int] = {}
        sparse: list[str] = []
        due = due_in_replicas(self.reducers, after_backward=True)
        with self._on_own_streams():
            wait_all(self._stalled or iter(()))
            while True:
                if self._has_gathers:
                    while self._queue:
                        self._launch_at_sync_point(len(self._queue), None)
                    self._launch_at_sync_point(0, None)  # no rank requests weights after this
                while self._queue:
                    wait_all(self._launch(*self._queue.popleft()))
                for reducer in self.reducers.values():
                    reducer.router.finish()
                summaries, highest_due, lowest_due = self._all_reduce_summaries(due.checksum)
                for optimizer_id, summary in summaries.items():
                    label = self.reducers[optimizer_id].parameters.label
                    sparse += map(label, np.flatnonzero(summary[_SPARSE]).tolist())
                    for number in range(len(self._progress[optimizer_id].awaited)):
                        ready_at.setdefault((optimizer_id, number), int(summary[_READY_AT, number]))
                    self._follow_summary(optimizer_id, summary)
                if not self._queue:
                    break
            for optimizer_id in self.reducers:
                self._all_reduce_squares(optimizer_id)
        for optimizer_id, progress in self._progress.items():
            if (stream := progress.module.current_stream(progress.device)) != progress.stream:
                stream.wait_stream(progress.stream)
            self.reducers[optimizer_id].source.end_change(progress.device)
        self._update_schedule(ready_at)

        used = {key: np.flatnonzero(each.used).tolist() for key, each in self._progress.items()}
        if highest_due:
            idle = [optimizer_id for optimizer_id, indices in used.items() if not indices]
            sync = ReplicaSync(self._group, self.reducers, due, after_backward=True)
            sync.run(highest_due == lowest_due, self.participants, idle)
        if sparse:
            raise OutOfStepError(sparse_message(sparse[0]))
        return used

    def _all_reduce_summaries(self, checksum: int) -> tuple[dict[int, np.ndarray], int, int]:
        """Return the summaries' maxima over the ranks, and the highest and lowest `checksum`."""
        for optimizer_id, reducer in self.reducers.items():
            if reducer.is_syncing:
                summary = self._progress[optimizer_id].summary
                summary[_UNSENT, list(reducer.unreduced)] = 1
                summary[_SPARSE, list(reducer.sparse)] = 1
                reducer.sparse.clear()
        own = [each.summary for each in self._progress.values()]
        highest = np.hstack([*own, np.array([[checksum], [-checksum], [0], [0]], dtype=np.int32)])
        self._group.all_reduce_(torch.from_numpy(highest), "max")
        *summaries, extremes = np.hsplit(highest, np.cumsum([each.shape[1] for each in own]))
        by_optimizer = dict(zip(self._progress, summaries, strict=True))
        return by_optimizer, int(extremes[0, 0]), -int(extremes[1, 0])

    def _follow_summary(self, optimizer_id: int, summary: np.ndarray) -> None:
        """Mark the gradients that any rank sent, and queue the buckets of those still held."""
        reducer, progress = self.reducers[optimizer_id], self._progress[optimizer_id]
        was_sent, buckets = summary[_SENT].tolist(), reducer.parameters.buckets
        for number, scale in progress.scales.items():
            sent = [index for index in buckets[number].indices if was_sent[index]]
            reducer.shards.mark(sent, scaled((), scale))
        progress.used |= summary[_SENT] > 0
        progress.summary[:_READY_AT] = 0
        unsent = np.flatnonzero(summary[_UNSENT]).tolist()
        reducer.parameters.place(unsent)
        numbers = sorted({progress.bucket_of[index] for index in unsent})
        self._queue.extend((optimizer_id, number) for number in numbers)

    def _all_reduce_squares(self, optimizer_id: int) -> None:
        """Sum the squares while all ranks are present, so a 2-norm later needs no sync point."""
        reducer, progress = self.reducers[optimizer_id], self._progress[optimizer_id]
        shards, parameters = reducer.shards, reducer.parameters
        # A written gradient may have been resharded, with no bucket sent.
        may_be_written = self._kind == WITHOUT_BACKWARD and shards.has_data(parameters.members)
        if not (progress.scales or may_be_written):
            return
        for number, bucket in enumerate(parameters.buckets):
            if number not in progress.scales and shards.has_data(bucket.indices):
                shards.measure(number, progress.squares)
        shards.forget_norms()
        with on_device(progress.device):
            group = reducer.router.shard_group
            shards.partial_norms[2.0] = norms.all_reduce_norms_(progress.squares, 2.0, group)

    def _update_schedule(self, ready_at: Mapping[BucketKey, int]) -> None:
        self._schedule.used.append({key: each.used for key, each in self._progress.items()})
        keys = []
        for optimizer_id, reducer in self.reducers.items():
            parameters = reducer.parameters
            expected = self._schedule.expected(optimizer_id, len(parameters.params)).tolist()
            for number, bucket in enumerate(parameters.buckets):
                if any(expected[index] for index in bucket.indices):
                    keys.append((optimizer_id, number))
        keys.reverse()  # among equals, the last layers first
        self._schedule.order = sorted(keys, key=lambda key: ready_at.get(key, math.inf))

    @contextmanager
    def _on_own_streams(self) -> Iterator[None]:
        with torch.no_grad(), ExitStack() as stack:
            stack.enter_context(profiler_label("shardwise.reduce"))
            for each in self._progress.values():
                if each.module.current_stream(each.device) != each.stream:
                    stack.enter_context(each.module.stream(each.stream))
            yield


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
