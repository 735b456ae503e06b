"""DeepSpeed's config: reading it, and the verdict on each of its keys."""

import logging
import re
import warnings
from collections.abc import Collection
from typing import Any

import torch

from shardwise.integration import OPTION_NAMES

from .keys import OFFLOAD_OPTIMIZER, OFFLOAD_PARAMETERS, STAGE
from .review import Review, Verdict
from .source import ConfigSource, DeepSpeedConfigError, read_config
from .trainer import verdicts_with_trainer

__all__ = ["ConfigSource", "DeepSpeedConfigError", "Settings", "Verdict", "check_config"]

_log = logging.getLogger("shardwise")


def check_config(
    config: ConfigSource, world_size: int | None = None, on_gpu: bool = True, trainer: bool = False
) -> list[Verdict]:
    """Say of each key whether it is honoured, only a hint, unknown or refused, and why.

    Without `world_size`, the batch sizes only have to fit some number of ranks. With
    `on_gpu=False`, offload of activations is a hint, since there is nothing to move. With
    `trainer`, Hugging Face's Trainer may fill in "auto" before `initialize` sees the config.
    """
    if world_size is not None and world_size < 1:
        raise ValueError(f"world_size must be at least 1, but is {world_size}.")
    written = read_config(config)
    if trainer:
        return verdicts_with_trainer(written, world_size, on_gpu)
    return Review(written, world_size, on_gpu).verdicts


class Settings(Review):
    """An accepted config. `settings["fp16.enabled"]` is a key's value, or else its default."""

    def __init__(
        self, config: ConfigSource, world_size: int, on_gpu: bool, replaced: Collection[str] = ()
    ) -> None:
        """Read and check the config. One error lists every refused key."""
        self.written = read_config(config)
        super().__init__(self.written, world_size, on_gpu, replaced)
        if refused := [verdict for verdict in self.verdicts if verdict.kind == "refused"]:
            lines = "".join(f"\n  {verdict}" for verdict in refused)
            raise DeepSpeedConfigError(f"The DeepSpeed config cannot be honoured:{lines}")
        self.optimizer, self.scheduler = map(self.components.get, ("optimizer", "scheduler"))

    def __getitem__(self, path: str) -> Any:
        return self.values[path]

    @property
    def stage(self) -> int:
        return int(self[STAGE])

    @property
    def accumulates_locally(self) -> bool:
        """Whether each rank accumulates full gradients, and reduces them once an update."""
        is_wider = self["data_types.grad_accum_dtype"] not in (None, self.dtype or torch.float32)
        return self.stage < 2 and not is_wider

    def options(self, **overrides: Any) -> dict[str, Any]:
        """The config as `ShardedOptimizer`'s options, but for those that keep their default.

        `overrides` win over the config.
        """
        options = {name: self.values.get(f"shardwise.{name}") for name in OPTION_NAMES} | {
            "stage": max(self.stage, 2),
            "reduce_dtype": self["communication_data_type"] or self["data_types.grad_accum_dtype"],
            # At stage 0 scripts may do anything with p.grad, so it must be an ordinary tensor.
            "reduce_in_step": self.stage == 0 and self.accumulates_locally,
            "offload_optimizer": self[OFFLOAD_OPTIMIZER] == "cpu",
            "offload_parameters": self[OFFLOAD_PARAMETERS] == "cpu",
        }
        options = {name: value for name, value in options.items() if value is not None} | overrides
        # From stage 1 on, DeepSpeed's offload of the optimizer takes the gradients' shards along.
        is_offloaded = self[OFFLOAD_OPTIMIZER] == "cpu" and options["offload_optimizer"]
        if is_offloaded and self.stage > 0 and not options["reduce_in_step"]:
            options.setdefault("offload_gradients", True)
        return options

    def announce(self) -> None:
        """Tell the user of the keys that have no effect."""
        if hints := [verdict.path for verdict in self.verdicts if verdict.kind == "hint"]:
            _log.warning("These DeepSpeed config keys change nothing here: %s", ", ".join(hints))
        if unknown := [verdict.path for verdict in self.verdicts if verdict.kind == "unknown"]:
            warnings.warn(
                "These keys of the DeepSpeed config are unknown, and have no effect: "
                f"{', '.join(unknown)}. To mark a key as your own, begin its name with '_'.",
                stacklevel=5,  # the caller of initialize
            )

    def facts(self) -> list[str]:
        """The settings that ranks must agree on. Hints, such as a log's path, may differ."""
        honoured = sorted(each.path for each in self.verdicts if each.kind == "honoured")
        texts = [f"{path} = {self.values[path]}" for path in honoured if path in self.values]
        return [re.sub(r" at 0x\w+", "", text) for text in texts]  # a function's address differs
