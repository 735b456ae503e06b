"""Norms of many tensors, in parts that ranks can add up."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise import _torch_private
from shardwise._transport.group import Numbers, as_real

# From this size on, a CPU's dot product is faster than its norm kernel, and far more accurate.
_DOT_FROM = 1 << 14


def check_order(order: Any) -> float:
    if not float(order) > 0:
        raise ValueError(f"norm_type must be a positive number or 'inf', not {order!r}.")
    return float(order)


def powers(tensors: Sequence[Tensor], order: float = 2.0, exact: bool = False) -> Tensor:
    """Each tensor's sum of |x| ** order, or its largest |x|. None of them may be empty.

    The tensors share a dtype. `exact` works in float64, where no square of a float32 overflows.
    """
    first = tensors[0]
    dtype = torch.promote_types(first.dtype, torch.float64 if exact else torch.float32)
    if order == 2 and first.is_cpu and first.dtype == dtype:
        large = [number for number, tensor in enumerate(tensors) if tensor.numel() >= _DOT_FROM]
        if len(large) == len(tensors):
            flats = [as_real(tensor).reshape(-1) for tensor in tensors]
            return torch.stack([flat.dot(flat) for flat in flats]).double()
        if large:
            small = sorted(set(range(len(tensors))) - set(large))
            result = torch.empty(len(tensors), dtype=torch.float64, device="cpu")
            for numbers in (large, small):
                result[numbers] = powers([tensors[number] for number in numbers])
            return result
    norms = torch.stack(_torch_private.foreach_norm(list(tensors), order, dtype)).double()
    return norms if order == math.inf else norms.pow_(order)


def root(sums: Numbers, order: float) -> Numbers:
    return sums if order == math.inf else sums ** (1 / order)


def total_norm(norms: Numbers, order: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(norms, order)) if len(norms) else 0.0


def clip_factor(max_norm: float, norm: float) -> float:
    """As `torch.nn.utils.clip_grad_norm_`: a NaN norm spreads to every gradient."""
    return 1.0 if max_norm == math.inf else float(np.minimum(max_norm / (norm + 1e-6), 1.0))
