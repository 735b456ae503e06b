"""Recognises models whose weights something else has split between the ranks."""

import sys
from typing import Any

from torch import nn


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_under_fsdp(model: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = () if fsdp is None else (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)
    return any(isinstance(module, kinds) for module in model.modules())


def first_dtensor(model: nn.Module) -> str | None:
    """The name of the first parameter that is a DTensor."""
    return next((name for name, param in model.named_parameters() if is_dtensor(param)), None)


def loaded_on_mesh(model: nn.Module) -> Any:
    """The module that `from_pretrained` returned, if that gave it a mesh. peft may wrap it."""
    return next((m for m in model.modules() if vars(m).get("_mesh_manager") is not None), None)


def has_unmarked_pieces(model: nn.Module) -> bool:
    """Whether an older transformers has split it, which may leave each piece a plain tensor."""
    return loaded_on_mesh(model) is None and any(
        (own.get("_tp_size") or 1) > 1
        or (own.get("_hf_device_mesh") is not None and own["_hf_device_mesh"].size() > 1)
        for own in map(vars, model.modules())
    )


def how_it_is_split(model: nn.Module) -> str | None:
    """The start of an error's first sentence, or None if every rank has the whole model."""
    if is_under_fsdp(model):
        return "The model is wrapped in FSDP"
    if name := first_dtensor(model):
        return f"{name} is a DTensor, as under tensor or expert parallelism"
    if loaded_on_mesh(model) is not None or has_unmarked_pieces(model):
        return "from_pretrained has split the model between the ranks"
    return None
