"""Encoding the user's `extra`, the random generators' states and other small values.

Everything is loaded with `weights_only=True`, so loading runs no code from the file.
"""

import io
import pickle
import random
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from shardwise._utils import torch_private
from shardwise._utils.dtensors import is_dtensor

from . import enums
from .files import CheckpointError

# Common types that torch's safe loader refuses are stored as {tag: plain data}.
_REBUILD: dict[str, Callable[[Any], Any]] = {
    "__numpy_array__": torch.Tensor.numpy,
    "__path__": Path,
    "__namespace__": lambda members: Namespace(**members),
    "__deque__": lambda pair: deque(*pair),
    "__enum__": lambda fields: enums.SavedMember(*fields).find(),
}


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, type)


def _to_plain(value: Any) -> Any:
    """Convert stateful objects to their state dicts, and types in `_REBUILD` to tagged dicts."""
    if isinstance(value, Enum | enums.SavedMember):
        return {"__enum__": enums.fields_of(value)}
    if is_stateful(value):
        return _to_plain(value.state_dict())
    if isinstance(value, torch.Tensor):
        # A copy, since torch.save writes all of the storage behind a view.
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        native = value.astype(value.dtype.newbyteorder("="), order="C")
        return {"__numpy_array__": torch.from_numpy(native)}
    if isinstance(value, Path):
        return {"__path__": str(value)}
    if isinstance(value, Namespace):
        return {"__namespace__": _to_plain(vars(value))}
    if isinstance(value, deque):
        return {"__deque__": (_to_plain(list(value)), value.maxlen)}
    if isinstance(value, TorchVersion):
        return str(value)
    if isinstance(value, Mapping):
        items = {
            key.item() if isinstance(key, np.generic) else key: _to_plain(item)
            for key, item in value.items()
        }
        if type(value) not in (Counter, OrderedDict):
            return items
        plain = Counter(items) if isinstance(value, Counter) else OrderedDict(items)
        if hasattr(value, "_metadata"):  # the versions in a module's state dict
            plain._metadata = _to_plain(value._metadata)  # type: ignore[union-attr]
        return plain
    if type(value) in (list, tuple):
        return type(value)(map(_to_plain, value))
    return value


def _from_plain(value: Any) -> Any:
    """Rebuild the values that `_to_plain` tagged, changing dicts in place."""
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _from_plain(item)
        if len(value) == 1 and (tag := next(iter(value))) in _REBUILD:
            return _REBUILD[tag](value[tag])
    elif type(value) in (list, tuple):
        return type(value)(map(_from_plain, value))
    return value


def load(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _dump_if_loadable(value: Any) -> bytes | None:
    """Return a value's serialised bytes, or None if the safe loader could not load them back."""
    if (data := pickled(value)) is not None:
        try:
            load(data)
        except (pickle.PickleError, AttributeError, TypeError, RuntimeError):
            return None
    return data


def pickled(value: Any) -> bytes | None:
    """Serialise an object as stock DCP does, or return None if it cannot be pickled."""
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
    except (pickle.PickleError, AttributeError, TypeError, RuntimeError):
        return None
    return stream.getvalue()


def _culprit(value: Any, where: str) -> tuple[Any, str]:
    """Return the innermost part of `value` that cannot be loaded safely, and where it lies."""
    if isinstance(value, dict) or type(value) in (list, tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if _dump_if_loadable(key) is None:
                return key, f"a key of {where}"
            if _dump_if_loadable(item) is None:
                return _culprit(item, f"{where}[{key!r}]")
    return value, where


def encode(value: Any, where: str) -> bytes:
    """Serialise a value, and raise now if it could not be loaded safely later.

    `where` names the value in that error.
    """
    plain = _to_plain(value)
    if any(map(is_dtensor, torch_private.leaves(plain))):
        raise CheckpointError(
            f"Cannot save {where}: it holds a DTensor, of which each rank has only a part. Pass "
            "its module in model, which may be a dict of modules, or save its full_tensor()."
        )
    data = _dump_if_loadable(plain)
    if data is None:
        culprit, where = _culprit(plain, where)
        kind = type(culprit)
        raise CheckpointError(
            f"Cannot save {where}: loading a {kind.__module__}.{kind.__qualname__} would run code "
            "from the file. Convert it to numbers, strings, lists, dicts or tensors, or give it "
            "state_dict() and load_state_dict()."
        )
    return data


def decode(data: bytes, where: str) -> Any:
    try:
        return _from_plain(load(data))
    except pickle.UnpicklingError as error:
        raise refusal(where) from error


class Refusal(CheckpointError):
    """A stored item was not loaded, because unpickling it could run code."""


def refusal(where: str) -> CheckpointError:
    return Refusal(f"Refusing to load {where}: it holds more than plain data and tensors.")


def checked_extra(extra: Mapping[str, Any] | None) -> dict[str, Any]:
    if extra is None:
        return {}
    if not isinstance(extra, Mapping) or not all(isinstance(key, str) for key in extra):
        raise TypeError("extra must be a dict whose keys are strings")
    return dict(extra)


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)


def _holds_stateful(value: Any) -> bool:
    return is_stateful(value) or any(_holds_stateful(child) for _, child in _children(value))


def defaults(extra: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `extra` that hold no stateful object: defaults for unsaved keys."""
    return {key: value for key, value in extra.items() if not _holds_stateful(value)}


def pair_objects(
    live: Any, saved: Any, strict: bool, where: str = "extra"
) -> list[tuple[Any, Any]]:
    """Pair each object in `live` that has `state_dict()` with the state saved in its place."""
    if is_stateful(live):
        if not callable(getattr(live, "load_state_dict", None)):
            raise TypeError(f"{where} has state_dict() but no load_state_dict() to restore it.")
        return [(live, saved)]
    pairs = []
    saved_children = dict(_children(saved))
    for key, child in _children(live):
        if not _holds_stateful(child):
            continue
        if key in saved_children:
            pairs += pair_objects(child, saved_children[key], strict, f"{where}[{key!r}]")
        elif strict:
            raise CheckpointError(
                f"The checkpoint has no {where}[{key!r}]; {where} has {list(saved_children)}."
            )
    return pairs


def random_state(device: torch.device | None) -> dict[str, Any]:
    """Return the states of the Python, numpy, torch and accelerator random generators.

    `device` is the model's accelerator, which need not be the current device.
    """
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if device is not None or torch.cuda.is_initialized():
        device = device or torch.device("cuda")
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: Mapping[str, Any], device: torch.device | None) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    device = device or torch.device("cuda")
    if device.type in state and (module := torch.get_device_module(device)).is_available():
        module.set_rng_state(state[device.type], device)
