"""Which parameters can be sharded."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardwise._stage3.parameter import is_sharded
from shardwise._utils import torch_private
from shardwise._utils.dtensors import is_dtensor, local_of
from shardwise._utils.strides import overlaps
from shardwise._utils.subclasses import is_wrapper

_PLAIN_DISPATCH = Tensor.__torch_dispatch__
UNKNOWN_DTENSOR = (
    "it is a DTensor that the optimizer was built without. Parallelize the model first, then build "
    "the optimizer, and add to it with add_param_group"
)
OF_FSDP = (
    "is an FSDP parameter, which is sharded already. Remove FSDP and pass stage=3 and "
    "module=model, which shards the weights; or use the plain optimizer"
)


def check_parameters(params: Sequence[Tensor], labels: Sequence[str]) -> None:
    for param, label in zip(params, labels, strict=True):
        if reason := _obstacle(local_of(param), param.requires_grad):
            raise ValueError(f"Cannot shard {label}: it {reason}.")
    if len(devices := {param.device for param in params}) > 1:
        raise ValueError(
            f"Cannot shard parameters on several devices ({', '.join(sorted(map(str, devices)))}). "
            "Move the model to one device a rank, or build one optimizer for each device."
        )
    plain = [place for place, param in enumerate(params) if not is_sharded(param)]
    for first, second in overlaps([local_of(params[place]) for place in plain]):
        raise ValueError(
            f"Cannot shard {labels[plain[first]]} and {labels[plain[second]]}: they overlap in "
            "memory, and sharding would untie them. Tie weights by using one Parameter in both "
            "places, and list it once."
        )


def _obstacle(param: Tensor, is_trainable: bool) -> str | None:
    if nn.parameter.is_lazy(param):
        return "is not initialised yet. Run one forward pass before you build the optimizer"
    if torch_private.is_fsdp_parameter(param):
        return OF_FSDP
    if torch_private.is_localised_dtensor(param):
        return (
            "is the local tensor of a DTensor, under DistributedDataParallel. Remove that wrapper, "
            'and pass process_group=mesh["dp"]'
        )
    if param.is_meta:
        return (
            "is on the meta device. Give it real memory first, as with model.to_empty(device=...), "
            "or pass stage=3 and module=model"
        )
    if param.layout != torch.strided:
        return f"is sparse ({param.layout}). Use a dense tensor, or a plain optimizer for it"
    if is_trainable and type(param).__torch_dispatch__ is not _PLAIN_DISPATCH:
        return (
            f"is a {type(param).__name__}, which has no plain memory. Use a plain optimizer for it"
        )
    return None


def is_distributed(tensor: Tensor) -> bool:
    """Tell whether torch itself shards this tensor, or keeps it equal on the ranks."""
    return is_dtensor(tensor) or torch_private.is_fsdp_parameter(tensor)


def can_be_copied(tensor: Tensor) -> bool:
    """Tell whether this rank has all of the tensor, in memory that can be sent as it is."""
    with torch_private.without_torch_function():
        # Stage 3's placeholders are negated. So is a parameter that will wait for its gather.
        is_placeholder = tensor.is_neg() and not isinstance(tensor, nn.Parameter)
        is_opaque = type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH and not is_wrapper(
            tensor
        )
        is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
        has_memory = not (is_special or is_opaque or is_placeholder)
        return (
            has_memory
            and tensor.layout == torch.strided
            and not (is_sharded(tensor) or is_dtensor(tensor))
        )
