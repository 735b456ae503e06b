"""One optimizer's gradients at stage 2: its backward hooks, and the keeper of its handles."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardwise import _torch_private
from shardwise._gradients import norms
from shardwise._gradients.choice import StageChoice
from shardwise._gradients.coordinator import Coordinator
from shardwise._gradients.ledger import ABSENT, DATA, SCALE, STATUS, Indices
from shardwise._gradients.local import LocalGradients
from shardwise._gradients.roll_call import Call, Operation, Roll
from shardwise._gradients.round import Plan
from shardwise._options import Options
from shardwise._parameters import Parameters
from shardwise._transport.group import Numbers
from shardwise._transport.route import Route

# An infinite argument would read as no argument at all in a roll call.
_LARGEST_ORDER = 1e300


class ShardedGradients:
    """At stage 1 this only answers roll calls."""

    def __init__(
        self,
        parameters: Parameters,
        options: Options,
        choice: StageChoice,
        route: Route,
        coordinator: Coordinator,
    ) -> None:
        self.parameters, self.buffers, self.options = parameters, parameters.buffers, options
        self.route, self.coordinator, self._choice = route, coordinator, choice
        self.local = LocalGradients(
            self.buffers, cast(Callable[[], "ShardedGradients"], weakref.ref(self))
        )
        self.handles = self.local.handles
        self.plan: Plan = Plan()
        self.is_syncing: bool = True
        self.closed_because: str | None = None
        # Serves the other ranks' step and the like, once this rank has run out of inputs.
        self.on_joined: Callable[[Roll, Call], None] = lambda roll, call: None
        self._hooks: list[RemovableHandle] = []
        self._norms: dict[tuple[float, int | None], Numbers] = {}
        self.serial = coordinator.enrol(self)
        self.refresh()

    @property
    def has_handles(self) -> bool:
        return self._choice.stage == 2 and not self.options.reduce_in_step

    def refresh(self) -> None:
        self.parameters.follow_groups()
        known = len(self.handles)
        if known < len(self.buffers.params):
            self.local.grow()
            self.watch(known)
        if self.has_handles:
            self.local.notice_changes()

    def watch(self, first: int = 0) -> None:
        if self._choice.stage != 1 and not self.options.reduce_in_step:
            for index in range(first, len(self.handles)):
                self._watch(index)

    def _watch(self, index: int) -> None:
        param = self.buffers.params[index]
        if not (param.is_floating_point() or param.is_complex()) or param.is_inference():
            return
        # A frozen parameter keeps its hook, so unfreezing it needs no call.
        was_trainable = param.requires_grad
        param.requires_grad_(True)
        self._hooks.append(param.register_post_accumulate_grad_hook(partial(self._hook, index)))
        param.requires_grad_(was_trainable)

    def unwatch(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _hook(self, index: int, param: Tensor) -> None:
        coordinator, choice = self.coordinator, self._choice
        if (choice.stage if choice.is_checked else choice.decide()) == 1:
            self.unwatch()
            return
        grad = param.grad
        if grad is None or self.closed_because:
            return
        with coordinator.lock:
            current = coordinator.running_round()
            if grad is not self.handles[index]:
                if current is None and self.is_syncing and type(grad) is Tensor:
                    # The roll call then finds all gradients cleared, which it notes at once.
                    param.grad = None
                    current = coordinator.open_round(self.serial)
                self.local.take(index, grad)
            if self.is_syncing:
                current = current or coordinator.open_round(self.serial)
                if current.arrive(self.serial, index):
                    with coordinator.exchanging(Operation.BACKWARD):
                        current.launch_ready()

    @contextmanager
    def syncing(self, enabled: bool) -> Iterator[None]:
        before, self.is_syncing = self.is_syncing, enabled
        try:
            yield
        finally:
            self.is_syncing = before

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        with self.syncing(False):
            yield
        if self.has_handles and not self.closed_because:
            self.refresh()
            self.local.unsettle()

    def flush(self) -> None:
        """Reduce what this rank still holds. Ranks that hold nothing join in at their next call."""
        self.coordinator.require_idle("reading or clamping a gradient")
        if self.local.pending or self.local.sparse or self.local.is_unsettled:
            with self.syncing(True):
                self.coordinator.reduce_now(self.serial)

    def call(self, operation: Operation, argument: float = 0.0) -> Roll:
        self.coordinator.require_idle(operation.value)
        self.refresh()
        self.parameters.refresh(rebind=operation is Operation.STEP)
        self.flush()
        with self.syncing(True):
            return self.coordinator.call(Call(operation, self.serial, argument), is_fresh=True)

    def close(self, reason: str) -> None:
        self.closed_because = self.closed_because or reason
        self.coordinator.members.pop(self.serial, None)
        self.unwatch()
        self.local.release()

    # What the coordinator asks for.

    def layout_facts(self) -> tuple[int, int]:
        return self.buffers.signature, len(self.buffers.params)

    def follow_device(self) -> None:
        if self.buffers.buckets and self.buffers.buckets[0].device != self.route.device:
            self.route.connect(self.buffers.buckets[0].device)

    def reduced(self, used: Indices, show: bool) -> None:
        if self.is_syncing:
            self.local.settle()
        if not len(used) or self.options.reduce_in_step:
            return
        if self.closed_because:
            self.local.clear()
            return
        self._choice.settle(2)
        if show:
            self.local.show(used)
        else:
            # After a failed backward pass the user may have cleared gradients already.
            self.local.ledger.mark([i for i in used if self.local.handles[i] is None], ABSENT)

    def copy_edits(self, edits: Numbers) -> None:
        if not np.array_equal(self.local.ledger.edits, edits, equal_nan=True):
            self.local.ledger.edits = edits.copy()
            self.local.ledger.versions += 1
            if self.has_handles:
                self.local.match_ledger()

    def forget_norms(self) -> None:
        self._norms.clear()

    def follow(self, roll: Roll, call: Call) -> None:
        if call.operation is Operation.NORM:
            self._exchange_norms(roll, call.argument)
        else:
            self.on_joined(roll, call)

    # What handles ask for.

    def version(self, index: int) -> int:
        return int(self.local.ledger.versions[index])

    def norm_dtype(self, index: int) -> torch.dtype:
        return self.buffers.update_dtype(index)

    def accumulate(self, index: int, gradient: Tensor) -> None:
        with self.coordinator.lock:
            self.coordinator.running_round()
            self.local.ledger.versions[index] += 1
            # Autograd may have given the same memory to another parameter.
            self.local.add(index, gradient, copy=True)

    def multiply(self, indices: Indices, factor: float) -> None:
        self.coordinator.require_idle("scaling a gradient")
        self.local.ledger.multiply(indices, factor)
        if pending := self.local.pending_among(indices):
            _torch_private.foreach_mul_(pending, factor)

    def zero(self, indices: Indices) -> None:
        self.coordinator.require_idle("zeroing a gradient")
        self.local.ledger.zero(indices)
        for pending in self.local.pending_among(indices):
            pending.zero_()

    def clamp(self, indices: Indices, low: float, high: float) -> None:
        self._flush_if_needed(indices)
        self.local.ledger.clamp(indices, low, high)

    def _flush_if_needed(self, indices: Indices) -> None:
        self.coordinator.require_idle("reading or clamping a gradient")
        if self.local.is_unsettled or self.local.pending_among(indices):
            self.flush()

    def norms(self, indices: Indices, order: float) -> Numbers:
        self._flush_if_needed(indices)
        ledger = self.local.ledger
        has_data = ledger.edits[STATUS, indices] == DATA
        is_clamped = bool(ledger.is_clamped(indices).any())
        if not has_data.any():
            return np.zeros(len(indices))
        if order == 2 and not is_clamped and not ledger.unmeasured[indices][has_data].any():
            sums = ledger.squares
        else:
            key = (order, ledger.fingerprint() if is_clamped else None)
            if key not in self._norms:
                argument = min(order, _LARGEST_ORDER) * (-1 if is_clamped else 1)
                roll = self.coordinator.call(Call(Operation.NORM, self.serial, argument))
                with self.coordinator.exchanging(Operation.NORM):
                    self._norms[key] = self._exchange_norms(roll, argument)
            sums = self._norms[key]
        with np.errstate(all="ignore"):
            scales = 1.0 if is_clamped else np.abs(ledger.edits[SCALE, indices])
            return np.where(has_data, norms.root(sums[indices], order) * scales, 0.0)

    @torch.no_grad()
    def _exchange_norms(self, roll: Roll, argument: float) -> Numbers:
        """All norms at once. A negative argument asks for them with the asker's edits made."""
        order = math.inf if abs(argument) == _LARGEST_ORDER else abs(argument)
        ledger, control = self.local.ledger, self.coordinator.control
        edits = None
        if argument < 0:
            edits = self.coordinator.group.broadcast_object(ledger.edits, roll.lowest("norm_rank"))
        own = ledger.local_powers(order, edits, exact=order not in (1, 2, math.inf))
        if order != math.inf:
            return control.all_reduce(own, "sum")
        # Backends differ on the maximum of a NaN.
        is_nan = np.isnan(own)
        both = control.all_reduce(np.concatenate([np.where(is_nan, 0, own), is_nan]), "max")
        return np.where(both[len(own) :] > 0, math.nan, both[: len(own)])
