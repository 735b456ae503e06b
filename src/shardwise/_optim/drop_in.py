"""The base class of optimizers that replace another library's and keep its constructor."""

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NoReturn

from torch.optim import Optimizer

from shardwise._optim.engine import Engine
from shardwise._optim.optimizer import ShardedOptimizer
from shardwise._params.options import OPTION_NAMES
from shardwise._utils import torch_private


def split_options(
    optimizer_class: Any, keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split keywords into shardwise's options and the optimizer class's arguments.

    A name that both accept goes to the optimizer class.
    """
    own = inspect.signature(optimizer_class).parameters if callable(optimizer_class) else {}
    options = {name: keywords[name] for name in keywords.keys() - own if name in OPTION_NAMES}
    return options, {name: value for name, value in keywords.items() if name not in options}


class _NotStartedError(RuntimeError, AttributeError):
    """The optimizer was used before it was initialised.

    This is also an `AttributeError`, so that `hasattr` returns False instead of raising.
    """


class DropIn(ShardedOptimizer):
    """A `ShardedOptimizer` built from a function that returns the plain optimizer.

    Collective: if `build` raises on one rank, all raise. A lazy subclass may call `__init__` late,
    or more than once. Each call keeps the user's hooks and starts with new state; a call that fails
    puts the earlier attributes back.
    """

    _has_local_state = True

    def __init__(self, build: Callable[[], Optimizer], **options: Any) -> None:
        before = dict(vars(self))
        # Starting runs Optimizer.__init__, which would forget the user's hooks.
        hooks = torch_private.take_optimizer_hooks(self) if "defaults" in before else {}
        vars(self).pop("_engine", None)
        try:
            self._start(build, options)
        except BaseException:
            vars(self).update(before)
            raise
        vars(self).update(hooks)

    @cached_property
    def _engine(self) -> Engine:  # type: ignore[override]
        raise _NotStartedError(self._not_started_message())

    def _not_started_message(self) -> str:
        return f"This {type(self).__name__} has not been initialised."

    @classmethod
    def from_optimizer(cls, optimizer: Optimizer, **options: Any) -> NoReturn:
        raise TypeError(
            f"{cls.__name__} is built from parameters and a class. For an optimizer that is "
            "already built, use shardwise.shard_optimizer."
        )
