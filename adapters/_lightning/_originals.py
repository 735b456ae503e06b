"""Mixins that make our strategies behave as `DeepSpeedStrategy` and `FSDPStrategy` do."""

import inspect
import os
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NoReturn

from torch import nn
from torch.distributed.fsdp import CPUOffload, ShardingStrategy

from shardwise.integration import Ranks, sync_module

from . import _fsdp, _keywords
from ._deepspeed import config_of
from ._fabric import FabricSharding
from ._optimizers import for_clipping
from ._replica import ForwardingReplica, FSDPReplica
from ._strategy import Sharding
from ._trainer import TrainerSharding


class StandIn(Sharding):
    """What the stand-ins share. `original` is the class that one stands in for."""

    original: ClassVar[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._refuse_unused_overrides()
        signature = inspect.signature(self.original)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        keywords = {**bound.arguments.pop("kwargs", {}), **bound.arguments}
        # Neither original broadcasts buffers, so one rank may run the model alone.
        super().__init__(**self._translate(keywords), broadcast_buffers=False)

    def _translate(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Our strategy's keywords for the original's."""
        raise NotImplementedError

    def _refuse_unused_overrides(self) -> None:
        """Raise if a subclass overrides a step of the original that nothing here calls."""
        kinds = type(self).__mro__
        ours = next(kind for kind in kinds if "original" in vars(kind))
        for kind in kinds[: kinds.index(ours)]:
            for name in vars(kind).keys() & vars(self.original).keys():
                is_unused = name == "_setup_model" or not hasattr(ours, name)
                if is_unused and inspect.isfunction(vars(self.original)[name]):
                    raise TypeError(
                        f"{kind.__name__} overrides {name}, which shardwise's stand-in for "
                        f"{ours.__name__} never calls. Remove the override."
                    )

    def _path_to_save(self, path: Any) -> Any:
        """Rank 0's path, as both originals take it: it may hold the time, or a run's id."""
        if not self.sharded_checkpoint:
            return path
        return Ranks("save_checkpoint", self._process_group).rendezvous().broadcast(path)


class DeepSpeed(StandIn):
    """`DeepSpeedStrategy`: everything follows from `config`, which the keywords may make."""

    strategy_name = "deepspeed"
    DEEPSPEED_ENV_VAR = "PL_DEEPSPEED_CONFIG_PATH"
    _replica_class = ForwardingReplica

    def _translate(self, keywords: dict[str, Any]) -> dict[str, Any]:
        vars(self).update(
            {name: keywords[name] for name in (*_keywords.LOSS_SCALE, "remote_device")}
        )
        config = keywords["config"]
        if config is None:
            config = os.environ.get(self.DEEPSPEED_ENV_VAR)
        self._has_own_config = config is not None
        in_config = {"stage", "offload_optimizer", "offload_parameters", *_keywords.LIMITED}
        others = {name: value for name, value in keywords.items() if name not in in_config}
        config = config_of(keywords) if config is None else config
        kept = {"config": config, "remote_device": keywords["remote_device"]}
        return {**others, **kept, "sharded_checkpoint": True}

    def _settle(self) -> None:
        assert self._deepspeed is not None
        self._deepspeed.is_announced |= not self._has_own_config  # its tuning is not the user's
        super()._settle()

    def _loss_scale(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _keywords.LOSS_SCALE}

    @property
    def config(self) -> dict[str, Any]:
        """The config, which a program may also replace until setup."""
        assert self._deepspeed is not None
        return self._deepspeed.written

    @config.setter
    def config(self, config: dict[str, Any]) -> None:
        assert self._deepspeed is not None
        self._deepspeed.written = config

    @property
    def zero_stage_3(self) -> bool:
        zero = self.config.get("zero_optimization")
        return isinstance(zero, dict) and zero.get("stage") == 3

    def _no_engine(self) -> NoReturn:
        raise AttributeError(
            "shardwise's stand-in for DeepSpeedStrategy has no engine. The optimizer has "
            "global_grad_norm and loss_scale, and the model's state_dict() has the full weights."
        )

    deepspeed_engine = property(_no_engine)


class TrainerDeepSpeed(DeepSpeed, TrainerSharding):
    """The Trainer's `DeepSpeedStrategy`."""

    def tensor_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:  # type: ignore[override]
        # At stage 3 the original initialises the weights whatever it is told.
        return super().tensor_init_context(empty_init and not self.zero_stage_3)

    def on_train_start(self) -> None:
        super().on_train_start()
        assert self.lightning_module is not None
        sampler = getattr(self.lightning_module.trainer.train_dataloader, "batch_sampler", None)
        self.config.setdefault("train_micro_batch_size_per_gpu", getattr(sampler, "batch_size", 1))


class FabricDeepSpeed(DeepSpeed, FabricSharding):
    """Fabric's `DeepSpeedStrategy`."""

    def setup_environment(self) -> None:
        self.config.setdefault("train_micro_batch_size_per_gpu", 1)
        if not self._has_own_config:  # DeepSpeed's default of 1.0 is a clip that nobody asked for
            self.config.setdefault("gradient_clipping", 0.0)
        # The original ignores `no_backward_sync`, under which each rank would hold all gradients.
        self._backward_sync_control = None
        super().setup_environment()

    def module_init_context(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:  # type: ignore[override]
        return super().module_init_context(empty_init and not self.zero_stage_3)


class FSDP(StandIn):
    """`FSDPStrategy`: stage 3 by default, and a model on the meta device is initialised."""

    strategy_name = "fsdp"
    _registered_strategies: ClassVar[list[str]] = ["fsdp", "fsdp_cpu_offload"]
    _replica_class = FSDPReplica
    _is_fsdp = True

    def _translate(self, keywords: dict[str, Any]) -> dict[str, Any]:
        named = inspect.signature(self.original).parameters.keys() - {"auto_wrap_policy"}
        self.kwargs = {k: v for k, v in keywords.items() if k not in named and v is not None}
        # Programs read these two as torch's types.
        offload = keywords["cpu_offload"]
        return keywords | {
            "sharding_strategy": ShardingStrategy[_fsdp.name_of(keywords["sharding_strategy"])],
            "cpu_offload": offload
            if isinstance(offload, CPUOffload)
            else CPUOffload(bool(offload)),
        }

    @classmethod
    def get_registered_strategies(cls) -> list[str]:
        return cls._registered_strategies

    @property
    def mixed_precision_config(self) -> Any:
        return self.mixed_precision or getattr(self._plugin, "mixed_precision_config", None)

    @property
    def _state_dict_type(self) -> str:
        """Private in the original, but programs set it to save one file at the end."""
        return "sharded" if self.sharded_checkpoint else "full"

    @_state_dict_type.setter
    def _state_dict_type(self, kind: str) -> None:
        self.sharded_checkpoint = _fsdp.saves_folders(kind)

    def _replicate(self, module: nn.Module) -> Any:
        if self.kwargs.get("sync_module_states"):
            sync_module(module, self._process_group)
        return super()._replicate(module)


class TrainerFSDP(FSDP, TrainerSharding):
    """The Trainer's `FSDPStrategy`."""


class FabricFSDP(FSDP, FabricSharding):
    """Fabric's `FSDPStrategy`."""

    def clip_gradients_norm(
        self,
        module: Any,
        optimizer: Any,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Any:
        """As in the original, the norm is the module's, and one that is not finite is no error."""
        self.precision.unscale_gradients(for_clipping(optimizer))
        return nn.utils.clip_grad_norm_(module.parameters(), max_norm, norm_type)
