"""Stands in for `deepspeed.runtime`."""

from . import dataloader, lr_schedules, zero

__all__ = ["dataloader", "lr_schedules", "zero"]
