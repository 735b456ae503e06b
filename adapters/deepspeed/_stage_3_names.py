"""What peft, trl and scripts read of DeepSpeed's stage 3, on parameters and on the optimizer."""

from collections.abc import Iterable

from torch import Tensor, nn

from .runtime.zero.partition_parameters import ZeroParamStatus


def describe(params: Iterable[nn.Parameter]) -> None:
    """Give parameters DeepSpeed's `ds_status`, `ds_shape` and `ds_numel`.

    They get no `ds_id`: code that finds none takes its path for plain parameters, which is right
    here.
    """
    # On the class, since trl also asks it of the plain tensor that backward has for a weight.
    Tensor.ds_status = ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]
    for param in params:
        vars(param).update(ds_shape=param.shape, ds_numel=param.numel())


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

    def _register_deepspeed_module(self, module: object) -> None:
        pass
