"""One reduction of the gradients of all the optimizers on a process group."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, takewhile

import numpy as np
import torch

from shardwise._comm.group import Group, OutOfStepError
from shardwise._comm.sync import SyncPoint
from shardwise._comm.transport import ReduceOutput, Waits, wait_all
from shardwise._grads import edits, norms
from shardwise._grads.calls import SCALED_DIFFERENTLY, WIDENED, WITHOUT_BACKWARD, sparse_message
from shardwise._grads.member import BucketKey, Flags, Reducer, Schedule
from shardwise._grads.replica_sync import ReplicaSync
from shardwise._params.options import SIXTEEN_BIT
from shardwise._utils.devices import on_device
from shardwise._utils.torch_private import profiler_label

# The rows of a summary, which has a column for each parameter; _READY_AT uses one for each bucket.
_SENT, _UNSENT, _SPARSE, _READY_AT = range(4)
_NEVER = np.iinfo(np.int32).max


class _Progress:
    """One member's part in a reduction."""

    def __init__(self, reducer: Reducer, expected: Flags) -> None:
        parameters, device = reducer.parameters, reducer.router.device
        self.bucket_of = parameters.bucket_of
        # For each bucket, the gradients that it still waits for.
        is_awaited = (expected & reducer.is_syncing).tolist()
        self.awaited = [{i for i in each.indices if is_awaited[i]} for each in parameters.buckets]
        self.summary = np.zeros((4, len(parameters.params)), dtype=np.int32)
        self.summary[_READY_AT] = _NEVER
        self.used = np.zeros(len(parameters.params), dtype=bool)
        # For each bucket that was launched, the factor that is left to note.
        self.scales: dict[int, float] = {}
        self.squares = reducer.local.shards.zero_partial_norms()
        # All the reduction's work goes on this stream, whichever one a hook runs on.
        self.module = torch.get_device_module(device)
        self.device, self.stream = device, self.module.current_stream(device)


