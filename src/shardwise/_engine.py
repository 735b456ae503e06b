"""One optimizer's parts, put together: reduce, clip, update, gather."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise import _construction, _torch_private, _update
from shardwise._buffers import Buffers
from shardwise._gradients import norms
from shardwise._gradients.coordinator import coordinator_for
from shardwise._gradients.ledger import ABSENT, DATA, STATUS, Indices
from shardwise._gradients.replicated import ReplicatedGradients
from shardwise._gradients.roll_call import Call, Operation, Roll
from shardwise._gradients.sharded import ShardedGradients
from shardwise._gradients.stage import StageChoice
from shardwise._optimizer_kinds import is_elementwise
from shardwise._options import Options
from shardwise._parameters import Parameters, listed
from shardwise._state import ShardedState
from shardwise._transport.group import Group, named
from shardwise._transport.rendezvous import meet
from shardwise._transport.route import Route
from shardwise._transport.scheme import Level, Scheme, own_position, read_scheme

_live: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Engine:
    def __init__(self, outer: Optimizer, built: Optimizer, options: Options, group: Group) -> None:
        """Collective. The ranks have agreed that they build the same."""
        self.options, self.group = options, group
        self.levels = read_scheme(options.sharding_scheme, group)
        self._fitting_schemes: set[tuple[Level, ...]] = set()
        self.grad_norm: Tensor | None = None
        self._closed_because: str | None = None
        self._is_reduced = False
        self.steps = 0
        # What `shard_optimizer` was given; its schedulers still look at it.
        self.plain: Optimizer | None = None
        self.sharded: ShardedGradients | None = None
        params, _ = listed(built.param_groups)
        device = params[0].device if params else group.control_device

        position = 0
        if group.size > 1:
            coordinator = coordinator_for(group, options.transport)
            route = Route(self.levels, group, coordinator.network, options.transport, device)
            position = route.positions[group.rank]
        self.buffers = Buffers(position, group.size, is_elementwise(type(built)), options)
        self.parameters = Parameters(outer, built, self.buffers)
        self.state = ShardedState(self.parameters, group)
        self.choice = StageChoice(options, self.buffers)
        self.replicated = ReplicatedGradients(self.parameters, group)
        self.adopt(params)
        if group.size > 1:
            self.sharded = ShardedGradients(
                self.parameters, options, self.choice, route, coordinator
            )
            follow = weakref.WeakMethod(self._follow)
            self.sharded.on_joined = lambda roll, call: (follow() or _gone)(roll, call)
        _live.add(self)

    def adopt(self, params: list[Tensor]) -> None:
        """Collective. Start on parameters that have just entered the groups."""
        for other in list(_live):
            if other is not self and any(id(param) in other.buffers.index_of for param in params):
                other.close("was replaced by a newer optimizer on the same parameters")
        self.parameters.refresh()
        self.parameters.place(self.buffers.index(param) for param in params if param.requires_grad)
        _construction.copy_from_first_rank(self.group, params)
        if self.sharded is not None:
            self.sharded.refresh()

    def close(self, reason: str) -> None:
        self._closed_because = self._closed_because or reason
        _live.discard(self)
        if self.sharded is not None:
            self.sharded.close(reason)

    def require_open(self) -> None:
        if reason := self._closed_because or (self.sharded and self.sharded.closed_because):
            raise RuntimeError(f"This optimizer {reason}, and cannot be used any more.")

    def stage_2(self) -> ShardedGradients | None:
        """The sharded gradients, or None where they are ordinary tensors."""
        self.require_open()
        if self.sharded is None:
            self.parameters.refresh()
            return None
        if self.choice.decide() == 2:
            return self.sharded
        self.sharded.unwatch()
        self.parameters.refresh()
        return None

    def take_over_averaging(self, reduce_dtype: torch.dtype | None) -> None:
        """Move to stage 2, for a model wrapper that is built after the optimizer."""
        self.require_open()
        reduce_dtype = reduce_dtype or self.options.reduce_dtype
        self.options = replace(self.options, stage=2, reduce_dtype=reduce_dtype)
        self.choice.stage, self.choice.is_checked = 2, False
        if self.sharded is not None:
            self.sharded.options = self.options
            self.sharded.unwatch()
            self.sharded.watch()

    def scheme_factor(self, scheme: Scheme | None) -> float:
        """How a scheme given to `step` scales the gradients, beside the constructor's."""
        levels = self.levels if scheme is None else read_scheme(scheme, self.group)
        if scheme is not None:
            self._require_same_shards(levels)
        factor = math.prod(level.scale_factor for level in levels)
        if self.sharded is None or self.choice.stage == 1:
            return factor
        return factor / self.sharded.route.scale_factor

    def _require_same_shards(self, levels: tuple[Level, ...]) -> None:
        """Collective the first time. The state has its owners, whatever the scheme says now."""
        if self.sharded is None or levels in self._fitting_schemes:
            return
        self.sharded.call(Operation.SCHEME)
        differs = own_position(levels, self.group) != own_position(self.levels, self.group)
        with self.sharded.coordinator.exchanging(Operation.SCHEME):
            differs = self.group.all_reduce([differs], "max")[0] > 0
        if differs:
            raise ValueError(
                "This sharding_scheme does not fit the shards: it would give ranks other shards "
                "than they hold. Give the scheme to the constructor."
            )
        self._fitting_schemes.add(levels)

    def reduce(self, scheme: Scheme | None) -> None:
        sharded = self.stage_2()
        factor = self.scheme_factor(scheme)
        if sharded is None:
            for grad in self.replicated.present().values() if factor != 1 else ():
                grad.mul_(factor)
            return
        if self.options.reduce_in_step:
            self._reduce_ordinary_gradients(sharded)
        sharded.flush()
        if factor != 1:
            sharded.multiply(self._indices(), factor)

    def _reduce_ordinary_gradients(self, sharded: ShardedGradients) -> None:
        sharded.refresh()
        sharded.local.clear()
        for index, grad in self.replicated.present().items():
            sharded.local.pending[index] = grad.detach()
        sharded.coordinator.reduce_now(sharded.serial)
        self._is_reduced = True

    @contextmanager
    def _averaged(self, sharded: ShardedGradients) -> Iterator[bool]:
        """Yields whether the ledger was filled just for now, from ordinary local gradients."""
        if not self.options.reduce_in_step or self._is_reduced:
            yield False
            return
        self._reduce_ordinary_gradients(sharded)
        try:
            yield True
        finally:
            self._forget_reduction(sharded)

    def _forget_reduction(self, sharded: ShardedGradients) -> None:
        self._is_reduced = False
        sharded.local.clear()

    def _indices(self) -> Indices:
        members = [index for members in self.parameters.membership for index in members]
        return np.array(members, dtype=np.intp)

    def clip(self, max_norm: float, order: float) -> Tensor:
        sharded = self.stage_2()
        if sharded is None:
            self.grad_norm = self.replicated.clip(max_norm, order)
            return self.grad_norm
        with self._averaged(sharded) as is_temporary:
            sharded.call(Operation.CLIP)
            indices = self._indices()
            norm = norms.total_norm(sharded.norms(indices, order), order)
            factor = 1.0 if max_norm == math.inf else norms.clip_factor(max_norm, norm)
            sharded.multiply(indices, factor)
            for grad in self.replicated.present().values() if is_temporary else ():
                grad.mul_(factor)
        is_double = any(bucket.dtype == torch.float64 for bucket in self.buffers.buckets)
        self.grad_norm = torch.full((), norm, dtype=torch.float64, device=sharded.route.device).to(
            torch.float64 if is_double else torch.float32
        )
        return self.grad_norm

    def expose_gradients(self) -> None:
        """Collective. Set `.grad` on the inner optimizer's pieces, which may then be edited."""
        sharded = self.stage_2()
        if sharded is None:
            grads = self.replicated.present()
            self.parameters.place(grads)
            _update.attach_replicated(self.parameters, grads)
        else:
            sharded.call(Operation.EXPOSE)
            self._expose(sharded)
        self.parameters.local.lend(self.parameters.groups, self.parameters.state)

    def _expose(self, sharded: ShardedGradients) -> None:
        _update.attach_sharded(sharded, self._present(sharded))
        sharded.local.ledger.unmeasured[:] = True

    def _present(self, sharded: ShardedGradients) -> Indices:
        indices = self._indices()
        return indices.compress(sharded.local.ledger.edits[STATUS, indices] != ABSENT)

    def update(self, kwargs: Mapping[str, Any]) -> None:
        sharded = self.stage_2()
        if self.sharded is None:
            self._update(None, kwargs)
            return
        if sharded is not None and self.options.reduce_in_step and not self._is_reduced:
            self._reduce_ordinary_gradients(sharded)
        mark = 0 if sharded else self.replicated.fingerprint(self.replicated.present())
        roll = self.sharded.call(Operation.STEP, mark)
        with self.sharded.coordinator.exchanging(Operation.STEP):
            self._update(roll, kwargs)

    @torch.no_grad()
    def _update(self, roll: Roll | None, kwargs: Mapping[str, Any]) -> None:
        sharded = self.stage_2()
        source = roll.lowest("active_rank") if roll and roll.has("joined") else None
        if source is not None:
            self._copy_hyperparameters(source)
        self.parameters.refresh(rebind=True)
        borrowed = source is not None and sharded is None
        with self.replicated.shared_from(source or 0) if borrowed else nullcontext():
            if sharded is not None:
                present = self._present(sharded).tolist()
                _update.attach_sharded(sharded, present)
            else:
                grads = self.replicated.present()
                if self.group.size > 1 and not borrowed:
                    self.replicated.check_are_averaged(grads)
                self.parameters.place(present := list(grads))
                _update.attach_replicated(self.parameters, grads)
            self.state.mark_stepped()
            self.steps += 1
            route = self.sharded.route if self.sharded else None
            _update.step_and_gather(self.parameters, present, route, kwargs)
        if sharded is not None and self.options.reduce_in_step:
            self._forget_reduction(sharded)

    @torch.no_grad()
    def gather_weights(self) -> None:
        """Collective. Pass on what was written into the inner optimizer's pieces."""
        self.require_open()
        self.parameters.refresh(rebind=True)
        self.state.forget_consolidation()
        if self.sharded is None:
            _update.gather(self.buffers.buckets, None)
        else:
            self.sharded.call(Operation.GATHER)
            with self.sharded.coordinator.exchanging(Operation.GATHER):
                _update.gather(self.buffers.buckets, self.sharded.route)
        torch.autograd.graph.increment_version([slot.param for slot in self.buffers.slots.values()])

    def _copy_hyperparameters(self, source: int) -> None:
        own = self.parameters.hyperparameters()
        if (theirs := self.group.broadcast_object(own, source)) != own:
            self.parameters.set_hyperparameters(theirs)

    def end_join(self, is_last_joiner: bool) -> None:
        """Collective. Ranks that ran out of inputs early catch up with the last."""
        assert self.sharded is not None
        coordinator = self.sharded.coordinator
        if is_last_joiner:
            roll = coordinator.call(Call(Operation.END_JOIN, self.sharded.serial))
            with coordinator.exchanging(Operation.END_JOIN):
                self._copy_hyperparameters(roll.lowest("active_rank"))
        else:
            coordinator.serve_once()

    def _follow(self, roll: Roll, call: Call) -> None:
        """This rank has run out of inputs, but still owns a shard."""
        assert self.sharded is not None
        actions: dict[Operation, Callable[[ShardedGradients], Any]] = {
            Operation.STEP: lambda _: self._update(roll, {}),
            Operation.END_JOIN: lambda _: self._copy_hyperparameters(roll.lowest("active_rank")),
            Operation.FULL_GRAD: lambda sharded: _update.gather_gradient(
                sharded, int(call.argument)
            ),
            Operation.EXPOSE: self._expose,
            Operation.CLIP: lambda _: None,
            Operation.IDLE: lambda _: None,
        }
        if call.operation not in actions:
            raise RuntimeError(
                f"Another rank called {call.operation.value} after this one ran out of inputs. "
                "Call it outside Join."
            )
        actions[call.operation](self.sharded)

    def full_grad(self, param: Tensor) -> Tensor | None:
        sharded = self.stage_2()
        index = self.buffers.index(param)
        if sharded is None:
            return None if param.grad is None else param.grad.detach().clone()
        with self._averaged(sharded):
            sharded.call(Operation.FULL_GRAD, index)
            with sharded.coordinator.exchanging(Operation.FULL_GRAD):
                return _update.gather_gradient(sharded, index)

    @torch.no_grad()
    def average_in_place(self) -> None:
        """Collective, with `reduce_in_step`. Make each `p.grad` the average, as DDP would."""
        if (sharded := self.stage_2()) is not None:
            with self._averaged(sharded), sharded.coordinator.exchanging(Operation.FULL_GRAD):
                _update.gather_all_gradients(sharded)

    def set_full_grad(self, param: Tensor, value: Tensor) -> None:
        sharded = self.stage_2()
        index = self.buffers.index(param)
        if value.shape != param.shape:
            raise ValueError(
                f"The gradient has shape {tuple(value.shape)}, but {self.parameters.label(index)} "
                f"has shape {tuple(param.shape)}."
            )
        if sharded is None or self.options.reduce_in_step:
            param.grad = torch.empty_like(param).copy_(value.detach())
            return
        sharded.call(Operation.SET_GRAD, index)
        self.parameters.place([index])
        ledger, slot, number = (
            sharded.local.ledger,
            self.buffers.slots[index],
            self.buffers.bucket_of[index],
        )
        if slot.piece is not None:
            slot.within(ledger.shard(number).flat).copy_(slot.cut(value.detach()))
        ledger.mark([index], DATA)
        ledger.unmeasured[index] = True
        sharded.forget_norms()
        sharded.local.show(np.array([index]))

    def zero_grad(self, set_to_none: bool) -> None:
        grads = []
        for group in self.parameters.groups:
            for param in group["params"]:
                if set_to_none:
                    param.grad = None
                elif (grad := param.grad) is not None:
                    if grad.requires_grad:
                        grad = param.grad = grad.detach()
                    grads.append(grad)
        if grads:
            _torch_private.foreach_zero_(grads)
        if self._is_reduced and self.sharded is not None:
            self._forget_reduction(self.sharded)

    @contextmanager
    def rare_collective(self, operation: str) -> Iterator[None]:
        if self.group.size > 1:
            meet(self.group.process_group, operation)
        with named(operation), torch.no_grad():
            yield


def _gone(roll: Roll, call: Call) -> None:
    raise RuntimeError("The optimizer was dropped inside Join, while other ranks still use it.")
