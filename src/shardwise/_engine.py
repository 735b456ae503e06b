"""One optimizer's parts, put together: reduce, clip, update, gather."""

import math
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise import _construction, _torch_private, _update
from shardwise._buffers import Buffers
from shardwise._gradients.choice import StageChoice
from shardwise._gradients.coordinator import coordinator_for
from shardwise._gradients.roll_call import Call, Operation, Roll
from shardwise._gradients.sharded import ShardedGradients
from shardwise._optimizer_kinds import is_elementwise
from shardwise._options import Options
from shardwise._parameters import Parameters, listed
from shardwise._stages.base import Gradients
from shardwise._stages.stage_1 import Stage1
from shardwise._stages.stage_2 import Stage2, Stage2InStep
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
        self.steps = 0
        # What `shard_optimizer` was given; its schedulers still look at it.
        self.plain: Optimizer | None = None
        self.sharded: ShardedGradients | None = None
        self._stage_2: Stage2 | None = None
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
        self._stage_1 = Stage1(self.parameters, group)
        self.adopt(params)
        if group.size > 1:
            self.sharded = ShardedGradients(
                self.parameters, options, self.choice, route, coordinator
            )
            self._stage_2 = (Stage2InStep if options.reduce_in_step else Stage2)(self.sharded)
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

    def gradients(self) -> Gradients:
        """The stage in force. Asking settles "auto"."""
        self.require_open()
        if self._stage_2 is not None and self.choice.decide() == 2:
            return self._stage_2
        if self.sharded is not None:
            self.sharded.unwatch()
        self.parameters.follow_groups()
        return self._stage_1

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
        self.gradients().reduce(self.scheme_factor(scheme))

    def clip(self, max_norm: float, order: float) -> Tensor:
        self.grad_norm = self.gradients().clip(max_norm, order)
        return self.grad_norm

    @torch.no_grad()
    def expose_gradients(self) -> None:
        """Collective. Set `.grad` on the inner optimizer's pieces, which may then be edited."""
        self.parameters.refresh(rebind=True)
        for bucket in self.buffers.buckets:
            bucket.absorb_outside_writes()
        self.gradients().expose()
        self.parameters.local.lend(self.parameters.groups, self.parameters.state)

    def update(self, kwargs: Mapping[str, Any]) -> None:
        gradients = self.gradients()
        if self.sharded is None:
            self.parameters.refresh(rebind=True)
            self._update(gradients, None, kwargs)
            return
        roll = self.sharded.call(Operation.STEP, gradients.before_step())
        with self.sharded.coordinator.exchanging(Operation.STEP):
            self._update(gradients, roll, kwargs)

    @torch.no_grad()
    def _update(self, gradients: Gradients, roll: Roll | None, kwargs: Mapping[str, Any]) -> None:
        source = roll.lowest("active_rank") if roll and roll.has("joined") else None
        if source is not None:
            self._copy_hyperparameters(source)
        with gradients.attached(source) as attached:
            self.state.mark_stepped()
            self.steps += 1
            route = self.sharded.route if self.sharded else None
            _update.step_and_gather(self.parameters, attached, route, kwargs)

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

    @torch.no_grad()
    def _follow(self, roll: Roll, call: Call) -> None:
        """This rank has run out of inputs, but still owns a shard."""
        gradients = self.gradients()
        if call.operation is Operation.STEP:
            self.parameters.refresh(rebind=True)
            self._update(gradients, roll, {})
        elif call.operation is Operation.END_JOIN:
            self._copy_hyperparameters(roll.lowest("active_rank"))
        elif call.operation is Operation.FULL_GRAD and isinstance(gradients, Stage2):
            gradients.gather(int(call.argument))
        elif call.operation is Operation.EXPOSE and isinstance(gradients, Stage2):
            gradients.attach_for_editing()
        elif call.operation not in (Operation.CLIP, Operation.IDLE):
            raise RuntimeError(
                f"Another rank called {call.operation.value} after this one ran out of inputs. "
                "Call it outside Join."
            )

    @torch.no_grad()
    def average_in_place(self) -> None:
        """Collective, with `reduce_in_step`. Make each `p.grad` the average, as DDP would."""
        if isinstance(gradients := self.gradients(), Stage2InStep):
            gradients.average_in_place()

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
        if isinstance(self._stage_2, Stage2InStep):
            self._stage_2.forget()

    @contextmanager
    def rare_collective(self, operation: str) -> Iterator[None]:
        if self.group.size > 1:
            meet(self.group.process_group, operation)
        with named(operation), torch.no_grad():
            yield


def _gone(roll: Roll, call: Call) -> None:
    raise RuntimeError("The optimizer was dropped inside Join, while other ranks still use it.")
