"""Optimizers and schedulers by name."""

import importlib
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

from shardwise.integration import suggestion

from . import _adam_w, _schedules
from ._values import Config, lookup

_Registered = TypeVar("_Registered", bound=Callable[..., Any])

_TORCH_OPTIMIZERS = {
    name: value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and torch.optim.Optimizer in value.__mro__[1:]
}

_optimizers: dict[str, Any] = {
    "adam_w": _adam_w.AdamW,
    "adam_w_skip_params_with_zero_grad": _adam_w.AdamWSkipParamsWithZeroGrad,
}
_schedulers: dict[str, Any] = {
    "pythia": _schedules.pythia,
    "multi_step": _schedules.multi_step,
    "warmup_linear": _schedules.warmup_linear,
    "warmup_cosine": _schedules.warmup_cosine,
}


class Registry:
    """The names that `optimizer.type` and `scheduler.type` may take, beside torch's optimizers.

    Registering a name again replaces the earlier entry.
    """

    def register_optimizer(self, name: str) -> Callable[[_Registered], _Registered]:
        """A decorator for an optimizer class."""
        if name in _TORCH_OPTIMIZERS:
            warnings.warn(
                f"optimizer.type: {name} always means torch.optim.{name}. "
                "Register your class under another name.",
                stacklevel=2,
            )
        return _decorator(_optimizers, name)

    def register_scheduler(self, name: str) -> Callable[[_Registered], _Registered]:
        """A decorator for a class or function that takes the optimizer and `scheduler.params`."""
        return _decorator(_schedulers, name)

    def get_optimizer_class(self, name: str) -> Any:
        """What is registered under exactly this name, or None."""
        return _optimizers.get(name)

    def get_scheduler_class(self, name: str) -> Any:
        """What is registered under exactly this name, or None."""
        return _schedulers.get(name)


registry = Registry()


def _decorator(table: dict[str, Any], name: str) -> Callable[[_Registered], _Registered]:
    if not isinstance(name, str):
        raise TypeError('The decorator takes a name, as in @registry.register_optimizer("lamb").')

    def register(value: _Registered) -> _Registered:
        table[name] = value
        return value

    return register


def find(kind: Literal["optimizer", "scheduler"], name: Any) -> Any:
    table = _schedulers if kind == "scheduler" else {**_optimizers, **_TORCH_OPTIMIZERS}
    word = str(name).strip()
    if word in table:
        return table[word]
    # Only case is forgiven: adam_w and AdamW are different algorithms.
    matches = [known for known in table if known.lower() == word.lower()]
    if len(matches) == 1:
        return table[matches[0]]
    if matches:
        raise ValueError(f"{kind}.type {name!r} could be {' or '.join(matches)}. Write it exactly.")
    raise ValueError(
        f"Unknown {kind}.type {name!r}.{suggestion(word, table)} Use one of "
        f"{', '.join(sorted(table))}, or add your own with @registry.register_{kind}(name)."
    )


def import_user_dir(config: Config) -> None:
    """Import the package or module at `env.user_dir`, so that its decorators run."""
    location = lookup(config, "env.user_dir")
    if not location:
        return
    path = Path(location).expanduser().resolve()
    source = path / "__init__.py" if path.is_dir() else path
    if source.suffix != ".py" or not source.is_file():
        raise FileNotFoundError(
            f"env.user_dir must be a .py file or a folder with an __init__.py, but {path} is not."
        )
    sys.path.insert(0, str(path.parent))
    try:
        module = importlib.import_module(path.stem)
    finally:
        sys.path.remove(str(path.parent))
    if Path(getattr(module, "__file__", None) or "").resolve() != source.resolve():
        raise ImportError(f"env.user_dir has the same name as {module!r}. Rename {path}.")
