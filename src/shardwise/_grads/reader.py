"""Reading averaged gradients from the ranks' shards. Each gives its raw piece; the reader edits."""

import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise._comm.transport import FlatView
from shardwise._grads import edits, norms
from shardwise._grads.calls import Operation
from shardwise._grads.coordinator import Coordinator
from shardwise._grads.edits import ABSENT
from shardwise._grads.member import Reducer
from shardwise._utils.devices import on_device

# Below this, asking the one or two ranks that hold a gradient takes less time than a vote.
NEGOTIATE_FROM_BYTES = 1 << 18
# Steps in a row that make every gradient whole, before it counts as the loop's habit.
_HABIT_STEPS = 3
_log = logging.getLogger("shardwise")


class GradientReader:
    """On any rank, whatever the others are doing."""

    def __init__(self, reducer: Reducer, coordinator: Coordinator) -> None:
        self._reducer, self._coordinator = reducer, coordinator
        self._parameters, self._shards = reducer.parameters, reducer.local.shards
        self._source, self._group = reducer.source, coordinator.group
        self._read_in_step: set[int] = set()
        self._gathering_steps = 0

    @torch.inference_mode(False)
    @torch.no_grad()
    def read(self, index: int, all_present: bool = False) -> Tensor:
        """A new tensor, in the dtype of the update. `all_present` if all ranks are known to be here."""
        ops, slot = self._shards.pending_ops[index], self._parameters.slots.get(index)
        if slot is None or not isinstance(ops, tuple):
            dtype = self._parameters.update_dtype(index)
            return torch.zeros_like(self._parameters.params[index], dtype=dtype)
        self._read_in_step.add(index)
        bucket, nbytes = self._parameters.bucket(index), self._bytes_of([index])
        # After `model.to(...)` the transports follow only at the next meeting.
        may_gather = nbytes >= NEGOTIATE_FROM_BYTES and bucket.device == self._reducer.router.device
        if not all_present and (may_gather or not self._source.allows_remote_reads):
            all_present = self._source.all_ranks_read((index, bucket.update_dtype), nbytes)
        with on_device(bucket.device):
            return slot.unflatten(edits.apply_ops_(self._raw(index, all_present), ops))

    def _raw(self, index: int, is_together: bool) -> Tensor:
        slot, bucket = self._parameters.slots[index], self._parameters.bucket(index)
        flat = torch.empty(slot.numel, dtype=bucket.update_dtype, device=bucket.device)
        if slot.piece is not None and slot.numel:
            flat[slot.piece.start : slot.piece.stop] = self._shards.raw_piece(index)
        bounds = [min(max(bound - slot.offset, 0), slot.numel) for bound in bucket.bounds]
        router = self._reducer.router
        if is_together:
            with self._coordinator.exchanging(Operation.FULL_GRAD):
                router.start_gather(FlatView.of([flat]), bounds)
                router.finish()
            return flat
        for rank in router.holders:
            start, stop = bounds[router.positions[rank]], bounds[router.positions[rank] + 1]
            if start < stop and rank != self._group.rank:
                flat[start:stop] = self._source.read_from(rank, index)
        return flat

    def partial_norms(
        self, indices: Sequence[int], order: float, edited: bool, all_present: bool
    ) -> Tensor:
        """Every gradient's `norms.partial_norms`, raw or `edited`; read alone, only those of `indices`."""
        shards = self._shards
        known = shards.clamped_partial_norms if edited else shards.partial_norms
        if order in known:
            return known[order]
        read = ("norms", order, edited and shards.fingerprint())
        if all_present or self._source.all_ranks_read(read, self._bytes_of(indices)):
            with self._coordinator.exchanging(Operation.NORM):
                known[order] = shards.all_reduce_partial_norms(
                    self._reducer.router.shard_group, order, edited
                )
            return known[order]
        partial_norms = shards.zero_partial_norms()
        for index in indices:
            if isinstance(ops := shards.pending_ops[index], tuple) and self._bytes_of([index]):
                flat = edits.apply_ops_(self._raw(index, False), ops if edited else ())
                partial_norms[index : index + 1] = norms.partial_norms(
                    [flat], order, order != math.inf
                )
        return partial_norms

    def _bytes_of(self, indices: Sequence[int]) -> int:
        return sum(self._parameters.params[index].nbytes for index in indices)

    def end_step(self) -> None:
        """Say once what it costs, if the loop makes every gradient whole in every step."""
        if self._gathering_steps == _HABIT_STEPS:
            return
        read, self._read_in_step = self._read_in_step, set()
        present = (
            [i for i, ops in enumerate(self._shards.pending_ops) if ops is not ABSENT]
            if read
            else []
        )
        self._gathering_steps = (
            self._gathering_steps + 1 if read and read.issuperset(present) else 0
        )
        if self._gathering_steps == _HABIT_STEPS:
            _log.info(
                "This loop makes every p.grad whole in every step. That gathers %.1f MiB more a "
                "step, and gradients that are written or viewed take as much memory as at stage 1. "
                "Norms, clipping, and scaling by a number cost neither.",
                self._bytes_of(present) / 2**20,
            )
