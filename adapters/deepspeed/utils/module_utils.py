"""Stands in for `deepspeed.utils.module_utils`."""

from operator import attrgetter
from typing import Any

__all__ = ["recursive_getattr", "recursive_setattr"]


def recursive_getattr(model: object, module_name: str) -> Any:
    """The attribute at a dotted path, such as "layers.0.weight"."""
    return attrgetter(module_name)(model)


def recursive_setattr(model: object, module_name: str, module: object) -> None:
    """Set the attribute at a dotted path."""
    parent, _, name = module_name.rpartition(".")
    setattr(recursive_getattr(model, parent) if parent else model, name, module)
