"""What FSDP's and DeepSpeed's keywords ask to be done to the model itself."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from ..deepspeed.runtime.activation_checkpointing.checkpointing import checkpoint
from ._dtensors import made_whole
from ._weights import live_entries


def checkpoint_activations(model: nn.Module, policy: Any) -> None:
    """Recompute the modules that an FSDP policy selects.

    They are changed in place, since torch's wrapper would rename their parameters.
    """
    if any(isinstance(each, checkpoint_wrapper.CheckpointWrapper) for each in model.modules()):
        return  # as Lightning leaves a model that has made its own choice

    def recompute(module: nn.Module) -> nn.Module:
        if module is not model and getattr(module.forward, "func", None) is not checkpoint:
            vars(module)["forward"] = partial(checkpoint, module.forward)
        return module

    if isinstance(policy, type | set | frozenset | list | tuple):
        policy = ModuleWrapPolicy([policy] if isinstance(policy, type) else policy)
    checkpoint_wrapper.apply_activation_checkpointing(model, recompute, auto_wrap_policy=policy)


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def meta_if(empty_init: bool | None) -> AbstractContextManager[Any]:
    return torch.device("meta") if empty_init else nullcontext()


def on_meta_device(model: nn.Module) -> list[nn.Module]:
    """The modules that have a tensor of their own on the meta device, parents first."""
    return [each for each in model.modules() if any(t.is_meta for t in _own_tensors(each))]


def give_memory(tensors: Iterable[Tensor], device: torch.device) -> None:
    """As `to_empty` for those on the meta device, but each stays the same object, with its ties."""
    for tensor in tensors:
        if tensor.is_meta:
            # So that whatever nothing fills shows in the first loss.
            fill = torch.nan if tensor.is_floating_point() else 0
            new = torch.full_like(tensor, fill, device=device)
            if isinstance(tensor, nn.Parameter):
                new = nn.Parameter(new, tensor.requires_grad)
            vars(new).update(vars(tensor))
            torch.utils.swap_tensors(tensor, new)


@torch.no_grad()
def initialise(modules: list[nn.Module], param_init_fn: Callable[[nn.Module], None] | None) -> None:
    """Fill modules that came from the meta device, as FSDP does."""
    for module in modules:
        if param_init_fn is not None:
            # FSDP's functions begin with `to_empty`, which would cut ties and unshard weights.
            vars(module)["to_empty"] = lambda *_, module=module, **__: module
            try:
                with made_whole(module):
                    param_init_fn(module)
            finally:
                del vars(module)["to_empty"]
        elif callable(reset := getattr(module, "reset_parameters", None)):
            with made_whole(module):
                reset()
        else:
            raise TypeError(
                f"A {type(module).__name__} has tensors on the meta device, and no "
                "reset_parameters() to fill them. Add that method, or pass param_init_fn=."
            )


def drop_frozen(entries: dict[str, Any], model: nn.Module) -> None:
    """Remove the frozen parameters from the model's state dict."""
    for key, value in live_entries(model).items():
        if isinstance(value, nn.Parameter) and not value.requires_grad:
            entries.pop(key, None)
