"""Stands in for `deepspeed.zero`."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

import shardwise

from ._zero_init import DeepSpeedTensorOverride, Init
from .runtime.zero.partition_parameters import ZeroParamStatus

__all__ = [
    "DeepSpeedTensorOverride",
    "GatheredParameters",
    "Init",
    "ZeroParamStatus",
    "register_external_parameter",
]


class GatheredParameters(AbstractContextManager[None]):
    """Keeps stage 3's parameters unsharded, and ignores all other tensors.

    With `modifier_rank` every rank must enter it, and all leave with that rank's values.
    """

    def __init__(
        self,
        params: Any,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        is_many = isinstance(params, Iterable) and not isinstance(params, Tensor)
        self._given: list[Tensor] = []
        if enabled:
            given = params if is_many else [params]
            self._given = [each for each in given if isinstance(each, Tensor)]
        self._source = modifier_rank
        self._entered: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        self._entered.append(shardwise.full_parameters(self._given, source=self._source))
        self._entered[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Only checks its argument: a parameter is gathered wherever it is used."""
    if not isinstance(parameter, nn.Parameter):
        raise RuntimeError(
            f"parameter must be a torch.nn.Parameter, not {type(parameter).__name__}."
        )
