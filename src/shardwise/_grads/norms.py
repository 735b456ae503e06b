"""Norms, computed from partial norms that ranks can add up. All of it stays on the device.

A partial norm is the sum of |x| ** order over some elements; for the infinity norm, the largest
|x|.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.group import Group, named
from shardwise._comm.sync import sync_ranks
from shardwise._utils import torch_private
from shardwise._utils.devices import as_real, on_device, widest_float

# From this size on, a CPU's dot product is faster than its norm kernel, and far more accurate.
_DOT_FROM = 1 << 14


def check_order(order: Any) -> float:
    if not float(order) > 0:
        raise ValueError(f"norm_type must be a positive number or 'inf', not {order!r}.")
    return float(order)


def partial_norms(tensors: Sequence[Tensor], order: float = 2.0, exact: bool = False) -> Tensor:
    """Return each tensor's partial norm. The tensors share a dtype, and none is empty.

    `exact` works in float64, where no square of a float32 overflows.
    """
    first = tensors[0]
    wide = widest_float(first.device)
    dtype = torch.promote_types(first.dtype, wide if exact else torch.float32)
    is_large = [tensor.numel() >= _DOT_FROM for tensor in tensors] if first.is_cpu else []
    if order == 2 and first.dtype == dtype and any(is_large):
        flats = [as_real(tensor).reshape(-1) for tensor in tensors]
        return torch.stack([flat.dot(flat) for flat in flats]).to(wide)
    norms = torch.stack(torch_private.foreach_norm(list(tensors), order, dtype=dtype)).to(wide)
    return norms if order == math.inf else norms.pow_(order)


def all_reduce_norms_(own: Tensor, order: float, group: Group) -> Tensor:
    """Combine this rank's partial norms with the other ranks'. Collective."""
    if order != math.inf:
        return group.all_reduce_(own, "sum")
    # Backends differ on the maximum of a NaN.
    is_nan = own.isnan()
    both = group.all_reduce_(torch.stack([own.masked_fill(is_nan, 0), is_nan.to(own.dtype)]), "max")
    return both[0].masked_fill(both[1] > 0, math.nan)


def root(sums: Tensor, order: float) -> Tensor:
    """Turn partial norms over all elements into norms."""
    return sums if order == math.inf else sums ** (1 / order)


def total_partial_norm(tensors: Sequence[Tensor], order: float, device: torch.device) -> Tensor:
    """Return the partial norm of tensors of any dtypes and sizes, as if they were one."""
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel():
            by_dtype.setdefault(tensor.dtype, []).append(tensor)
    nothing = torch.zeros(1, dtype=widest_float(device), device=device)
    parts = torch.cat([nothing, *(partial_norms(alike, order) for alike in by_dtype.values())])
    return parts.max() if order == math.inf else parts.sum()


def combine_norms(
    norm: Tensor,
    order: float,
    process_group: dist.ProcessGroup | Group | None = None,
    replicas: int = 1,
) -> Tensor:
    """Collective. The norm of a model whose parts lie on different ranks, from each part's.

    `replicas` ranks hold each part. The host does not wait for the result.
    """
    group = Group.resolve(process_group, norm.device)
    if group.size == 1:
        return norm
    own = norm.to(widest_float(norm.device), copy=True)
    with named("Combining the gradient norms"), on_device(norm.device):
        sync_ranks(group, "a norm over several groups")
        total = all_reduce_norms_(own if order == math.inf else own**order / replicas, order, group)
    return root(total, order).to(norm.dtype)


def clip_factor(max_norm: float, norm: Tensor) -> Tensor:
    """Return the factor of `torch.nn.utils.clip_grad_norm_`. A NaN spreads to every gradient."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)
