"""Keeps Hugging Face's saving and loading from gathering a sharded model on every rank.

Its code calls `state_dict()` freely, often only for the names.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.trainer import _is_peft_model  # type: ignore[attr-defined]
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from shardwise.integration import is_sharded

from .._split_models import first_dtensor, is_dtensor
from ._patching import replaced


def are_sharded(model: nn.Module) -> bool:
    return any(is_sharded(param) for param in model.parameters())


def has_adapters(model: Any) -> bool:
    is_wrapped = _is_peft_model(model)  # type: ignore[no-untyped-call]
    return bool(is_wrapped or getattr(model, "_hf_peft_config_loaded", False))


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
        if isinstance(value, Tensor) and value.requires_grad and not is_dtensor(value):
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


def gathered(model: nn.Module, writes: bool) -> dict[str, Any]:
    """Collective. The state dict with no DTensors, on the ranks that write. Ties are kept."""
    wholes: dict[int, Tensor] = {}
    state = model.state_dict(keep_vars=True)
    for value in filter(is_dtensor, {id(value): value for value in state.values()}.values()):
        whole = value.detach().full_tensor()
        if writes:
            wholes[id(value)] = whole.cpu().contiguous()
    if not writes:
        return {}
    return {name: wholes.get(id(state[name]), own) for name, own in model.state_dict().items()}


@contextmanager
def loading(model: nn.Module, folder: str) -> Iterator[None]:
    """Collective. While `Trainer` loads that folder, gather nothing and cut what is split."""
    saved, is_split = _names_in(folder), first_dtensor(model) is not None
    is_renamed = _is_renamed(model, saved)
    if not (is_split or is_renamed or are_sharded(model)):
        yield
        return
    merged: dict[str, Tensor] = {}

    def collect(state: dict[str, Tensor], strict: bool = False) -> Any:
        merged.update(state)
        return SimpleNamespace(missing_keys=[], unexpected_keys=[])

    methods: dict[str, Any] = {"state_dict": partial(model.state_dict, keep_vars=True)}
    # Each rank takes a split checkpoint's files in an order of its own, but writes to sharded
    # weights need one order. The files are mapped, so holding them all costs no memory.
    if is_renamed or (saved and not Path(folder, SAFE_WEIGHTS_NAME).is_file()):
        methods["load_state_dict"] = collect
    elif is_split and not has_adapters(model):  # peft cuts its own
        methods["load_state_dict"] = partial(_load, model, model.load_state_dict)
    with replaced(model, **methods):
        yield
    if merged:
        state = _converted(model, folder) if is_renamed else merged
        _load(model, model.load_state_dict, state)


def _load(model: nn.Module, load: Any, state: dict[str, Tensor], strict: bool = False) -> Any:
    """Copy this rank's part into each DTensor, one at a time, and leave the rest to `load`."""
    state = dict(state)
    for name, own in model.state_dict(keep_vars=True).items():
        if is_dtensor(own) and name in state and state[name].shape == own.shape:
            from torch.distributed.tensor import distribute_tensor

            with torch.no_grad():
                mesh, placements = own.device_mesh, own.placements
                own.copy_(distribute_tensor(state[name], mesh, placements, src_data_rank=None))
            state[name] = own
    return load(state, strict)


def _names_in(folder: str) -> set[str]:
    index, single = Path(folder, SAFE_WEIGHTS_INDEX_NAME), Path(folder, SAFE_WEIGHTS_NAME)
    if single.is_file():
        with safe_open(single, "pt") as file:
            return set(file.keys())
    return set(json.loads(index.read_text())["weight_map"]) if index.is_file() else set()


def _is_renamed(model: nn.Module, saved: set[str]) -> bool:
    """Whether `save_pretrained` wrote the hub's format, such as a tensor for each expert.

    `Trainer` would skip those weights with a warning.
    """
    if not isinstance(model, PreTrainedModel) or getattr(model, "hf_quantizer", None) is not None:
        return False
    foreign = saved - model.state_dict(keep_vars=True).keys()
    return bool(foreign and dict(model.named_parameters()).keys() - saved)


def _converted(model: Any, folder: str) -> dict[str, Tensor]:
    """The weights under the model's own names. Those that are converted take host memory."""
    plain, report = type(model).from_pretrained(folder, dtype=model.dtype, output_loading_info=True)
    state = plain.state_dict()
    return {name: value for name, value in state.items() if name not in report["missing_keys"]}
