"""Stands in for `deepspeed.ops`: its optimizers in plain PyTorch, with nothing to compile."""

from .._left_out import explain_missing
from . import adagrad, adam, lamb, lion

__all__ = ["adagrad", "adam", "lamb", "lion"]
explain_missing(__name__)
