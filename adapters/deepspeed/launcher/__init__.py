"""Stands in for what `accelerate launch` reads of `deepspeed.launcher`. It launches nothing."""

from . import runner

__all__ = ["runner"]
