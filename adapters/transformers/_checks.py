"""What cannot be sharded under Accelerate, refused before it can train the wrong thing."""

from collections.abc import Mapping, Sequence
from typing import Any

from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer

from shardwise.integration import OPTION_NAMES, Options, suggestion

from .._split_models import how_it_is_split, is_under_fsdp

# By class name, or by the package that defines the class.
_UPDATE_IN_BACKWARD = {"LayerWiseDummyOptimizer", "lomo_optim"}
# By Accelerate's name for a setting that is refused, what to append to the error.
INSTEAD_OF = {
    "DEEPSPEED": " To run a DeepSpeed config on shardwise, keep the plain Trainer or Accelerator, "
    "and put `shardwise run` before the launch line.",
    "FSDP": " To shard the weights as FSDP does, use stage=3: sharding={'stage': 3}.",
}
FOR_SPLIT_MODELS = (
    " Use ShardedTrainer, or a loop without Accelerate and "
    'ShardedOptimizer(..., process_group=mesh["dp"]).'
)
SHARDED_BESIDE_A_MESH = (
    "The optimizer is sharded already, but with tensor or expert parallelism ShardedTrainer "
    "chooses its ranks. Pass a plain optimizer, and its options as sharding=."
)


def read_options(sharding: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(sharding, Mapping | None):
        raise TypeError(f"sharding must be a dict, such as {{'stage': 2}}, not {sharding!r}.")
    options = dict(sharding or {})
    if unknown := options.keys() - set(OPTION_NAMES):
        name = unknown.pop()
        raise TypeError(f"sharding has no option {name!r}.{suggestion(str(name), OPTION_NAMES)}")
    if "module" in options:
        raise TypeError("Leave `module` out of sharding: it is the model that you train.")
    check_options(Options(**options))
    return options


def check_options(options: Options) -> None:
    if options.reduce_in_step:
        raise ValueError(
            "reduce_in_step cannot be used here: Accelerate clips and unscales the gradients "
            "before step, when they would not be averaged yet. Use {'stage': 2}."
        )


def check_is_data_parallel(accelerator: Accelerator) -> None:
    kind = accelerator.distributed_type.value
    layout = accelerator.parallelism_config
    if layout is not None and layout.total_size > layout.dp_replicate_size:
        kind = "a parallelism_config that splits the model"
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise ValueError(
            f"shardwise does its own sharding, and cannot run with {kind}. "
            "Remove that setting from the arguments and from Accelerate's config, or use the "
            "plain Trainer or Accelerator with it." + INSTEAD_OF.get(kind, "")
        )


def check_is_whole(model: nn.Module) -> None:
    """Raise for a split model, unless it is frozen. Only `ShardedTrainer` deals out its batches."""
    if any(param.requires_grad for param in model.parameters()) and (how := how_it_is_split(model)):
        raise ValueError(
            f"{how}, which ShardedAccelerator does not train."
            + (INSTEAD_OF["FSDP"] if is_under_fsdp(model) else FOR_SPLIT_MODELS)
        )


def check_optimizer(optimizer: Optimizer) -> None:
    for base in type(optimizer).__mro__:
        if {base.__name__, base.__module__.partition(".")[0]} & _UPDATE_IN_BACKWARD:
            raise ValueError(
                f"{type(optimizer).__name__} cannot be sharded: it updates the weights during "
                "backward. Choose another optimizer, such as optim='adamw_torch_fused', or do not "
                "shard."
            )


def check_can_replace_ddp(accelerator: Accelerator, options: Mapping[str, Any]) -> None:
    group = options.get("process_group")
    if group is not None and group.size() != accelerator.num_processes:
        raise ValueError(
            "Above stage 1, only the ranks of process_group would average their gradients, and "
            "the groups would drift apart. Use stage 1 with it, or shard_group_size in its place."
        )
    handler = accelerator.ddp_handler
    if handler is not None and handler.comm_hook.value != "no":
        raise ValueError(
            "Stages 2 and 3 run without DistributedDataParallel, and so without a comm_hook. Use "
            "stage 1, or the option reduce_dtype to send gradients in 16 bits."
        )


def check_has_optimizer(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Raise if a trainable model has no sharded optimizer, which would average its gradients."""
    if not optimizers and any(param.requires_grad for param in model.parameters()):
        raise ValueError(
            f"This {type(model).__name__} requires gradients, but no prepared optimizer holds any "
            "of its parameters, so without DDP nothing would average them. Freeze it, pass its "
            "optimizer to prepare, or use stage 1."
        )
