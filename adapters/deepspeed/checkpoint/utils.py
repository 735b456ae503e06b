"""Stands in for `deepspeed.checkpoint.utils`."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

__all__ = ["clone_tensors_for_torch_save"]


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """`item`, with a copy on `device` for each tensor in it. Tied tensors share theirs."""
    copies: dict[tuple[Any, ...], Tensor] = {}

    def clone(tensor: Tensor) -> Tensor:
        key = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if key not in copies or not tensor.data_ptr():  # a subclass may have no address
            copies[key] = tensor.detach().to(device, copy=True)
        return copies[key]

    return tree_map_only(Tensor, clone, item)
