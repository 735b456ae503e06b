"""The user's groups, followed as they change, and the pieces that stand for them."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise._buffers import Buffers
from shardwise._local_optimizer import Groups, LocalOptimizer, State
from shardwise._optimizer_kinds import is_elementwise
from shardwise._validation import check_parameters


class Parameters:
    def __init__(self, outer: Optimizer, built: Optimizer, buffers: Buffers) -> None:
        # Weakly, so that dropping the optimizer closes it although hooks hold this object.
        self._outer = weakref.ref(outer)
        self._groups, self._state = outer.param_groups, outer.state
        self.buffers = buffers
        self.local = LocalOptimizer(built, buffers)
        self.is_elementwise = is_elementwise(type(built))
        # Each group's parameters, by index.
        self.membership: list[list[int]] = []
        self._identities: list[list[int]] = []

    @property
    def groups(self) -> Groups:
        if (outer := self._outer()) is not None:
            self._groups = outer.param_groups
        return self._groups

    @property
    def state(self) -> State:
        if (outer := self._outer()) is not None:
            self._state = outer.state
        return self._state

    def refresh(self, rebind: bool = False) -> None:
        self.follow_groups()
        self.buffers.follow_parameters(types_only=not rebind)
        self.local.arrange(self.membership, self.state)

    def follow_groups(self) -> None:
        identities = [list(map(id, group["params"])) for group in self.groups]
        if identities != self._identities:
            params, labels = listed(self.groups)
            check_parameters(params, labels)
            index_of = self.buffers.index_of
            self.buffers.register(param for param in params if id(param) not in index_of)
            self.membership = [[index_of[identity] for identity in each] for each in identities]
            self._identities = identities

    def place(self, indices: Iterable[int]) -> None:
        self.buffers.place(indices)
        self.local.arrange(self.membership, self.state)

    def index(self, param: Tensor) -> int:
        self.refresh()
        return self.buffers.index(param)

    def label(self, index: int) -> str:
        wanted = self.buffers.params[index]
        pairs = zip(*listed(self.groups), strict=True)
        return next((label for param, label in pairs if param is wanted), "a removed parameter")

    def hyperparameters(self) -> list[dict[str, Any]]:
        """The options that shape the update and can be read without waiting for a device."""
        names = sorted(self.local.optimizer.defaults)
        return [
            {
                name: _plain(group[name])
                for name in names
                if name in group and _is_plain(group[name])
            }
            for group in self.groups
        ]

    def set_hyperparameters(self, values: Sequence[Mapping[str, Any]]) -> None:
        for group, options in zip(self.groups, values, strict=True):
            for name, value in options.items():
                if isinstance(group[name], Tensor):
                    group[name].fill_(value)
                else:
                    group[name] = value


def listed(groups: Sequence[Mapping[str, Any]]) -> tuple[list[Tensor], list[str]]:
    """The parameters, and what to call them in errors."""
    params, labels = [], []
    for number, group in enumerate(groups):
        names = group.get("param_names", ())
        for place, param in enumerate(group["params"]):
            params.append(param)
            name = repr(names[place]) if place < len(names) else place
            labels.append(f"parameter {name} of group {number}")
    return params, labels


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    if isinstance(value, Tensor):
        return value.is_cpu and value.numel() == 1
    return value is None or isinstance(value, bool | int | float | str)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if isinstance(value, Tensor):
        return value.item()
    return float(value) if isinstance(value, float) else value  # numpy's print differently
