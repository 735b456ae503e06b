"""Casting the model and its inputs, as the config asks."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ._config import Settings

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def cast_model(model: nn.Module, settings: Settings) -> None:
    """Cast the model to the config's dtype. Buffers change only if "data_types" says so."""
    if settings.dtype is None:
        return
    cast_parameters(model, set(model.parameters()), settings.dtype, settings)
    is_kept = _kept_in_fp32(model, settings.dtype, settings)
    for name, buffer in model.named_buffers():
        dtype = torch.float32 if is_kept(name) else settings["data_types.buffer_dtype"]
        if dtype is not None and buffer.dtype in _CASTABLE:
            buffer.data = buffer.data.to(dtype)


def cast_parameters(
    model: nn.Module, among: set[nn.Parameter], dtype: torch.dtype, settings: Settings
) -> None:
    """Cast the parameters in `among`, except those that are to stay in fp32.

    As in DeepSpeed, a parameter stays in fp32 only at stage 3, and only if it is not offloaded.
    """
    may_keep = settings.stage == 3 and not settings.options()["offload_parameters"]
    is_kept = _kept_in_fp32(model, dtype, settings)
    names = model.named_parameters(remove_duplicate=False)
    kept = {param for name, param in names if may_keep and is_kept(name)}
    for param in model.parameters():
        # bitsandbytes may pack 4-bit weights into a float type.
        if param in among and param.dtype in _CASTABLE and not hasattr(param, "quant_state"):
            param.grad = None
            if param.dtype != (wanted := torch.float32 if param in kept else dtype):
                param.data = param.data.to(wanted)


def _kept_in_fp32(
    model: nn.Module, dtype: torch.dtype, settings: Settings
) -> Callable[[str], bool]:
    patterns = [pattern.replace("*", ".*") for pattern in _fp32_patterns(model, dtype, settings)]
    return lambda name: any(re.search(pattern, name) for pattern in patterns)


def _fp32_patterns(model: nn.Module, dtype: torch.dtype, settings: Settings) -> Iterator[str]:
    """Patterns of what stays in fp32: the config's, or else a Hugging Face model's own."""
    if settings["data_types.keep_in_fp32_modules"] is not None:
        yield from settings["data_types.keep_in_fp32_modules"]
        return
    for prefix, module in model.named_modules():
        names = list(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
        if dtype == torch.float16:
            names += getattr(module, "_keep_in_fp32_modules", None) or ()
        yield from (rf"^{re.escape(prefix)}\.*{name}" if prefix else name for name in names)


def autocast_dtype(settings: Settings, device: torch.device) -> torch.dtype | None:
    if not settings["torch_autocast.enabled"]:
        return None
    dtype: torch.dtype = settings["torch_autocast.dtype"] or torch.get_autocast_dtype(device.type)
    return dtype


def autocast(dtype: torch.dtype | None, device: torch.device) -> AbstractContextManager[Any]:
    if dtype is not None:
        return torch.autocast(device.type, dtype)
    if device.type == "cuda" and torch.is_autocast_enabled("cuda"):
        warnings.warn(
            "As in DeepSpeed, the script's own torch.autocast is off inside the engine. To use "
            'it, set "torch_autocast": {"enabled": true} in the config.',
            stacklevel=2,
        )
        return torch.autocast("cuda", enabled=False)
    return nullcontext()


def to_half(inputs: Any) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.half() if tensor.is_floating_point() else tensor

    return tree_map_only(Tensor, cast, inputs)
