"""Which parameters can be sharded."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from shardwise._params.weights.parameter import is_sharded
from shardwise._utils import is_wrapper, torch_private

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
    for first, second in overlaps(params):
        raise ValueError(
            f"Cannot shard {labels[first]} and {labels[second]}: they overlap in memory, and "
            "sharding would untie them. Tie weights by using one Parameter in both places, and "
            "list it once."
        )


def overlaps(params: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """The places of tensors that surely share memory. One with gaps may interleave with another."""
    reach, holder = 0, 0
    whole = ((n, p) for n, p in enumerate(params) if not is_sharded(p) and p.numel())
    for start, place in sorted((p.data_ptr(), n) for n, p in whole if torch_private.has_storage(p)):
        if start < reach:
            yield holder, place
        length = params[place].nbytes if is_dense(params[place]) else 1
        reach, holder = max((reach, holder), (start + length, place))


def _obstacle(param: Tensor) -> str | None:
    if nn.parameter.is_lazy(param):
        return "is not initialised yet. Run one forward pass before you build the optimizer"
    if is_distributed(param):
        return (
            "is a DTensor or an FSDP parameter, which is sharded already. Use the plain optimizer"
        )
    if param.is_meta:
        return (
            "is on the meta device. Give it real memory first, as with model.to_empty(device=...), "
            "or pass stage=3 and module=model"
        )
    if param.layout != torch.strided:
        return f"is sparse ({param.layout}). Use a dense tensor, or a plain optimizer for it"
    if param.requires_grad and type(param).__torch_dispatch__ is not _PLAIN_DISPATCH:
        return (
            f"is a {type(param).__name__}, which has no plain memory. Use a plain optimizer for it"
        )
    return None


def is_distributed(tensor: Tensor) -> bool:
    """Whether torch itself shards it, or keeps it equal on the ranks."""
    return type(tensor).__name__ == "DTensor" or torch_private.is_fsdp_parameter(tensor)


def can_be_copied(tensor: Tensor) -> bool:
    """Whether it is whole on this rank, in memory that can be sent as it is."""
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
            and not (is_sharded(tensor) or type(tensor).__name__ == "DTensor")
        )


def is_dense(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    layout = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")  # reads no values
    return layout.permute(memory_order(tensor)).is_contiguous()


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from the slowest to the fastest in memory."""
    dims = range(tensor.dim())
    if tensor.is_contiguous():
        return tuple(dims)
    strides = tensor.stride()
    return tuple(sorted(dims, key=lambda dim: -strides[dim]))
