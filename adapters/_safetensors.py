"""Writing a state dict as a .safetensors file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardwise.integration import require


def write_safetensors(weights: Mapping[str, Any], file: Path) -> None:
    separate, seen = {}, set()
    for name, value in weights.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise ValueError(f"safetensors holds only dense tensors, not {name!r}. Export to .pt.")
        # safetensors refuses shared memory, and a strict load needs every tied name.
        storage = value.untyped_storage().data_ptr()
        separate[name] = (value.clone() if storage in seen else value).contiguous()
        seen.add(storage)
    safetensors = require("safetensors.torch", purpose="Writing .safetensors")
    safetensors.save_file(separate, file, metadata={"format": "pt"})
