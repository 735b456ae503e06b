"""Stands in for `deepspeed.compression`, of which DeepSpeed itself has kept only the helpers."""

from .._left_out import explain_missing
from . import helper

__all__ = ["helper"]
explain_missing(__name__)
