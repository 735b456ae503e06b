"""The fused step: the optimizer's own `step`, run on flat tensors that cover many parameters."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shardwise._fusion import placement
from shardwise._fusion.placement import Span
from shardwise._fusion.state import ALONE, Entry, FlatState
from shardwise._optim.inner import may_choose_fused
from shardwise._optim.supported import is_elementwise
from shardwise._optim.trial import shared_entries
from shardwise._params.parameters import parameters_of
from shardwise._utils import torch_private
from shardwise._utils.strides import overlaps

Group = dict[str, Any]
# With fewer neighbours than this, the ordinary step is quicker than slicing them out of a span.
_SHORTEST_RUN = 4


class _Update:
    """One optimizer step, made as several calls to `step` on subsets of the parameters.

    Each call runs on a shallow copy of the optimizer and its groups as they were before the first
    call, and its changes are then copied back. The calls on flat parameters also get copies of
    what the class may count its steps in by writing in place. The last call, which has every group,
    gets the originals. So a counter advances once, and not once for each call.
    """

    def __init__(self, optimizer: Optimizer, shared_state: dict[Any, Any]) -> None:
        self.optimizer, self._shared_state = optimizer, shared_state
        self._before = torch_private.bare_copy(optimizer)
        self._groups = [dict(group) for group in optimizer.param_groups]

    def run(self, params: dict[int, list[Tensor]], state: dict[Any, Any], is_flat: bool) -> None:
        """Step `params`, which are keyed by group number, and leave their new state in `state`."""
        clone = torch_private.bare_copy(self._before)
        clone.param_groups = [
            {**self._groups[number], "params": members} for number, members in params.items()
        ]
        shared_state = self._shared_state
        if is_flat:
            shared_state = copy.deepcopy(shared_state)
            for holder in vars(clone), *clone.param_groups:
                holder.update({k: v.clone() for k, v in holder.items() if _may_be_counter(v)})
        for group in clone.param_groups:
            group.pop("param_names", None)
            if is_flat and _gains_from_fused_kernel(clone, group):
                group["fused"] = True
        clone.state = defaultdict(dict, {**shared_state, **state})
        before = dict(vars(clone))
        torch_private.step_without_hooks(clone)  # the caller runs the hooks, once for all calls
        vars(self.optimizer).update(
            (name, value) for name, value in vars(clone).items() if value is not before.get(name)
        )
        for number, group in zip(params, clone.param_groups, strict=True):
            self.optimizer.param_groups[number].update(
                item for item in group.items() if item[0] not in ("params", "param_names", "fused")
            )
        for key, value in clone.state.items():
            (state if isinstance(key, Tensor) else self.optimizer.state)[key] = value


def _may_be_counter(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _gains_from_fused_kernel(optimizer: Optimizer, group: Group) -> bool:
    """Return whether to step a group of flat parameters with Adam's fused CPU kernel."""
    # On a GPU the fused kernel keeps `step` on the device, where the plain step does not expect it.
    weight = group["params"][0]
    return (
        type(optimizer) in (optim.Adam, optim.AdamW)
        and weight.is_cpu
        and weight.dtype in (torch.float32, torch.float64)
        and may_choose_fused(group)
    )


class _Pack:
    """A span, its flat state, and the views that place its gradients in the staging buffer."""

    def __init__(self, number: int, span: Span, staging: Tensor) -> None:
        self.number, self._span, self._staging = number, span, staging
        self.params = [slot.param for slot in span.slots]
        self.state = FlatState(span)
        self._addresses = list(map(Tensor.data_ptr, self.params))
        self._targets = [
            slot.unflatten(staging[slot.offset : slot.offset + slot.numel]) for slot in span.slots
        ]

    def is_intact(self) -> bool:
        """Return whether every parameter's data is still at its place in the span."""
        return list(map(Tensor.data_ptr, self.params)) == self._addresses

    def step(self, update: _Update) -> list[Tensor]:
        """Step the parameters that can be fused, and return the rest for the ordinary step."""
        grads: list[Any] = [param.grad for param in self.params]
        labels = self.state.labels(update.optimizer.state)
        is_dense = [grad is not None and not grad.is_sparse for grad in grads]
        labels[~np.array(is_dense), 0] = ALONE
        is_fused = np.zeros(len(grads), dtype=bool)
        stretches = list(_stretches(labels))
        for stretch in stretches:
            is_fused[stretch.start : stretch.stop] = True
        if stretches:
            chosen = is_fused.tolist()
            targets = list(compress(self._targets, chosen))
            torch_private.foreach_copy_(targets, list(compress(grads, chosen)))
            self._step_stretches(update, stretches)
            # As after the plain step, autograd then refuses a graph that saved the old weights.
            torch.autograd.graph.increment_version(list(compress(self.params, chosen)))
        return [self.params[place] for place in np.flatnonzero(~is_fused)]

    def _step_stretches(self, update: _Update, stretches: Sequence[range]) -> None:
        """Step each range of slots in `stretches` as one flat parameter, in a single call."""
        state, slots = update.optimizer.state, self._span.slots
        flat_params: dict[Tensor, tuple[range, slice, Entry]] = {}
        for stretch in stretches:
            last = slots[stretch[-1]]
            elements = slice(slots[stretch[0]].offset, last.offset + last.numel)
            weight = self._span.flat[elements].detach().requires_grad_()
            weight.grad = self._staging[elements]
            flat_params[weight] = (
                stretch,
                elements,
                self.state.flat_entry(state, stretch, elements),
            )
        flat_state = {weight: dict(given) for weight, (_, _, given) in flat_params.items()}
        update.run({self.number: list(flat_params)}, flat_state, is_flat=True)
        for weight, origin in flat_params.items():
            self.state.write_back(state, *origin, flat_state[weight])


