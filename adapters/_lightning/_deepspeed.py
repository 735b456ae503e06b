"""What a DeepSpeed config means under Lightning, and the optimizer that follows one."""

import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise.integration import Controls, Ranks

from ..deepspeed import _precision
from ..deepspeed._config import ConfigSource, DeepSpeedConfigError, Settings
from ..deepspeed._config.review import MICRO, STEPS, TOTAL
from ..deepspeed._config.source import read_config
from ..deepspeed._muon import Muon, split_for_muon
from ..deepspeed._optimizer import EngineOptimizer
from ._keywords import LOSS_SCALE

# The key of the first parameter group that holds a dynamic loss scale. From there it reaches every
# kind of checkpoint that holds the optimizer.
SCALER = "loss_scaler"


def config_of(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The config that `DeepSpeedStrategy` makes of its keywords, when it is given none."""

    def block(*names: str, **renamed: str) -> dict[str, Any]:
        sources = {**renamed, **{name: name for name in names}}
        return {key: keywords[name] for key, name in sources.items()}

    config: dict[str, Any] = {
        "activation_checkpointing": block(
            *("partition_activations", "cpu_checkpointing", "contiguous_memory_optimization"),
            "synchronize_checkpoint_boundary",
        ),
        "aio": block(
            "block_size", "queue_depth", "single_submit", "overlap_events", "thread_count"
        ),
    }
    if keywords["logging_batch_size_per_gpu"] not in (None, "auto"):
        config[MICRO] = keywords["logging_batch_size_per_gpu"]
    if not keywords["zero_optimization"]:
        return config
    zero = block(
        *("stage", "contiguous_gradients", "overlap_comm", "allgather_partitions"),
        *("reduce_scatter", "allgather_bucket_size", "reduce_bucket_size", "sub_group_size"),
    )
    if keywords["offload_optimizer"]:
        zero["offload_optimizer"] = block(
            *("nvme_path", "pin_memory"),
            device="offload_optimizer_device",
            buffer_count="optimizer_buffer_count",
        )
    if keywords["offload_parameters"]:
        zero["offload_param"] = block(
            *("nvme_path", "pin_memory", "max_in_cpu"),
            device="offload_params_device",
            buffer_count="params_buffer_count",
            buffer_size="params_buffer_size",
        )
    return {**config, **block("zero_allow_untested_optimizer"), "zero_optimization": zero}


class ConfiguredOptimizer(EngineOptimizer):
    """The engine's optimizer, whose loss scale is saved and loaded with its groups."""

    def take_saved_scale(self) -> None:
        self.loss_scaler.load_state_dict(self.param_groups[0].get(SCALER, {}))

    def _update_parameters(self, **kwargs: Any) -> None:
        super()._update_parameters(**kwargs)
        if state := self.loss_scaler.state_dict():
            self.param_groups[0][SCALER] = state


class DeepSpeedConfig:
    """One strategy's config. Programs edit `written` until setup, so it is read again there."""

    def __init__(self, source: ConfigSource) -> None:
        self.written = read_config(source)
        self.is_announced = False
        self._replaced: Collection[str] = ()
        self._settings: Settings | None = None
        self._device = torch.device("cpu")
        self._ranks: int | None = None
        self._from_trainer: dict[str, Any] = {}
        self._optimizers: list[weakref.ref[ConfiguredOptimizer]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_settings": None, "_optimizers": []}

    @property
    def settings(self) -> Settings:
        if self._settings is None:
            # The batch size only steers DeepSpeed's logging, so Lightning does not ask for one.
            config = {MICRO: 1, **self.written}
            if MICRO not in self.written:
                config.pop(TOTAL, None)
            on_gpu = self._device.type != "cpu"
            self._settings = Settings(config, cast(int, self._ranks), on_gpu, self._replaced)
        return self._settings

    def follow_precision(self, precision: str, loss_scale: Mapping[str, Any] = LOSS_SCALE) -> None:
        """Add the block for Lightning's `precision`, unless the config has its own."""
        if precision.startswith("16-"):
            self.written.setdefault("fp16", {"enabled": True, **loss_scale})
        elif precision.startswith("bf16-") and "bfloat16" not in self.written:
            self.written.setdefault("bf16", {"enabled": True})

    def follow_fabric(self) -> None:
        self._replaced = ["optimizer"]  # `fabric.setup` is always given one

    def require_no_accumulation(self) -> None:
        """For Fabric, which steps DeepSpeed's optimizer, and never the engine that would count."""
        if (steps := self.settings[STEPS]) > 1:
            raise DeepSpeedConfigError(
                f"The config means {STEPS} = {steps}, but under Fabric each optimizer.step() "
                f"updates. Remove that key and {TOTAL}. To accumulate, divide the loss by {steps} "
                "and step once in that many batches."
            )

    def follow_trainer(self, accumulation_steps: int, max_norm: float) -> None:
        """Take the Trainer's accumulation, and its clipping unless the config has its own."""
        # What an earlier call put in is not the program's, unless that has changed it since.
        given = {k: v for k, v in self.written.items() if self._from_trainer.get(k, ...) != v}
        if given.get(STEPS, "auto") not in ("auto", accumulation_steps):
            raise DeepSpeedConfigError(
                f"The config has {STEPS} = {given[STEPS]}, but the Trainer accumulates by itself. "
                f"Remove the key, and pass Trainer(accumulate_grad_batches={given[STEPS]})."
            )
        for key, value in {STEPS: accumulation_steps, "gradient_clipping": max_norm}.items():
            if given.get(key, "auto") == "auto":
                self.written[key] = self._from_trainer[key] = value

    def read(self, ranks: int | None, device: torch.device | None) -> dict[str, Any]:
        """Read the config as it is now, and return the sharding options that it sets."""
        self._settings, self._ranks, self._device = None, ranks, device or self._device
        # Lightning's hooks must see averaged gradients, so they are never left to the step.
        return {"master_weights": True} | self.settings.options(reduce_in_step=False)

    def announce(self) -> None:
        if not self.is_announced:
            self.is_announced = True
            self.settings.announce()

    def cast(self, model: nn.Module) -> None:
        _precision.cast_model(model, self.settings)

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return _precision.autocast_dtype(self.settings, self._device)

    def convert_input(self, data: Any) -> Any:
        casts = self.settings["fp16.enabled"] and self.settings["fp16.auto_cast"]
        return _precision.to_half(data) if casts else data

    def build_optimizer(self, model: nn.Module) -> Optimizer | None:
        """The config's own optimizer, if it has one."""
        component = self.settings.optimizer
        if component is None:
            return None
        params: list[Any] = [param for param in model.parameters() if param.requires_grad]
        if component.factory is Muon:
            params = list(split_for_muon(params, model))
        return cast(Optimizer, component.build(params))

    def build_scheduler(self, optimizer: Optimizer) -> Any:
        component = self.settings.scheduler
        return None if component is None else component.build(optimizer)

    def shard(
        self, kind: type[ConfiguredOptimizer], optimizer: Optimizer, options: Mapping[str, Any]
    ) -> ConfiguredOptimizer:
        """Collective. Shard an optimizer, which then scales and clips as the config says."""
        settings = self.settings
        ranks = Ranks("Setting up an optimizer", options["process_group"])
        with ranks.comparing("DeepSpeed configs") as facts:
            facts += settings.facts()
        # Lightning divides the loss by the accumulation steps itself.
        made = kind.around(optimizer, settings, self._device, ranks.size, 1, **options)
        assert isinstance(made, ConfiguredOptimizer)
        self._optimizers.append(weakref.ref(made))
        return made

    @contextmanager
    def scaled(self, loss: Tensor) -> Iterator[Tensor]:
        """The context of a backward pass, which gives the loss to start it from."""
        live = [
            each for ref in self._optimizers if (each := ref()) and not Controls(each).is_closed
        ]
        self._optimizers = list(map(weakref.ref, live))
        if not live:
            yield loss
            return
        for optimizer in live:
            optimizer.before_backward()
            optimizer.take_saved_scale()
        # The hooks of any other optimizer convert to its own scale.
        scaling = live[-1].scaling
        with scaling.running():
            yield loss if scaling.gain == 1 else loss.float() * scaling.gain
