"""What the Trainer's strategy and Fabric's have in common.

These are mixins, and import no Lightning: each distribution has its own `DDPStrategy`.
"""

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from shardwise.integration import OPTION_NAMES, Options, suggestion

from ._optimizers import Optimizers
from ._replica import Replica

_BUFFER_SWITCHES = ("forward_sync_buffers", "broadcast_buffers")
_STAGE_AND_START_METHOD = {
    "shardwise": (2, "popen"),
    "shardwise_stage_1": (1, "popen"),
    "shardwise_stage_2": (2, "popen"),
    "shardwise_spawn": (2, "spawn"),
    "shardwise_notebook": (2, "fork"),
    "ddp_sharded": (2, "popen"),
    "ddp_sharded_spawn": (2, "spawn"),
}


class Sharding:
    """A strategy's options, checked."""

    if TYPE_CHECKING:
        _ddp_kwargs: dict[str, Any]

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
        process_group: ProcessGroup | None = None,
        find_unused_parameters: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """Takes `ShardedOptimizer`'s options and `DDPStrategy`'s arguments.

        Args:
            stage: 1 shards the optimizer state, under DDP. 2 also shards the gradients.
            sharded_checkpoint: Save folders through `shardwise.save_checkpoint`, gathering nothing.
            master_weights: Update 16-bit parameters through float32 copies. DDP has none.
            find_unused_parameters: For DDP, at stage 1. Stage 2 allows unused parameters anyway.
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
        self._process_group = process_group
        self._sharded = Optimizers(given)
        self._check_ddp_options()
        if self.stage == 1:
            for_ddp = {
                "bucket_cap_mb": bucket_cap_mb,
                "process_group": process_group,
                "find_unused_parameters": find_unused_parameters,
            }
            self._ddp_kwargs.update(item for item in for_ddp.items() if item[1] is not None)

    def _check_ddp_options(self) -> None:
        of_ddp = dict(inspect.signature(DistributedDataParallel).parameters)
        del of_ddp["module"], of_ddp["device_ids"]
        for name, value in self._ddp_kwargs.items():
            if name not in of_ddp:
                known = [*of_ddp, *OPTION_NAMES, "sharded_checkpoint", "start_method", "timeout"]
                raise TypeError(
                    f"{type(self).__name__} has no option {name!r}.{suggestion(name, known)}"
                )
            # LightningCLI passes every default.
            if self.stage == 2 and name not in _BUFFER_SWITCHES and value != of_ddp[name].default:
                raise ValueError(
                    f"{name} is an option of DistributedDataParallel, which stage 2 does not use. "
                    "Remove it, or pass stage=1."
                )

    def _replicate(self, module: nn.Module) -> Replica:
        switches = (self._ddp_kwargs.get(name) for name in _BUFFER_SWITCHES)
        syncs_buffers = next((switch for switch in switches if switch is not None), True)
        return Replica(module, self._sharded, self._process_group, syncs_buffers)

    def _check_folder_can_be_saved(self, checkpoint_io: object, storage_options: Any) -> None:
        culprit = type(checkpoint_io).__name__ if storage_options is None else "storage_options"
        if culprit != "TorchCheckpointIO":
            raise ValueError(
                f"sharded_checkpoint=True writes its own files, and cannot use {culprit}. Remove "
                "one of the two."
            )


def register_names(registry: Any, strategy: type) -> None:
    """A name that Lightning or another package has taken stays theirs."""
    for name, (stage, start_method) in _STAGE_AND_START_METHOD.items():
        if name not in registry:
            description = f"Sharded optimizers at stage {stage}, with start_method={start_method!r}"
            registry.register(name, strategy, description, stage=stage, start_method=start_method)
