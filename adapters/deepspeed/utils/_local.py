"""The `safe_*_local_*` functions of stage 3.

A rank's local part is what it would hold in DeepSpeed: its equal slice of the flattened tensor,
padded with zeros. Our shards are cut otherwise, so these functions go through the full tensor, and
every rank must call a setter.
"""

import torch
from torch import Tensor

from shardwise.integration import Ranks

from .._optimizer import owner_of
from . import _full


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    return _part(param, _full.safe_get_full_fp32_param(param))


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    return _part(param, _full.safe_get_full_grad(param))


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return _part(param, _full.safe_get_full_optimizer_state(param, optim_state_key))


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    _full.safe_set_full_fp32_param(param, _whole(param, value))


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    _full.safe_set_full_grad(param, _whole(param, value))


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _full.safe_set_full_optimizer_state(param, _whole(param, value), optim_state_key)


def _ranks(param: Tensor) -> Ranks:
    optimizer = _full.required_owner(param)
    if optimizer.stage != 3:
        raise ValueError("The safe_*_local_* functions need stage 3. Use safe_*_full_* instead.")
    return Ranks("safe_set_local_*", optimizer.process_group, param.device)


def _part(param: Tensor, whole: Tensor | None) -> Tensor | None:
    if owner_of(param) is None:
        return None
    ranks = _ranks(param)
    if whole is None:
        return None
    padded = torch.nn.functional.pad(whole.reshape(-1), (0, -whole.numel() % ranks.size))
    return padded.tensor_split(ranks.size)[ranks.rank].clone()


def _whole(param: Tensor, part: Tensor) -> Tensor:
    ranks = _ranks(param).rendezvous()
    parts = ranks.gather(part.detach().to("cpu", copy=True).reshape(-1))
    length, lengths = -(-param.numel() // ranks.size), [len(each) for each in parts]
    if set(lengths) != {length}:
        raise ValueError(
            f"Each rank's part of a parameter of shape {list(param.shape)} has {length} elements, "
            f"but the ranks passed {lengths}."
        )
    return torch.cat(parts)[: param.numel()].view(param.shape).to(param.device)
