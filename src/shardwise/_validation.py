"""Which parameters can be sharded."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from shardwise import _torch_private

_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def check_parameters(params: Sequence[Tensor], labels: Sequence[str]) -> None:
    for param, label in zip(params, labels, strict=True):
        if reason := _obstacle(param):
            raise ValueError(f"Cannot shard {label}: it {reason}.")
    if len(devices := {param.device for param in params}) > 1:
        raise ValueError(
            f"Cannot shard parameters on several devices ({', '.join(sorted(map(str, devices)))}). "
            "Move the model to one device a rank, or build one optimizer for each device."
        )
    spans = sorted(
        (*_span(param), label) for param, label in zip(params, labels, strict=True) if param.numel()
    )
    for (_, end, first), (start, _, second) in pairwise(spans):
        if start < end:
            raise ValueError(
                f"Cannot shard {first} and {second}: they overlap in memory, and sharding would "
                "untie them. Tie weights by using one Parameter in both places, and list it once."
            )


def _obstacle(param: Tensor) -> str | None:
    if nn.parameter.is_lazy(param):
        return "is not initialised yet. Run one forward pass before you build the optimizer"
    if type(param).__name__ == "DTensor" or _torch_private.is_fsdp_parameter(param):
        return (
            "is a DTensor or an FSDP parameter, which is sharded already. Use the plain optimizer"
        )
    if param.is_meta:
        return (
            "is on the meta device. Give it real memory first, as with model.to_empty(device=...)"
        )
    if param.layout != torch.strided:
        return f"is sparse ({param.layout}). Use a dense tensor, or a plain optimizer for it"
    if param.requires_grad and type(param).__torch_dispatch__ is not _PLAIN_DISPATCH:
        return (
            f"is a {type(param).__name__}, which has no plain memory. Use a plain optimizer for it"
        )
    return None


def _span(param: Tensor) -> tuple[int, int]:
    """Addresses that the tensor surely covers; one with gaps may interleave with another."""
    is_dense = param.permute(memory_order(param)).is_contiguous()
    return param.data_ptr(), param.data_ptr() + (param.nbytes if is_dense else 1)


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from the slowest to the fastest in memory."""
    dims = range(tensor.dim())
    if tensor.is_contiguous():
        return tuple(dims)
    strides = tensor.stride()
    return tuple(sorted(dims, key=lambda dim: -strides[dim]))
