"""Reading the `.pt` files of real DeepSpeed without running anything that they name.

They hold DeepSpeed's own objects and whatever the script put in `client_state`, so
`weights_only=True` refuses them. Here only tensors and plain containers are rebuilt, and every
other class or function is replaced by a `Placeholder`.
"""

import argparse
import collections
import pickle
import types
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardwise import CheckpointError


class Placeholder:
    """Stands for a pickled object that was not rebuilt, and keeps the data it was made from."""

    origin = ""
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Placeholder":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __call__(self, *arguments: Any) -> "Placeholder":
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    # What pickle calls to fill subclasses of dict and list.
    def __setitem__(self, key: Any, value: Any) -> None:
        self.arguments += ((key, value),)

    def append(self, item: Any) -> None:
        self.arguments += (item,)

    def __deepcopy__(self, _memo: Any) -> "Placeholder":
        return self

    def __repr__(self) -> str:
        return f"<{self.origin}, not loaded>"


def _numpy_type(pickled: Placeholder) -> Any:
    """Rebuild a numpy dtype from its name: pickled flags could make bytes pass for pointers."""
    dtype = np.dtype(str(pickled.arguments[0])).newbyteorder(pickled.state[1])
    return dtype if dtype.kind in "biufcSU" else None


class _Array(np.ndarray[Any, Any]):
    """A numpy array that is filled only with plain data. A deep copy is an ordinary array."""

    is_loaded = False

    def __setstate__(self, state: Any) -> None:
        version, shape, pickled_type, is_fortran, data = state
        if (dtype := _numpy_type(pickled_type)) is not None:
            super().__setstate__((version, shape, dtype, is_fortran, data))
            self.is_loaded = True

    def __deepcopy__(self, _memo: Any) -> Any:
        return np.array(self) if self.is_loaded else _placeholder_for("numpy.ndarray")()


def _scalar(pickled_type: Placeholder, data: Any) -> Any:
    dtype = _numpy_type(pickled_type)
    if dtype is None or not data:
        return _placeholder_for("numpy.generic")()
    return np.frombuffer(data, dtype)[0]


def _tensor(storage: Any, offset: int, size: Any, stride: Any, *rest: Any) -> torch.Tensor:
    dtype = next((item for item in rest if isinstance(item, torch.dtype)), storage.dtype)
    # A view of what the file holds: set_() with a size would grow a storage that is too short.
    flat = torch.empty(0, dtype=dtype).set_(storage._untyped_storage)
    return flat.as_strided(size, stride, offset)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, _encoding: str(text).encode("latin-1"),
    "argparse.Namespace": argparse.Namespace,
    "builtins.bytes": lambda: b"",
    "builtins.complex": complex,
    "builtins.frozenset": frozenset,
    "builtins.set": set,
    "collections.Counter": collections.Counter,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "collections.deque": collections.deque,
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(0, np.int8),
    "numpy.core.multiarray.scalar": _scalar,
    "pathlib.PosixPath": Path,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch._tensor._rebuild_from_type_v2": lambda build, _kind, arguments, _: build(*arguments),
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "types.SimpleNamespace": types.SimpleNamespace,
}
_SAME_MODULE = {
    "__builtin__": "builtins",
    "numpy._core.multiarray": "numpy.core.multiarray",
    "pathlib._local": "pathlib",
}


def _placeholder_for(origin: str) -> type[Placeholder]:
    return type("Placeholder", (Placeholder,), {"origin": origin})


class _Unpickler(pickle.Unpickler):
    """An unpickler that imports nothing: each name is a dtype, a builder or a placeholder."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        origin = f"{_SAME_MODULE.get(module, module)}.{name}"
        if origin not in _BUILDERS:
            return _placeholder_for(origin)
        # A throwaway class each time, since a pickle can set attributes on whatever it is given.
        build = _BUILDERS[origin]
        return type("Builder", (), {"__new__": lambda _, *arguments: build(*arguments)})


_PICKLE = types.SimpleNamespace(__name__="restricted_pickle", Unpickler=_Unpickler)


def load_file(path: Path) -> dict[str, Any]:
    """Load one `.pt` file with the restricted unpickler. Its tensors are mapped, not read."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        # torch.load would run a TorchScript archive. With mmap, it refuses its older formats.
        if any(name.endswith("constants.pkl") for name in names):
            raise ValueError("it is not a file of torch.save")
        content = torch.load(str(path), "cpu", _PICKLE, weights_only=False, mmap=True)
        if not isinstance(content, dict):
            raise ValueError(f"it holds a {type(content).__name__}, not a dict")
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror or error}.") from error
    except Exception as error:  # a damaged pickle can fail in any way
        raise CheckpointError(f"{path} is damaged or cut short ({error}).") from error
    return content


def placeholders_in(value: Any) -> list[str]:
    """The names of the classes and functions that were left out of `value`."""
    if issubclass(value if isinstance(value, type) else type(value), Placeholder):
        return [value.origin]
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [origin for item in value for origin in placeholders_in(item)]
    return []
