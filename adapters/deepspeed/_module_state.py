"""Loading a model from the dict that DeepSpeed keeps in a `*_model_states.pt` file."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from shardwise import CheckpointError

from ._arguments import check, check_flags, listed


def check_load_fn(custom_load_fn: object) -> None:
    is_valid = custom_load_fn is None or callable(custom_load_fn)
    check(is_valid, "custom_load_fn", custom_load_fn, "a function of src and dst, or None")


def load(
    module: nn.Module,
    checkpoint: Mapping[str, Any],
    strict: bool,
    custom_load_fn: Callable[..., Any] | None,
    allowed_missing_keys: Iterable[str] | None,
) -> None:
    is_wrapped = isinstance(checkpoint, Mapping) and "module" in checkpoint
    check(is_wrapped, "checkpoint", checkpoint, "a dict like {'module': state_dict}")
    check_flags(strict=strict)
    check_load_fn(custom_load_fn)
    allowed = listed("allowed_missing_keys", allowed_missing_keys or (), str)
    state, frozen = checkpoint["module"], checkpoint.get("frozen_param_fragments") or {}
    params = dict(module.named_parameters())
    if custom_load_fn is not None:
        _require_full(frozen, params)
        custom_load_fn(src=state, dst=module)
    else:
        check(isinstance(state, Mapping), "checkpoint['module']", state, "a state dict")
        _require_full({**state, **frozen}, params)
        missing, unexpected = module.load_state_dict(state, strict=False)
        missing = [name for name in missing if name not in allowed]
        if strict and (missing or unexpected):
            raise CheckpointError(
                f"The state dict does not fit the model. Missing: {missing}. Unexpected: "
                f"{unexpected}. To load the rest, pass strict=False."
            )
    with torch.no_grad():
        for name, param in params.items():
            if name in frozen and not param.requires_grad:
                param.copy_(frozen[name])


def _require_full(state: Mapping[str, Any], params: Mapping[str, nn.Parameter]) -> None:
    """Refuse one rank's file of DeepSpeed's stage 3, whose weights are empty or flat shards."""
    for name, param in params.items():
        value = state.get(name)
        if isinstance(value, torch.Tensor) and value.dim() == 1 and value.shape != param.shape:
            raise CheckpointError(
                f"{name!r} has shape {list(value.shape)} in the checkpoint, and "
                f"{list(param.shape)} in the model. If DeepSpeed saved it at stage 3, pass its "
                "folder to load_checkpoint, with load_module_only=True."
            )
