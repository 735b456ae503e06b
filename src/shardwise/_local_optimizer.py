"""The user's own optimizer class, stepping this rank's pieces.

The outer groups and state are the truth. They are lent to the inner optimizer for each call.
"""

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shardwise import _torch_private
from shardwise._buffers import Buffers, Slot
from shardwise._fusion.step import Fusion
from shardwise._messages import suggestion
from shardwise._options import OPTION_NAMES

Groups = list[dict[str, Any]]
State = dict[Any, Any]

_FUSED_ON = {
    optim.Adam: ("cpu", "cuda"),
    optim.AdamW: ("cpu", "cuda"),
    optim.SGD: ("cpu", "cuda"),
    optim.Adagrad: ("cpu",),
}
# On a CPU, this many tensors of fewer elements cost more in calls than in arithmetic.
_MANY, _SMALL = 1024, 1 << 14
_PER_PARAMETER = ("params", "param_names")


def build_plain(optimizer_class: type[Optimizer], params: Any, kwargs: dict[str, Any]) -> Optimizer:
    accepted = inspect.signature(optimizer_class.__init__).parameters
    if not any(argument.kind is argument.VAR_KEYWORD for argument in accepted.values()):
        for name in kwargs.keys() - accepted.keys():
            raise TypeError(
                f"{name!r} is an option of neither ShardedOptimizer nor {optimizer_class.__name__}."
                + suggestion(name, [*OPTION_NAMES, *list(accepted)[2:]])
            )
    return optimizer_class(params, **kwargs)


