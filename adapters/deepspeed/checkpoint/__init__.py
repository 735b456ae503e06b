"""Stands in for `deepspeed.checkpoint`."""

from . import utils

__all__ = ["utils"]
