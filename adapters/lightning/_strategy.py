"""What the Trainer's strategy and Fabric's have in common.

These are mixins, and import no Lightning: each distribution has its own `DDPStrategy`.
"""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

import shardwise
from shardwise.integration import OPTION_NAMES, Options, suggestion

from ._optimizers import Optimizers
from ._replica import Replica
from ._weights import is_stock_io

_BUFFER_SWITCHES = ("forward_sync_buffers", "broadcast_buffers")
# DeepSpeed's offload of the optimizer takes the gradients along.
_OFFLOAD = {"offload_optimizer": True, "offload_gradients": True}
_ARGUMENTS_BY_NAME: dict[str, dict[str, Any]] = {
    "shardwise": {"stage": 2},
    "shardwise_stage_1": {"stage": 1},
    "shardwise_stage_2": {"stage": 2},
    "shardwise_stage_2_offload": {"stage": 2, **_OFFLOAD},
    "shardwise_stage_3": {"stage": 3},
    "shardwise_stage_3_offload": {"stage": 3, **_OFFLOAD, "offload_parameters": True},
    "shardwise_spawn": {"stage": 2, "start_method": "spawn"},
    "shardwise_notebook": {"stage": 2, "start_method": "fork"},
    "ddp_sharded": {"stage": 2},
    "ddp_sharded_spawn": {"stage": 2, "start_method": "spawn"},
}


class Sharding:
    """A mixin that checks a strategy's options, and shards its models and optimizers."""

    if TYPE_CHECKING:
        _ddp_kwargs: dict[str, Any]

        @property
        def root_device(self) -> torch.device: ...

    def __init__(
        self,
        *,
        stage: int = 2,
        sharded_checkpoint: bool = False,
        master_weights: bool = False,
        max_grad_norm: float | None = None,
        bucket_cap_mb: float | None = None,
        transport: str = "auto",
        reduce_dtype: torch.dtype | None = None,
        gather_dtype: torch.dtype | None = None,
        reduce_in_step: bool = False,
        sharding_scheme: list[dict[str, Any]] | None = None,
        process_group: ProcessGroup | DeviceMesh | None = None,
        find_unused_parameters: bool | None = None,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        shard_group_size: int | None = None,
        overlap_gather: bool | None = None,
        offload_gradients: bool = False,
        reshard_after_forward: bool = True,
        **kwargs: Any,
    ) -> None:
        """Takes `ShardedOptimizer`'s options and `DDPStrategy`'s arguments.

        Args:
            stage: 1 shards the optimizer state, under DDP. 2 also shards the gradients, and 3 the
                weights.
            sharded_checkpoint: Save folders through `shardwise.save_checkpoint`, gathering nothing.
            master_weights: Update 16-bit parameters through float32 copies. DDP has none.
            find_unused_parameters: For DDP, at stage 1. The others allow unused parameters anyway.
        """
        given = {name: value for name, value in locals().items() if name in OPTION_NAMES}
        if given["stage"] == "auto":
            given["stage"] = 2
        options = Options(**given)
        if not isinstance(sharded_checkpoint, bool):
            raise TypeError(
                f"sharded_checkpoint must be True or False, not {sharded_checkpoint!r}."
            )
        if reduce_in_step:
            raise ValueError(
                "reduce_in_step cannot be used: Lightning clips, unscales and logs gradients "
                "before the step, when they would still be local. For ordinary gradients, pass "
                "stage=1."
            )
        super().__init__(**kwargs)
        self.stage, self.sharded_checkpoint = options.stage, sharded_checkpoint
        self._options, self._process_group = options, process_group
        # `Replica` broadcasts the buffers, so the optimizers must not.
        self._sharded = Optimizers({**given, "broadcast_buffers": False})
        self._check_ddp_options()
        if self.stage == 1:
            for_ddp = {
                "bucket_cap_mb": bucket_cap_mb,
                "process_group": _for_ddp(process_group),
                "find_unused_parameters": find_unused_parameters,
            }
            self._ddp_kwargs.update(item for item in for_ddp.items() if item[1] is not None)

    def _check_ddp_options(self) -> None:
        of_ddp = dict(inspect.signature(DistributedDataParallel).parameters)
        del of_ddp["module"], of_ddp["device_ids"]
        for name, value in self._ddp_kwargs.items():
            if name not in of_ddp:
                ours = inspect.signature(Sharding).parameters
                known = [*of_ddp, *ours, "start_method", "timeout"]
                raise TypeError(
                    f"{type(self).__name__} has no option {name!r}.{suggestion(name, known)}"
                )
            # LightningCLI passes every default.
            if self.stage != 1 and name not in _BUFFER_SWITCHES and value != of_ddp[name].default:
                raise ValueError(
                    f"{name} is an option of DistributedDataParallel, which stage {self.stage} "
                    "does not use. Remove it, or pass stage=1."
                )

    def _building(self) -> AbstractContextManager[Any]:
        """Collective. At stage 3, parameters made inside are sharded as they are made."""
        if self.stage != 3:
            return nullcontext()
        return shardwise.init_sharded(**self._options.of_parameters())

    def _shard_weights(self, module: nn.Module) -> None:
        """Record the model, and at stage 3 shard its weights, which is collective."""
        self._sharded.expect(module)
        if self.stage == 3:
            options = self._options.of_parameters()
            shardwise.shard_parameters(module, device=self.root_device, **options)

    def _replicate(self, module: nn.Module) -> Replica:
        switches = (self._ddp_kwargs.get(name) for name in _BUFFER_SWITCHES)
        syncs_buffers = next((switch for switch in switches if switch is not None), True)
        return Replica(module, self._sharded, self._process_group, syncs_buffers)

    def _check_folder_can_be_saved(self, checkpoint_io: object, storage_options: Any) -> None:
        if storage_options is not None or not is_stock_io(checkpoint_io):
            culprit = type(checkpoint_io).__name__ if storage_options is None else "storage_options"
            raise ValueError(
                f"sharded_checkpoint=True writes its own files, and cannot use {culprit}. Remove "
                "one of the two."
            )


def _for_ddp(group: ProcessGroup | DeviceMesh | None) -> ProcessGroup | None:
    """The process group for DDP: all of a mesh, which with two dimensions is the default group."""
    if isinstance(group, DeviceMesh):
        return group.get_group() if group.ndim == 1 else None
    return group


def register_names(registry: Any, strategy: type) -> None:
    """Register the strategy's names, except any that Lightning or another package has taken."""
    for name, arguments in _ARGUMENTS_BY_NAME.items():
        if name not in registry:
            listed = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
            registry.register(name, strategy, f"Sharded training, with {listed}", **arguments)
