"""Stands in for `deepspeed.runtime.sequence_parallel`, for scripts that leave it turned off."""

from ..._left_out import explain_missing
from . import ulysses_sp

__all__ = ["ulysses_sp"]
explain_missing(__name__)
