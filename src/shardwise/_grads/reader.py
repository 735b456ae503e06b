"""Reading averaged gradients from the ranks' shards. Each gives its raw piece; the reader edits."""

import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise._comm.flat import FlatView
from shardwise._grads import edits, norms
from shardwise._grads.calls import Operation
from shardwise._grads.coordinator import Coordinator
from shardwise._grads.edits import ABSENT
from shardwise._grads.member import Member
from shardwise._utils.devices import on_device

# Below this, asking the one or two ranks that hold a gradient takes less time than a vote.
VOTE_FROM_BYTES = 1 << 18
# Steps in a row that make every gradient whole, before it counts as the loop's habit.
_HABIT_STEPS = 3
_log = logging.getLogger("shardwise")


class GradientReader:
    """On any rank, whatever the others are doing."""

    def __init__(self, member: Member, coordinator: Coordinator) -> None:
        self._member, self._coordinator = member, coordinator
        self._parameters, self._shards = member.parameters, member.local.shards
        self._source, self._group = member.source, coordinator.group
        self._read_in_step: set[int] = set()
        self._whole_steps = 0

    @torch.inference_mode(False)
    @torch.no_grad()
    def read(self, index: int, has_met: bool = False) -> Tensor:
        """A new tensor, in the dtype of the update. `has_met` if all ranks are known to be here."""
        note, slot = self._shards.notes[index], self._parameters.slots.get(index)
        if slot is None or not isinstance(note, tuple):
            dtype = self._parameters.update_dtype(index)
            return torch.zeros_like(self._parameters.params[index], dtype=dtype)
        self._read_in_step.add(index)
        bucket, nbytes = self._parameters.bucket(index), self._bytes_of([index])
        # After `model.to(...)` the transports follow only at the next meeting.
        may_gather = nbytes >= VOTE_FROM_BYTES and bucket.device == self._member.route.device
        if not has_met and (may_gather or not self._source.allows_lone_reads):
            has_met = self._source.has_company((index, bucket.update_dtype), nbytes)
        with on_device(bucket.device):
            return slot.unflatten(edits.carry_out_(self._raw(index, has_met), note))

    def _raw(self, index: int, is_together: bool) -> Tensor:
        slot, bucket = self._parameters.slots[index], self._parameters.bucket(index)
        flat = torch.empty(slot.numel, dtype=bucket.update_dtype, device=bucket.device)
        if slot.piece is not None and slot.numel:
            flat[slot.piece.start : slot.piece.stop] = self._shards.raw_run(index)
        bounds = [min(max(bound - slot.offset, 0), slot.numel) for bound in bucket.bounds]
        route = self._member.route
        if is_together:
            with self._coordinator.exchanging(Operation.FULL_GRAD):
                route.start_gather(FlatView.of([flat]), bounds)
                route.finish()
            return flat
        for rank in route.holders:
            start, stop = bounds[route.positions[rank]], bounds[route.positions[rank] + 1]
            if start < stop and rank != self._group.rank:
                flat[start:stop] = self._source.ask(rank, index)
        return flat

    def powers(self, indices: Sequence[int], order: float, edited: bool, has_met: bool) -> Tensor:
        """Every gradient's `norms.powers`, raw or `edited`; read alone, only those of `indices`."""
        shards = self._shards
        known = shards.edited_powers if edited else shards.powers
        if order in known:
            return known[order]
        read = ("norms", order, edited and shards.fingerprint())
        if has_met or self._source.has_company(read, self._bytes_of(indices)):
            with self._coordinator.exchanging(Operation.NORM):
                known[order] = shards.exchange_powers(self._member.route.shard_group, order, edited)
            return known[order]
        powers = shards.blank_powers()
        for index in indices:
            if isinstance(note := shards.notes[index], tuple) and self._bytes_of([index]):
                flat = edits.carry_out_(self._raw(index, False), note if edited else ())
                powers[index : index + 1] = norms.powers([flat], order, order != math.inf)
        return powers

    def _bytes_of(self, indices: Sequence[int]) -> int:
        return sum(self._parameters.params[index].nbytes for index in indices)

    def end_step(self) -> None:
        """Say once what it costs, if the loop makes every gradient whole in every step."""
        if self._whole_steps == _HABIT_STEPS:
            return
        read, self._read_in_step = self._read_in_step, set()
        present = (
            [i for i, note in enumerate(self._shards.notes) if note is not ABSENT] if read else []
        )
        self._whole_steps = self._whole_steps + 1 if read and read.issuperset(present) else 0
        if self._whole_steps == _HABIT_STEPS:
            _log.info(
                "This loop makes every p.grad whole in every step. That gathers %.1f MiB more a "
                "step, and gradients that are written or viewed take as much memory as at stage 1. "
                "Norms, clipping, and scaling by a number cost neither.",
                self._bytes_of(present) / 2**20,
            )
