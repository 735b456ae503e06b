"""Stands in for `deepspeed.checkpoint`."""

from .._left_out import explain_missing
from . import utils

__all__ = ["utils"]
explain_missing(__name__)
