"""Values other than big tensors, as bytes that load without running code."""

import io
import pickle
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from .errors import CheckpointError

# Common types that torch's safe loader refuses are stored as {tag: plain data}.
_REBUILD: dict[str, Callable[[Any], Any]] = {
    "__numpy_array__": torch.Tensor.numpy,
    "__path__": Path,
    "__namespace__": lambda members: Namespace(**members),
    "__deque__": lambda pair: deque(*pair),
}


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, type)


def _to_plain(value: Any) -> Any:
    if is_stateful(value):
        return _to_plain(value.state_dict())
    if isinstance(value, torch.Tensor):
        # A copy, since torch.save writes a view's whole storage.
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
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _from_plain(item)
        if len(value) == 1 and (tag := next(iter(value))) in _REBUILD:
            return _REBUILD[tag](value[tag])
    elif type(value) in (list, tuple):
        return type(value)(map(_from_plain, value))
    return value


def _load(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _dump_if_loadable(value: Any) -> bytes | None:
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        _load(stream.getvalue())
    except (pickle.PickleError, AttributeError, TypeError, RuntimeError):
        return None
    return stream.getvalue()


def _culprit(value: Any, where: str) -> tuple[Any, str]:
    if isinstance(value, dict) or type(value) in (list, tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if _dump_if_loadable(key) is None:
                return key, f"a key of {where}"
            if _dump_if_loadable(item) is None:
                return _culprit(item, f"{where}[{key!r}]")
    return value, where


def encode(value: Any, where: str) -> bytes:
    """Refuses now what could not be loaded later. `where` names the value in that error."""
    plain = _to_plain(value)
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
        return _from_plain(_load(data))
    except pickle.UnpicklingError as error:
        raise refusal(where) from error


def refusal(where: str) -> CheckpointError:
    return CheckpointError(f"Refusing to load {where}: it holds more than plain data and tensors.")