class Reduction:
    """Buckets leave in the schedule's order on every rank, each once its expected gradients are in.

    The schedule decides only how early memory is freed. Whatever it misses follows the summary.
    """

    def __init__(
        self,
        group: Group,
        reducers: Mapping[int, Reducer],
        lead: int,
        ranks: int,
        kind: int,
        vote_seconds: float | None,
        sync: Callable[[ReplicaSync, bool, list[int]], None],
    ) -> None:
        """`ranks` divides the sum. If `kind` is WIDENED, some gradient is wider than its parameter.

        With WITHOUT_BACKWARD there is no backward pass, so the schedule is neither used nor changed.
        `sync` runs a `ReplicaSync`, given whether the ranks agree on it, and the idle reducers.

        `vote_seconds` is set if ranks gather weights meanwhile. Buckets then leave at meetings too,
        so that all ranks launch both kinds of collective in one order.
        """
        self._vote_seconds = vote_seconds
        self._group, self.reducers, self._ranks, self._sync = group, dict(reducers), ranks, sync
        self._widens, self._without_backward = kind == WIDENED, kind == WITHOUT_BACKWARD
        self._schedule = schedule = (
            Schedule([]) if self._without_backward else reducers[lead].schedule
        )
        order = schedule.order
        if order is None:
            parameters = reducers[lead].parameters
            numbers = parameters.sharded_among(range(len(parameters.buckets)))
            order = [(lead, number) for number in reversed(numbers)]
        self._queue = deque(key for key in order if key[0] in reducers)
        self._progress: dict[int, _Progress] = {}
        for optimizer_id, reducer in reducers.items():
            if schedule.order is None:
                expected = np.array(reducer.parameters.trainable(), dtype=bool)
            else:
                expected = schedule.expected(optimizer_id, len(reducer.parameters.params))
            self._progress[optimizer_id] = _Progress(reducer, expected)
            if reducer.local.shards.has_device_factors():  # adding to them would hide a difference
                reducer.checks.require_same(
                    [reducer.local.shards.scale_vector()], SCALED_DIFFERENTLY
                )
        for reducer in reducers.values():
            reducer.source.begin_change(is_collective=True)
        self._completions = 0
        # A launch that was put aside, because another rank did not come.
        self._stalled: Waits | None = None

    def mark_ready(self, optimizer_id: int, index: int) -> bool:
        """From a parameter's hook. Whether a bucket can now leave."""
        if (progress := self._progress.get(optimizer_id)) is None:
            return False
        # Autograd runs each node on the stream of its forward, which may still be writing.
        if (stream := progress.module.current_stream(progress.device)) != progress.stream:
            progress.stream.wait_stream(stream)
            if (gradient := self.reducers[optimizer_id].local.unreduced.get(index)) is not None:
                gradient.record_stream(progress.stream)
        if (number := progress.bucket_of.get(index)) is None:
            return False
        awaited = progress.awaited[number]
        awaited.discard(index)
        if awaited:
            return False
        self._completions += 1
        progress.summary[_READY_AT, number] = self._completions
        return self._can_launch()

    def _can_launch(self) -> bool:
        return self._stalled is None and bool(self._queue) and self._is_ready(self._queue[0])

    def _is_ready(self, key: BucketKey) -> bool:
        return not self._progress[key[0]].awaited[key[1]]

    def _launch_at_sync_point(self, ready: int, timeout: float | None) -> bool:
        """As many buckets as are ready on every rank."""
        sync_point = SyncPoint(self._group, "backward", {"ready": ready}, is_counted=False)
        if all_present := sync_point.wait(timeout):
            for _ in range(int(sync_point.lowest("ready"))):
                wait_all(self._launch(*self._queue.popleft()))
        return all_present

    def launch_ready(self, timeout: float | None) -> None:
        with self._on_own_streams():
            while self._can_launch():
                if self._vote_seconds is not None:
                    ready = sum(1 for _ in takewhile(self._is_ready, self._queue))
                    if self._launch_at_sync_point(ready, self._vote_seconds):
                        continue
                    return
                waits = self._launch(*self._queue.popleft())
                for wait in waits:
                    if not wait(timeout):
                        self._stalled = chain([wait], waits)
                        break

    @contextmanager
    def _on_own_streams(self) -> Iterator[None]:
        with torch.no_grad(), ExitStack() as stack:
            stack.enter_context(profiler_label("shardwise.reduce"))
            for each in self._progress.values():
                if each.module.current_stream(each.device) != each.stream:
                    stack.enter_context(each.module.stream(each.stream))
            yield

    def _launch(self, optimizer_id: int, number: int) -> Waits:
        reducer, progress = self.reducers[optimizer_id], self._progress[optimizer_id]
        bucket, local = reducer.parameters.buckets[number], reducer.local
        unreduced = local.unreduced if reducer.is_syncing else {}
        gradients = [unreduced.pop(index, None) for index in bucket.indices]
        progress.summary[_SENT, bucket.indices] = [each is not None for each in gradients]

        chosen = reducer.parameters.options.reduce_dtype if bucket.dtype.is_floating_point else None
        # Unless told otherwise, gradients travel as they are and are added in the update's dtype.
        sum_dtype = chosen or bucket.update_dtype
        source = bucket.flat_view(gradients, sum_dtype if chosen or self._widens else bucket.dtype)
        # A second hook for the same parameter would overwrite reserved room that is being sent.
        source.is_stable = bucket.indices[0] not in local.reserved
        # Dividing first keeps a 16-bit sum from overflowing. Otherwise the mean is only noted.
        if sum_dtype in SIXTEEN_BIT or bucket.update_dtype in SIXTEEN_BIT:
            source.factor = 1 / self._ranks
        scale = progress.scales[number] = reducer.router.scale_factor / self._ranks / source.factor
        if accumulates := local.shards.has_data(bucket.indices):
            local.shards.apply_pending(number, leave=scale)
        # Measured at once, while the shard is still in the cache.
        measure = partial(local.shards.measure, number, progress.squares)
        total = ReduceOutput(local.shards.shard(number).flat, sum_dtype, accumulates, measure)
        return reducer.router.reduce_scatter(source, bucket.bounds, total)

    def finish(self) -> dict[int, list[int]]:
        """Send the rest. Gives, for each member, the parameters that any rank used."""
        ready_at: dict[BucketKey, int] = {}
        sparse: list[str] = []
        replicas = ReplicaSync(self._group, self.reducers, after_backward=True)
        with self._on_own_streams():
            wait_all(self._stalled or iter(()))
            while True:
                if self._vote_seconds is not None:
                    while self._queue:
                        self._launch_at_sync_point(len(self._queue), None)
                    self._launch_at_sync_point(0, None)  # no rank wishes for weights after this
                while self._queue:
                    wait_all(self._launch(*self._queue.popleft()))
                for reducer in self.reducers.values():
                    reducer.router.finish()
                summaries, (highest, lowest) = self._exchange_summaries(replicas.checksum)
                for optimizer_id, summary in summaries.items():
                    label = self.reducers[optimizer_id].parameters.label
                    sparse += map(label, np.flatnonzero(summary[_SPARSE]).tolist())
                    for number in range(len(self._progress[optimizer_id].awaited)):
                        ready_at.setdefault((optimizer_id, number), int(summary[_READY_AT, number]))
                    self._follow_summary(optimizer_id, summary)
                if not self._queue:
                    break
            for optimizer_id in self.reducers:
                self._share_squares(optimizer_id)
        for each in self._progress.values():
            if (stream := each.module.current_stream(each.device)) != each.stream:
                stream.wait_stream(each.stream)
        for optimizer_id, reducer in self.reducers.items():
            reducer.source.end_change(self._progress[optimizer_id].device)
        self._learn(ready_at)
        if highest:
            idle = [
                optimizer_id for optimizer_id, each in self._progress.items() if not each.used.any()
            ]
            self._sync(replicas, highest == lowest, idle)
        if sparse:
            raise OutOfStepError(sparse_message(sparse[0]))
        return {
            optimizer_id: np.flatnonzero(each.used).tolist()
            for optimizer_id, each in self._progress.items()
        }

    def _exchange_summaries(self, checksum: int) -> tuple[dict[int, np.ndarray], tuple[int, int]]:
        """Facts of the hosts, on the control channel. Also gives the extremes of `checksum`."""
        for optimizer_id, reducer in self.reducers.items():
            summary, local = self._progress[optimizer_id].summary, reducer.local
            if reducer.is_syncing:
                summary[_UNSENT, list(local.unreduced)] = summary[_SPARSE, list(local.sparse)] = 1
                local.sparse.clear()
        own = [each.summary for each in self._progress.values()]
        highest = np.hstack([*own, np.array([[checksum], [-checksum], [0], [0]], dtype=np.int32)])
        self._group.all_reduce_(torch.from_numpy(highest), "max")
        *summaries, extremes = np.hsplit(highest, np.cumsum([each.shape[1] for each in own]))
        by_optimizer = dict(zip(self._progress, summaries, strict=True))
        return by_optimizer, (int(extremes[0, 0]), -int(extremes[1, 0]))

    def _follow_summary(self, optimizer_id: int, summary: np.ndarray) -> None:
        """Note what was sent, and queue what is left, as after reentrant checkpointing."""
        reducer, progress = self.reducers[optimizer_id], self._progress[optimizer_id]
        was_sent = summary[_SENT].tolist()
        for number, scale in progress.scales.items():
            sent = [
                index for index in reducer.parameters.buckets[number].indices if was_sent[index]
            ]
            reducer.local.shards.mark(sent, edits.scaled((), scale))
        progress.used |= summary[_SENT] > 0
        progress.summary[:_READY_AT] = 0
        unsent = np.flatnonzero(summary[_UNSENT]).tolist()
        reducer.parameters.place(unsent)
        self._queue.extend(
            (optimizer_id, n) for n in sorted({progress.bucket_of[i] for i in unsent})
        )

    def _share_squares(self, optimizer_id: int) -> None:
        """Now that all ranks are here, so that a 2-norm needs no meeting, and no host."""
        reducer, progress = self.reducers[optimizer_id], self._progress[optimizer_id]
        shards = reducer.local.shards
        # A written gradient may have been folded in, with no bucket sent.
        may_be_folded = self._without_backward and shards.has_data(reducer.parameters.members)
        if not (progress.scales or may_be_folded):
            return
        for number, bucket in enumerate(reducer.parameters.buckets):
            if number not in progress.scales and shards.has_data(bucket.indices):
                shards.measure(number, progress.squares)
        shards.forget_norms()
        with on_device(progress.device):
            shards.partial_norms[2.0] = norms.all_reduce_norms_(
                progress.squares, 2.0, reducer.router.shard_group
            )

    def _learn(self, ready_at: Mapping[BucketKey, int]) -> None:
        self._schedule.used.append(
            {optimizer_id: each.used for optimizer_id, each in self._progress.items()}
        )
        keys = []
        for optimizer_id, reducer in self.reducers.items():
            expected = self._schedule.expected(
                optimizer_id, len(reducer.parameters.params)
            ).tolist()
            buckets = enumerate(reducer.parameters.buckets)
            keys += [
                (optimizer_id, n) for n, each in buckets if any(expected[i] for i in each.indices)
            ]
        keys.reverse()  # among equals, the last layers first
        self._schedule.order = sorted(keys, key=lambda key: ready_at.get(key, math.inf))