def _stretches(labels: np.ndarray[Any, Any]) -> Iterator[range]:
    """Yield the ranges of neighbouring slots that have equal labels and are worth fusing."""
    breaks = np.flatnonzero((labels[1:] != labels[:-1]).any(axis=1)) + 1
    for start, stop in pairwise([0, *breaks.tolist(), len(labels)]):
        if stop - start >= min(_SHORTEST_RUN, len(labels)) and labels[start, 0] != ALONE:
            yield range(start, stop)


class Fusion:
    """Steps a plain optimizer's small tensors as a few flat ones, in one process.

    The update is that of the ordinary step, because the optimizer is element-wise and parameters
    are fused only if they share a group, have dense gradients and agree in scalar state such as
    `step`. All others take the ordinary step. The plan is made again if a parameter has left its
    buffer or been unfrozen, or if the groups' members have changed.

    With `may_move`, parameters are moved into flat buffers where possible. Without it, only those
    that are already neighbours in memory are fused.
    """

    def __init__(self, optimizer: Optimizer, may_move: bool) -> None:
        self._may_move = may_move
        self._plan(optimizer)

    @staticmethod
    def applies_to(optimizer: Optimizer) -> bool:
        """Return whether the optimizer is element-wise and was not given to `shard_optimizer`."""
        return is_elementwise(type(optimizer)) and "_sharded_as" not in vars(optimizer)

    @torch.no_grad()
    @torch.inference_mode(False)
    def _plan(self, optimizer: Optimizer) -> None:
        """Arrange each group's small trainable parameters in spans, and pack their state."""
        self._packs: list[_Pack] = []
        self._identities = _identities(optimizer)
        self._others: dict[int, list[Tensor]] = {}
        self._frozen: list[Tensor] = []
        groups = optimizer.param_groups
        plain = [p for p in parameters_of(optimizer) if placement.is_plain(p)]
        # Parameters that overlap in memory are not fused, since moving them would untie them.
        shared = {plain[place] for pair in overlaps(plain) for place in pair}
        spans: list[tuple[int, Span]] = []
        for number, group in enumerate(groups):
            small = [p for p in group["params"] if p not in shared and placement.can_fuse(p)]
            self._frozen += [param for param in small if not param.requires_grad]
            # A captured graph cannot wait for the step counts, and autograd cannot follow views.
            is_off = group.get("capturable") or group.get("differentiable")
            small = [] if is_off else [param for param in small if param.requires_grad]
            moves = [self._may_move and placement.can_move(param) for param in small]
            found = [
                *placement.flatten(list(compress(small, moves))),
                *placement.adjacent([p for p, move in zip(small, moves, strict=True) if not move]),
            ]
            spans += [(number, span) for span in found]
            fused = {id(slot.param) for span in found for slot in span.slots}
            self._others[number] = [param for param in group["params"] if id(param) not in fused]

        # One buffer of each type gathers the gradients of every span in turn.
        staging: dict[tuple[torch.dtype, torch.device], Tensor] = {}
        for _, span in sorted(spans, key=lambda pair: -len(pair[1].flat)):
            if (kind := (span.flat.dtype, span.flat.device)) not in staging:
                staging[kind] = torch.zeros_like(span.flat)
        for number, span in spans:
            self._packs.append(_Pack(number, span, staging[span.flat.dtype, span.flat.device]))
            self._packs[-1].state.pack(optimizer.state)

    def step(self, optimizer: Optimizer, on_scattered: Callable[[], None]) -> None:
        """Make one optimizer step, without running the optimizer's hooks.

        `on_scattered` is called first if any parameter's data has left its flat buffer.
        """
        is_scattered = not all(pack.is_intact() for pack in self._packs)
        if is_scattered:
            on_scattered()
        is_unfrozen = any(param.requires_grad for param in self._frozen)
        if is_scattered or is_unfrozen or _identities(optimizer) != self._identities:
            self._plan(optimizer)

        state = optimizer.state
        update = _Update(optimizer, shared_entries(state))
        others = {number: list(params) for number, params in self._others.items()}
        with torch.no_grad():
            for pack in self._packs:
                others[pack.number] += pack.step(update)
        own = {p: state[p] for params in others.values() for p in params if p in state}
        update.run(others, own, is_flat=False)
        state.update(own)
        torch_private.mark_stepped(optimizer)


def _identities(optimizer: Optimizer) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in optimizer.param_groups]
