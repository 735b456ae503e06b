"""Stands in for `deepspeed.accelerator`: a GPU if there is one, or else the CPU."""

import os
from typing import Any

import torch

__all__ = ["get_accelerator"]


class _Accelerator:
    """One kind of device, under DeepSpeed's method names.

    Any other member, such as `synchronize`, is that of `torch.cuda` or `torch.cpu`.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def device_name(self, device_index: int | None = None) -> str:
        if device_index is None or self._kind == "cpu":
            return self._kind
        return f"{self._kind}:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(torch.cuda.current_device() if self._kind == "cuda" else None)

    def communication_backend_name(self) -> str:
        return "nccl" if self._kind == "cuda" and torch.distributed.is_nccl_available() else "gloo"

    def is_bf16_supported(self) -> bool:
        return self._kind == "cpu" or torch.cuda.is_bf16_supported()

    def is_fp16_supported(self) -> bool:
        return True

    def manual_seed(self, seed: int) -> None:
        (torch.cuda if self._kind == "cuda" else torch).manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        (torch.cuda.manual_seed_all if self._kind == "cuda" else torch.manual_seed)(seed)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.get_device_module(self._kind), name)


def get_accelerator() -> _Accelerator:
    """The accelerator in use. As in DeepSpeed, DS_ACCELERATOR overrides the choice."""
    kind = os.environ.get("DS_ACCELERATOR") or ("cuda" if torch.cuda.is_available() else "cpu")
    if kind not in ("cuda", "cpu"):
        raise ValueError(f"DS_ACCELERATOR must be 'cuda' or 'cpu', but is {kind!r}.")
    return _Accelerator(kind)
