"""Stands in for `deepspeed.ops`: its optimizers in plain PyTorch, with nothing to compile."""

from . import adagrad, adam, lamb, lion

__all__ = ["adagrad", "adam", "lamb", "lion"]
