"""Stands in for `deepspeed.runtime.engine`."""

from .._engine import DeepSpeedEngine

__all__ = ["DeepSpeedEngine"]
