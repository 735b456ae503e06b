"""Has `from_pretrained` lay out data parallelism beside its plans, and leave FSDP out."""

import os
import weakref
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.hooks import RemovableHandle

if TYPE_CHECKING or find_spec("transformers.distributed"):
    from transformers.distributed.configuration_utils import DistributedConfig
else:
    DistributedConfig = object

NEEDS_RELEASE = (
    "Tensor and expert parallelism need transformers 5.27 or later, and this is "
    f"{transformers.__version__}. Upgrade it, or load the model whole and use stage 3."
)
_INSTEAD_OF = {
    "fsdp_cpu_offload": "sharding={'offload_optimizer': True}",
    "fsdp_mixed_precision": "bf16=True in the training arguments",
}
# By model: the hook that keeps it from training, until a `ShardedTrainer` has it.
_guards = weakref.WeakKeyDictionary[nn.Module, RemovableHandle]()


class ShardedDistributedConfig(DistributedConfig):
    """Takes `DistributedConfig`'s arguments, for a model that `ShardedTrainer` will train.

    The data-parallel ranks are not wrapped in FSDP. `fsdp_size` still counts them, and by default
    is the number that `tp_size` leaves.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not hasattr(DistributedConfig, "dp_size"):
            raise ImportError(NEEDS_RELEASE)
        super().__init__(*args, **kwargs)

    def __post_init__(self) -> None:
        for name, instead in _INSTEAD_OF.items():
            if getattr(self, name):
                raise ValueError(f"{name} is a setting of FSDP, which is left out. Use {instead}.")
        is_given = self.fsdp_size is not None
        self._resolve_parallelism()  # type: ignore[no-untyped-call]
        if self.tp_size == self.ep_size == self.pp_size == 1:
            self.fsdp_size = self.dp_replicate_size = 1  # an ordinary model, with no mesh
        elif not is_given:
            self.fsdp_size = self._ranks_left()
        super().__post_init__()  # type: ignore[no-untyped-call]
        _let_fsdp_be_left_out()

    def _ranks_left(self) -> int:
        ranks = dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", 1))
        taken = (self.tp_size or 1) * (self.pp_size or 1) * (self.dp_replicate_size or 1)
        for size in (taken, self.ep_size or 1):
            if ranks % size:
                raise ValueError(
                    f"tp_size={self.tp_size} and ep_size={self.ep_size} need a multiple of {size} "
                    f"ranks, and there are {ranks}. Change the sizes, or the launch line."
                )
        return ranks // taken


@cache
def _let_fsdp_be_left_out() -> None:
    """transformers has no setting for this. Models with any other config are treated as before."""
    mixin: Any = import_module("transformers.distributed.mixin")
    apply_fsdp = mixin.apply_fully_sharded_data_parallelism

    def apply_unless_ours(model: Any, *args: Any, **kwargs: Any) -> Any:
        config = model.config.distributed_config
        if not isinstance(config, ShardedDistributedConfig):
            return apply_fsdp(model, *args, **kwargs)
        if config.ep_size != 1 and config.ep_size != config.tp_size:
            # Ranks with different batches exchange tokens, so `generate` must keep them in step.
            model._is_fsdp_managed_module = True
            # The plain Trainer then calls these, before its first pass.
            model.set_requires_gradient_sync = model.set_requires_all_reduce = _refuse
        # On the inner model, since peft calls the outer one's `forward` without its hooks.
        _guards[model] = model.base_model.register_forward_pre_hook(_refuse_training)
        return model

    mixin.apply_fully_sharded_data_parallelism = apply_unless_ours


def _refuse_training(module: nn.Module, args: Any) -> None:
    if module.training and torch.is_grad_enabled():
        _refuse()


def _refuse(*args: Any) -> NoReturn:
    raise RuntimeError(
        "This model was loaded with ShardedDistributedConfig, so only ShardedTrainer averages its "
        "gradients. Train it with that, or load it with DistributedConfig."
    )


def allow_training(model: nn.Module) -> None:
    for module in model.modules():
        if module in _guards:
            _guards.pop(module).remove()
