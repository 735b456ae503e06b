"""Every use of a private torch name in the core, so that a torch upgrade has one place to break."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils import _foreach_utils, _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Subclass = TypeVar("_Subclass", bound=Tensor)

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
# What a pickled torch.layout calls.
LAYOUT_BY_NAME: Any = torch.serialization._get_layout
# Each maps handle ids to hooks.
_OPTIMIZER_HOOKS = (
    "_optimizer_step_pre_hooks",
    "_optimizer_step_post_hooks",
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)


def storageless_tensor(
    cls: type[_Subclass], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> _Subclass:
    make: Any = Tensor._make_wrapper_subclass
    return cast(_Subclass, make(cls, shape, dtype=dtype, device=device))


def allow_foreach(cls: type[Tensor]) -> None:
    """Stock clipping then dispatches once for a list of `cls`, not once a tensor."""
    _foreach_utils._foreach_supported_types.append(cls)


def operator_name(operator: Any) -> str:
    return str(operator._schema.name).partition("::")[2]


def backward_id() -> int:
    """Tells backward passes apart, nested ones included; -1 outside any."""
    return int(torch._C._current_graph_task_id())


def is_accumulating_gradient() -> bool:
    node = torch._C._current_autograd_node()
    return node is not None and node.name() == "torch::autograd::AccumulateGrad"


def after_outermost_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, run `callback` when the outermost one ends.

    Only autograd holds `callback`, so it is freed uncalled if the pass raises.
    """

    def finished() -> None:
        # Under reentrant checkpointing the outer pass is still inside one of its nodes.
        outer_node = torch._C._current_autograd_node()
        if outer_node is None:
            callback()
            return
        waiting = [callback]

        def hand_over(*_: object) -> None:
            if waiting:  # a retained graph runs the hook again
                after_outermost_backward(waiting.pop())

        outer_node.register_hook(hand_over)

    torch.autograd.Variable._execution_engine.queue_callback(finished)


def never_compiled(function: _Function) -> _Function:
    """As `torch.compiler.disable`, without importing the compiler until the first call."""
    return cast(_Function, torch._disable_dynamo(function))  # type: ignore[attr-defined]


def foreach_norm(tensors: list[Tensor], order: float, dtype: torch.dtype) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, order, dtype=dtype))


def foreach_mul_(tensors: list[Tensor], factor: float | Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, tree)


def is_fsdp_parameter(param: Tensor) -> bool:
    return bool(getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False))


def group_store(group: dist.ProcessGroup) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    options = getattr(group._get_backend(device), "options", None)
    return cast(timedelta, getattr(options, "_timeout", None) or dist.default_pg_timeout)


def optimizer_hooks(optimizer: Optimizer, kind: str) -> list[Callable[..., Any]]:
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


def move_optimizer_hooks(source: Optimizer, target: Optimizer) -> None:
    """The dictionaries themselves move, so that the user's handles still remove their hooks."""
    for name in _OPTIMIZER_HOOKS:
        hooks = getattr(source, name)
        setattr(target, name, hooks)
        setattr(source, name, type(hooks)())


def bare_copy(optimizer: Optimizer) -> Optimizer:
    """A shallow copy with no hooks, and none of the methods patched onto the instance."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer))
    for name in ("step", "zero_grad", "__getstate__"):
        vars(twin).pop(name, None)
    for name in _OPTIMIZER_HOOKS:
        setattr(twin, name, type(getattr(optimizer, name))())
    return twin


def mark_stepped(optimizer: Optimizer) -> None:
    """What schedulers look at before they warn of the call order."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def is_first_joinable(joinable: Any) -> bool:
    return bool(joinable._join_config.is_first_joinable)


def is_join_enabled(joinable: Any) -> bool:
    return bool(joinable._join_config.enable)


def tensor_version(tensor: Tensor) -> int:
    return int(tensor._version)


def check_and_unscale_(tensors: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found_inf, inverse_scale)


def averaged_parameters(ddp: torch.nn.parallel.DistributedDataParallel) -> list[Tensor]:
    return list(getattr(ddp, "_module_parameters", ()))


def disable_step(optimizer: Optimizer, replacement: Callable[..., Any]) -> None:
    """Schedulers warn unless `step` bears the mark that they put on it."""
    replacement._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    vars(optimizer)["step"] = replacement


def foreach_zero_(tensors: list[Tensor]) -> None:
    torch._foreach_zero_(tensors)


def foreach_copy_(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)
