"""Stands in for `deepspeed.ops`: its optimizers in plain PyTorch, with nothing to compile."""

from . import adam, lamb, lion

__all__ = ["adam", "lamb", "lion"]
