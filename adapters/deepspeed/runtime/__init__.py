"""Stands in for `deepspeed.runtime`."""

from . import lr_schedules

__all__ = ["lr_schedules"]
