"""Stands in for `deepspeed.compression.helper`, the older home of `utils.module_utils`."""

from ..utils.module_utils import recursive_getattr, recursive_setattr

__all__ = ["recursive_getattr", "recursive_setattr"]
