"""Stands in for `deepspeed.runtime.activation_checkpointing`."""

from ..._left_out import explain_missing
from . import checkpointing

__all__ = ["checkpointing"]
explain_missing(__name__)
