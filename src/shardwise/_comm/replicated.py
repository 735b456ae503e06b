"""Collectives on tensors that every rank holds in full: averages and broadcasts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.sync import gather_objects
from shardwise._comm.transport import FlatView
from shardwise._utils.devices import on_device
from shardwise._utils.subclasses import plain_parts

# Large enough to hide a collective's latency, and small beside any model worth sharding.
_BROADCAST_BYTES = 4 << 20
# The size of DDP's buckets.
_AVERAGE_BYTES = 25 << 20


@torch.no_grad()
def average_tensors_(group: Group, tensors: Sequence[Tensor], ranks: int) -> None:
    """Replace each tensor by its sum over the group, divided by `ranks`. Collective.

    The sums have at least 32 bits.
    """
    by_kind: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in (tensor for tensor in tensors if tensor.numel()):
        by_kind.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    for (device, dtype), alike in by_kind.items():
        packed = [tensor.contiguous() for tensor in alike]
        flat = FlatView.of([each.view(-1) for each in packed])
        flat.dtype = torch.promote_types(dtype, torch.float32)
        total, width = flat.starts[-1], _AVERAGE_BYTES // flat.dtype.itemsize
        with on_device(device):
            for start in range(0, total, width):
                summed = group.all_reduce_(flat.copy(start, min(start + width, total)), "sum")
                flat.write((start, summed.div_(ranks)))
        for tensor, averaged in zip(alike, packed, strict=True):
            if averaged is not tensor:
                tensor.copy_(averaged)


@torch.no_grad()
def average_sparse(group: Group, own: Tensor | None, like: Tensor, ranks: int) -> Tensor:
    """Return the sum of a sparse gradient over the group, divided by `ranks`. Collective.

    Only the rows that some rank has are sent. It waits for the device.
    """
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
    """All-gather the first `counts[rank]` rows of each rank's tensor."""
    if not padded.numel():
        return padded.new_empty((sum(counts), *padded.shape[1:]))
    channel = group.blocking_channel(padded.device, group.size * padded.nbytes)
    staged = padded if padded.device.type == channel.device.type else padded.to(channel.device)
    everyone = staged.new_empty((group.size, *padded.shape))
    with on_device(staged.device):
        channel.all_gather(everyone.view(-1), staged.view(-1))(None)
    rows = [theirs[:count] for theirs, count in zip(everyone, counts, strict=True)]
    return torch.cat(rows).to(padded.device)


def broadcast_tensors(group: Group, tensors: Sequence[Tensor], source: int) -> None:
    """Broadcast tensors in place, each from its own device. Collective.

    Autograd's version counters do not move.
    """
    tensors = [_without_repeats(part) for tensor in tensors for part in plain_parts(tensor)]
    for device in dict.fromkeys(tensor.device for tensor in tensors):
        local = [tensor for tensor in tensors if tensor.device == device]
        broadcast_bytes(group, local, sum(tensor.nbytes for tensor in local), source, device)


def _without_repeats(tensor: Tensor) -> Tensor:
    """Return the part that an expanded tensor repeats, since only that can be written to."""
    if all(tensor.stride()):
        return tensor
    return tensor.data[tuple(slice(None if stride else 1) for stride in tensor.stride())]


@torch.no_grad()
def broadcast_bytes(
    group: Group,
    tensors: Sequence[Tensor],
    total: int,
    source: int,
    through: torch.device,
    buffer_bytes: int = _BROADCAST_BYTES,
) -> None:
    """Broadcast tensors through one buffer of bounded size. Collective.

    A rank's `tensors` share a device and hold `total` bytes. A rank that wants none passes none.
    """
    if group.size == 1 or total == 0:
        return
    channel = group.blocking_channel(through, total)
    device = through if through.type == channel.device.type else channel.device
    packed = [tensor.data.contiguous() for tensor in tensors]
    # as_strided, because a contiguous tensor of one element may have any stride.
    parts = [each.as_strided((each.numel(),), (1,)).view(torch.uint8) for each in packed]
    flat = FlatView.of(parts) if parts else None
    buffer = torch.empty(min(total, buffer_bytes), dtype=torch.uint8, device=device)
    for start in range(0, total, len(buffer)):
        stop = min(start + len(buffer), total)
        in_place = flat.view(start, stop) if flat and flat.device == device else None
        data = buffer[: stop - start] if in_place is None else in_place
        if flat and in_place is None and group.rank == source:
            flat.copy(start, stop, data)
        with on_device(device):
            channel.broadcast({source: data})(None)
        if flat and in_place is None and group.rank != source:
            flat.write((start, data))
    for tensor, received in zip(tensors, packed, strict=True):
        if group.rank != source and not tensor.is_contiguous():
            tensor.data.copy_(received)