class LocalOptimizer:
    def __init__(self, built: Optimizer, buffers: Buffers) -> None:
        self.optimizer = _torch_private.bare_copy(built)
        self.optimizer.param_groups, self.optimizer.state = [], defaultdict(dict)
        self._buffers = buffers
        self._membership: list[list[int]] = []
        self._generation = -1
        # For each group: this rank's slots, and the tensors that stand for them.
        self.slots: list[list[Slot]] = []
        self._weights: list[list[Tensor]] = []
        self._may_fuse: list[bool] = []
        self._places: list[list[int]] = []
        self._alike: list[Any] = []
        # Whether neighbouring small pieces are stepped as one tensor. The same on every rank.
        self.joins_pieces = False
        self._fusion: Fusion | None = None

    def pieces(self) -> list[tuple[Slot, Tensor]]:
        return [
            pair
            for slots, weights in zip(self.slots, self._weights, strict=True)
            for pair in zip(slots, weights, strict=True)
        ]

    def arrange(self, membership: list[list[int]], state: State) -> None:
        """Follow the groups' members, given by index, and the buckets' memory."""
        if membership == self._membership and self._generation == self._buffers.generation:
            return
        self._alike = []
        before = {slot.index: weight for slot, weight in self.pieces()}
        self._membership, self._generation = membership, self._buffers.generation
        weight_of = {
            slot.index: weight
            for bucket in self._buffers.buckets
            for slot, weight in zip(bucket.owned, bucket.weights, strict=True)
        }
        self._places = [
            [place for place, index in enumerate(members) if index in weight_of]
            for members in membership
        ]
        owned = [[index for index in members if index in weight_of] for members in membership]
        self.slots = [[self._buffers.slots[index] for index in members] for members in owned]
        self._weights = [[weight_of[index] for index in members] for members in owned]
        slots = self._buffers.slots.values()
        small = sum(slot.numel < _SMALL and slot.param.is_cpu and not slot.whole for slot in slots)
        self.joins_pieces, self._fusion = small >= _MANY and 2 * small > len(slots), None
        devices = _FUSED_ON.get(type(self.optimizer), ())
        self._may_fuse = [
            all(
                weight.dtype in (torch.float32, torch.float64) and weight.device.type in devices
                for weight in weights
            )
            and bool(weights)
            for weights in self._weights
        ]
        for slot, weight in self.pieces():
            if slot.whole:
                # Some optimizers skip frozen tensors, or read marks that the user put on them.
                vars(weight).update(vars(slot.param))
            weight.requires_grad_()
            old = before.get(slot.index, weight)
            if (old.dtype, old.device) != (weight.dtype, weight.device):
                _convert(state.get(slot.param, {}), old, weight)

    def lend(self, groups: Groups, state: State) -> None:
        inner = self.optimizer
        del inner.param_groups[len(groups) :]
        inner.param_groups.extend({} for _ in groups[len(inner.param_groups) :])
        for number, (outer, own) in enumerate(zip(groups, inner.param_groups, strict=True)):
            own.clear()
            own.update(outer, params=self._weights[number])
            if len(outer.get("param_names", ())) == len(outer["params"]) > 0:
                own["param_names"] = [outer["param_names"][at] for at in self._places[number]]
            if self._may_fuse[number] and _leaves_kernel_open(outer):
                own["fused"] = True
        if self._are_alike(state):
            return
        self._alike = []
        inner.state.clear()
        inner.state.update(shared_entries(state))
        for slot, weight in self.pieces():
            if (entry := state.get(slot.param)) is not None:
                inner.state[weight] = entry

    def take_back(self, groups: Groups, state: State) -> None:
        inner = self.optimizer
        for outer, own in zip(groups, inner.param_groups, strict=True):
            outer.update(item for item in own.items() if item[0] not in (*_PER_PARAMETER, "fused"))
        if self._are_alike(state):
            return
        state.update(shared_entries(inner.state))
        for slot, weight in self.pieces():
            if (entry := inner.state.get(weight)) is not None:
                state[slot.param] = entry
        self._alike = self._contents(state)

    def _contents(self, state: State) -> list[Any]:
        inner = self.optimizer.state
        return [*state, *state.values(), None, *inner, *inner.values()]

    def _are_alike(self, state: State) -> bool:
        """Whether both sides still hold what they shared, found without hashing a tensor."""
        contents = self._contents(state)
        return len(contents) == len(self._alike) and all(map(is_, contents, self._alike))

    def step(self, groups: Groups, state: State, scale: float, kwargs: Mapping[str, Any]) -> None:
        """The pieces' `.grad` must be set. They are first multiplied by `scale`, in place."""
        self.lend(groups, state)
        inner = self.optimizer
        start_missing_state(inner)
        for outer, own in zip(groups, inner.param_groups, strict=True):
            # The fused kernel starts all of a group's momentum buffers at once, or none.
            if type(inner) is optim.SGD and own["momentum"] and not self._has_momentum(own):
                own["fused"] = outer.get("fused")
        if scale != 1:
            self._scale_gradients(scale)
        try:
            if self.joins_pieces and not kwargs and not self._is_watched():
                self._fusion = self._fusion or Fusion(inner, may_move=False)
                self._fusion.step(inner, on_scattered=lambda: None)
            else:
                inner.step(**kwargs)
        finally:
            vars(inner).pop("grad_scale", None)
        self.take_back(groups, state)

    def _is_watched(self) -> bool:
        kinds = ("step_pre", "step_post")
        return any(_torch_private.optimizer_hooks(self.optimizer, kind) for kind in kinds)

    def _scale_gradients(self, scale: float) -> None:
        inner = self.optimizer
        groups = [group for group in inner.param_groups if group["params"]]
        is_fused_adam = type(inner) in (optim.Adam, optim.AdamW) and all(
            group["fused"] for group in groups
        )
        # Adam's fused kernel divides by a float32 `grad_scale` on its way, which saves a pass.
        if (
            groups
            and is_fused_adam
            and not self._is_watched()
            and all(bucket.update_dtype == torch.float32 for bucket in self._buffers.buckets)
        ):
            device = groups[0]["params"][0].device
            vars(inner)["grad_scale"] = torch.full(
                (), 1 / scale, dtype=torch.float32, device=device
            )
        elif grads := [w.grad for group in groups for w in group["params"] if w.grad is not None]:
            _torch_private.foreach_mul_(grads, scale)

    def _has_momentum(self, group: Mapping[str, Any]) -> bool:
        state = self.optimizer.state
        return all(
            weight.grad is None or state.get(weight, {}).get("momentum_buffer") is not None
            for weight in group["params"]
        )

    def load(
        self,
        groups: Groups,
        entries: Mapping[int, dict[str, Any]],
        shared: Mapping[Any, Any],
        extra: Mapping[str, Any],
    ) -> State:
        """The state that the class's own loader, which casts and migrates, makes of `entries`."""
        self.lend(groups, {})
        self._fusion = None
        inner = self.optimizer
        numbered = [
            {**own, "params": [slot.index for slot in slots]}
            for own, slots in zip(inner.param_groups, self.slots, strict=True)
        ]
        own = {
            slot.index: entries[slot.index] for slot, _ in self.pieces() if slot.index in entries
        }
        inner.load_state_dict({**extra, "state": own, "param_groups": numbered})
        state = dict(shared)
        self.take_back(groups, state)
        return state

    def extra_state(self) -> dict[str, Any]:
        """What a class with a `state_dict` of its own adds to torch's format."""
        if type(self.optimizer).state_dict is Optimizer.state_dict:
            return {}
        saved = self.optimizer.state_dict()
        return {key: saved[key] for key in saved.keys() - {"state", "param_groups"}}

    def is_stateless(self, groups: Sequence[Mapping[str, Any]]) -> bool:
        return type(self.optimizer) is optim.SGD and not any(group["momentum"] for group in groups)


def start_missing_state(optimizer: Optimizer) -> None:
    """Adagrad makes its state in its constructor; in older versions, never in a step."""
    for group in optimizer.param_groups if type(optimizer) is optim.Adagrad else ():
        if new := [weight for weight in group["params"] if not optimizer.state.get(weight)]:
            start = optimizer.defaults["initial_accumulator_value"]
            fresh = optim.Adagrad(new, initial_accumulator_value=start, fused=group.get("fused"))
            optimizer.state.update(fresh.state)


def shared_entries(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """State that belongs to no parameter."""
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}


def _leaves_kernel_open(group: Mapping[str, Any]) -> bool:
    has_tensor_betas = any(isinstance(beta, Tensor) for beta in group.get("betas", ()))
    return group.get("fused") is None and group.get("foreach") is None and not has_tensor_betas


def _convert(entry: dict[str, Any], old: Tensor, new: Tensor) -> None:
    for key, value in entry.items():
        if isinstance(value, Tensor):
            follows = key != "step" and value.dtype == old.dtype
            entry[key] = value.to(new.device, new.dtype if follows else value.dtype)
