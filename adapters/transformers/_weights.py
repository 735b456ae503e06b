"""Keeps Hugging Face's saving and loading from gathering a stage-3 model on every rank.

Its code calls `state_dict()` freely, often only for the names.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer import _is_peft_model  # type: ignore[attr-defined]
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from shardwise.integration import is_sharded


def are_sharded(model: nn.Module) -> bool:
    return any(is_sharded(param) for param in model.parameters())


def saves_adapters(model: Any) -> bool:
    is_wrapped = _is_peft_model(model)  # type: ignore[no-untyped-call]
    return bool(is_wrapped or getattr(model, "_hf_peft_config_loaded", False)) and are_sharded(
        model
    )


def outline(model: nn.Module) -> dict[str, Any]:
    """The state dict, with a meta tensor for each sharded weight."""
    state = model.state_dict(keep_vars=True)
    for name, value in state.items():
        if is_sharded(value):
            state[name] = torch.empty(value.shape, dtype=value.dtype, device="meta")
        elif isinstance(value, Tensor):
            state[name] = value.detach()
    return state


def with_trained_gathered(model: nn.Module) -> dict[str, Any]:
    """The state dict for peft to pick from. A frozen weight is gathered only if peft uses it."""
    state = model.state_dict(keep_vars=True)
    for name, value in state.items():
        if isinstance(value, Tensor) and value.requires_grad:
            state[name] = value.detach().cpu()
    return state


class Receiver:
    """A model's stand-in for safetensors' `load_model`, whose `state_dict()` gathers nothing.

    `load_model` reads the state dict only to find the names that are tied.
    """

    def __init__(self, model: nn.Module) -> None:
        self._receiving, self.load_state_dict = model, model.load_state_dict

    def state_dict(self) -> dict[str, Any]:
        tokens = {param: torch.empty(1) for param in self._receiving.parameters()}
        state = self._receiving.state_dict(keep_vars=True)
        return {name: tokens[v] if is_sharded(v) else v for name, v in state.items()}


@contextmanager
def loading(model: nn.Module, folder: str) -> Iterator[None]:
    """Collective. While `Trainer` loads that folder, make `state_dict()` gather nothing."""
    if not are_sharded(model):
        yield
        return
    merged: dict[str, Tensor] = {}
    methods: dict[str, Any] = {"state_dict": partial(model.state_dict, keep_vars=True)}
    index, single = Path(folder, SAFE_WEIGHTS_INDEX_NAME), Path(folder, SAFE_WEIGHTS_NAME)
    if index.is_file() and not single.is_file():
        # Each rank takes a split checkpoint's files in an order of its own, but writes to sharded
        # weights need one order. The files are mapped, so holding them all costs no memory.
        methods["load_state_dict"] = lambda state, strict: merged.update(state)
    own = {name: vars(model)[name] for name in methods if name in vars(model)}
    vars(model).update(methods)
    try:
        yield
    finally:
        for name in methods:
            del vars(model)[name]
        vars(model).update(own)
    if merged:
        model.load_state_dict(merged, strict=False)
