"""What peft, trl and scripts read of DeepSpeed's stage 3, on parameters and on the optimizer."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from shardwise.integration import add_tensor_attribute, is_sharded

from .runtime.zero.partition_parameters import ZeroParamStatus

# Each module that has been described, with its lease on `Tensor.ds_status`.
_leases: "weakref.WeakKeyDictionary[nn.Module, Any]" = weakref.WeakKeyDictionary()


def describe(module: nn.Module, params: Iterable[nn.Parameter]) -> None:
    """Give a module's parameters DeepSpeed's `ds_status`, `ds_shape` and `ds_numel`.

    They get no `ds_id`: code that finds none takes its path for plain parameters, which is right
    here.
    """
    # On the class, since trl also asks it of the plain tensor that backward has for a weight.
    _leases[module] = add_tensor_attribute("ds_status", ZeroParamStatus.AVAILABLE)
    for param in params:
        vars(param).update(ds_shape=param.shape, ds_numel=param.numel())


def forget(model: nn.Module) -> None:
    """End a model's use of `Tensor.ds_status`, unless some of its weights are still sharded."""
    if not any(map(is_sharded, model.parameters())):
        for module in model.modules():
            if lease := _leases.pop(module, None):
                lease.close()


class NoHooks:
    """An empty stand-in for the hooks that trl removes before it generates. Ours may stay."""

    forward_hooks = backward_hooks = ()

    @property
    def module(self) -> "NoHooks":
        return self

    def named_parameters(self, recurse: bool = True) -> tuple[()]:
        return ()

    def ds_external_parameters(self) -> tuple[()]:
        return ()

    def setup_zero_stage3_hooks(self) -> None:
        pass

    def _register_deepspeed_module(self, module: object) -> None:
        pass
