"""Stands in for what transformers and trl use of `deepspeed.runtime.zero.partition_parameters`."""

from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from ...accelerator import get_accelerator as get_accelerator

__all__ = ["ZeroParamStatus"]

_orig_torch_arange = torch.arange


class ZeroParamStatus(Enum):
    """The values of a parameter's `ds_status`, which here is always AVAILABLE."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def zero_wrapper_for_fp_tensor_constructor(
    fn: Callable[..., Tensor], target_fp_dtype: torch.dtype | None, target_device: Any
) -> Callable[..., Tensor]:
    """Wrap the tensor constructor `fn`, to give it a default dtype and device.

    transformers replaces this function, to keep `arange` at full precision.
    """

    def construct(*args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("device") is None:
            kwargs["device"] = target_device
        tensor = fn(*args, **kwargs)
        if target_fp_dtype and kwargs.get("dtype") is None and tensor.is_floating_point():
            tensor.data = tensor.data.to(target_fp_dtype)
        return tensor

    return construct
