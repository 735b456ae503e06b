"""The options in the user's groups that shape an update, in a form that ranks can compare."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from shardwise._params.parameters import Parameters

_ON_DEVICE = "a tensor on the device"


def read(parameters: Parameters, wait_for_device: bool = False) -> list[dict[str, Any]]:
    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(plain, value))
        if isinstance(value, Tensor):
            return value.item() if value.is_cpu or wait_for_device else _ON_DEVICE
        return float(value) if isinstance(value, float) else value  # numpy's print differently

    return [{name: plain(value) for name, value in group} for group in _comparable(parameters)]


def on_device(parameters: Parameters) -> list[Tensor]:
    """What `read` leaves unread."""
    values = (value for group in _comparable(parameters) for _, value in group)
    return [leaf for leaf in _leaves(list(values)) if isinstance(leaf, Tensor) and not leaf.is_cpu]


def write(parameters: Parameters, values: Sequence[Mapping[str, Any]]) -> None:
    """Tensors are filled in place, since a scheduler or a captured graph may hold them."""

    def updated(old: Any, new: Any) -> Any:
        if isinstance(old, Tensor):
            return old.fill_(new)
        if isinstance(old, tuple | list) and isinstance(new, tuple) and len(old) == len(new):
            return tuple(map(updated, old, new))
        return new

    for group, options in zip(parameters.param_groups, values, strict=True):
        group.update((name, updated(group.get(name), value)) for name, value in options.items())


def _comparable(parameters: Parameters) -> Iterator[list[tuple[str, Any]]]:
    names = sorted(parameters.defaults)
    for group in parameters.param_groups:
        present = ((name, group[name]) for name in names if name in group)
        yield [pair for pair in present if all(map(_is_number_or_text, _leaves(pair[1])))]


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [leaf for each in value for leaf in _leaves(each)]
    return [value]


def _is_number_or_text(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return value is None or isinstance(value, bool | int | float | str)
