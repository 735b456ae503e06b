"""Stands in for `deepspeed.launcher`: the `deepspeed` command, over torchrun."""

from . import runner

__all__ = ["runner"]
