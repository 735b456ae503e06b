"""DeepSpeed's config: reading it, and the verdict on each of its keys."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from .components import Component
from .review import Review, Verdict, model_dtype
from .source import ConfigSource, DeepSpeedConfigError, read_config

__all__ = ["ConfigSource", "DeepSpeedConfigError", "Settings", "Verdict", "check_config", "settle"]


def check_config(
    config: ConfigSource, world_size: int | None = None, on_gpu: bool = True
) -> list[Verdict]:
    """Say of each key whether it is honoured, only a hint, or refused, and why.

    Without `world_size`, the batch sizes only have to fit some number of ranks. With
    `on_gpu=False`, offload to the CPU is a hint, since there is nothing to move.
    """
    if world_size is not None and world_size < 1:
        raise ValueError(f"world_size must be at least 1, but is {world_size}.")
    return Review(read_config(config), world_size, on_gpu).verdicts


@dataclass
class Settings:
    """An accepted config. `settings["fp16.enabled"]` is a key's value, or else its default."""

    written: dict[str, Any]
    values: dict[str, Any]
    verdicts: list[Verdict]
    optimizer: Component | None
    scheduler: Component | None

    def __getitem__(self, path: str) -> Any:
        return self.values[path]

    @property
    def dtype(self) -> torch.dtype | None:
        """What the parameters are cast to; None leaves them as they are."""
        return model_dtype(self.values)

    @property
    def accumulates_locally(self) -> bool:
        """Below stage 2, each rank keeps whole gradients, so as to reduce them once an update."""
        is_wider = self["data_types.grad_accum_dtype"] not in (None, self.dtype or torch.float32)
        return self["zero_optimization.stage"] < 2 and not is_wider

    def facts(self) -> list[str]:
        """What ranks must agree on, a line a key. Hints, such as a log's path, may differ."""
        honoured = sorted(each.path for each in self.verdicts if each.kind == "honoured")
        texts = [f"{path} = {self.values[path]}" for path in honoured if path in self.values]
        return [re.sub(r" at 0x\w+", "", text) for text in texts]  # a function's address differs


def settle(
    config: ConfigSource, world_size: int, on_gpu: bool, replaced: Collection[str] = ()
) -> Settings:
    """Raise one error that lists every refused key, or give the values to train with."""
    written = read_config(config)
    review = Review(written, world_size, on_gpu, replaced)
    if refused := [verdict for verdict in review.verdicts if verdict.kind == "refused"]:
        lines = "".join(f"\n  {verdict}" for verdict in refused)
        raise DeepSpeedConfigError(f"The DeepSpeed config cannot be honoured:{lines}")
    built = review.components
    return Settings(
        written, review.values, review.verdicts, built.get("optimizer"), built.get("scheduler")
    )
