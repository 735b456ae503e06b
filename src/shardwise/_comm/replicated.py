"""Averages of tensors that every rank keeps whole."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise._comm.flat import FlatView
from shardwise._comm.group import Group
from shardwise._comm.sync import gather_objects
from shardwise._utils.devices import on_device

# DDP's bucket.
_BUFFER_BYTES = 25 << 20


@torch.no_grad()
def average_tensors_(group: Group, tensors: Sequence[Tensor], ranks: int) -> None:
    """Collective. Each becomes its sum over the group, divided by `ranks`. Sums are in 32 bits."""
    by_kind: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in (tensor for tensor in tensors if tensor.numel()):
        by_kind.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    for (device, dtype), alike in by_kind.items():
        packed = [tensor.contiguous() for tensor in alike]
        flat = FlatView.of([each.view(-1) for each in packed])
        flat.dtype = torch.promote_types(dtype, torch.float32)
        total, width = flat.starts[-1], _BUFFER_BYTES // flat.dtype.itemsize
        with on_device(device):
            for start in range(0, total, width):
                summed = group.all_reduce_(flat.copy(start, min(start + width, total)), "sum")
                flat.write((start, summed.div_(ranks)))
        for tensor, averaged in zip(alike, packed, strict=True):
            if averaged is not tensor:
                tensor.copy_(averaged)


@torch.no_grad()
def average_sparse(group: Group, own: Tensor | None, like: Tensor, ranks: int) -> Tensor:
    """Collective, and waits for the device. Only the rows that some rank has travel."""
    own = None if own is None else own.detach().coalesce()
    everyone = gather_objects(group, None if own is None else tuple(own.indices().shape))
    dims, counts = max(filter(None, everyone))[0], [each[1] if each else 0 for each in everyone]
    indices = torch.zeros((max(counts), dims), dtype=torch.int64, device=like.device)
    values = torch.zeros((max(counts), *like.shape[dims:]), dtype=like.dtype, device=like.device)
    if own is not None:
        indices[: counts[group.rank]], values[: counts[group.rank]] = (
            own.indices().t(),
            own.values(),
        )
    indices, values = (_concatenated(group, each, counts) for each in (indices, values))
    wide = values.to(torch.promote_types(like.dtype, torch.float32)).div_(ranks)
    summed = torch.sparse_coo_tensor(indices.t(), wide, like.shape, check_invariants=False)
    return summed.coalesce().to(like.dtype)


def _concatenated(group: Group, padded: Tensor, counts: Sequence[int]) -> Tensor:
    """The first `counts[rank]` rows of each rank's."""
    if not padded.numel():
        return padded.new_empty((sum(counts), *padded.shape[1:]))
    channel = group.blocking_channel(padded.device)
    staged = padded if padded.device.type == channel.device.type else padded.to(channel.device)
    everyone = staged.new_empty((group.size, *padded.shape))
    with on_device(staged.device):
        channel.all_gather(everyone.view(-1), staged.view(-1))(None)
    rows = [theirs[:count] for theirs, count in zip(everyone, counts, strict=True)]
    return torch.cat(rows).to(padded.device)
