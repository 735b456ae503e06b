"""Every use of a private torch name in the core, so that a torch upgrade has one place to break."""

import gc
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache, partial
from operator import attrgetter, itemgetter, methodcaller
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils import _foreach_utils, _python_dispatch, _pytree, checkpoint

_Function = TypeVar("_Function", bound=Callable[..., Any])

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
# Takes a subclass, a shape, any strides, and `dtype` and `device` as keywords.
storageless_tensor: Any = Tensor._make_wrapper_subclass
# What a pickled torch.layout calls.
LAYOUT_BY_NAME: Any = torch.serialization._get_layout
foreach_norm, foreach_copy_ = torch._foreach_norm, torch._foreach_copy_
foreach_mul_, foreach_zero_ = torch._foreach_mul_, torch._foreach_zero_
check_and_unscale_ = torch._amp_foreach_non_finite_check_and_unscale_
check_and_unscale_operator = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
# Joins tensors of any shapes into a flat one. Of a single contiguous tensor it gives a view.
flatten_together = vars(torch._C._nn)["flatten_dense_tensors"]
# As `torch.accelerator`'s functions, which take several times as long to check their arguments.
current_stream, set_stream = torch._C._accelerator_getStream, torch._C._accelerator_setStream
current_device = torch._C._accelerator_getDeviceIndex
set_device = torch._C._accelerator_setDeviceIndex
is_profiling = torch._C._autograd._profiler_enabled
is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
map_tensors = partial(_pytree.tree_map_only, Tensor)
map_leaves, leaves = _pytree.tree_map, _pytree.tree_leaves
without_torch_function = torch._C.DisableTorchFunctionSubclass
_without_dispatch = torch._C._DisableTorchDispatch
has_storage = torch._C._has_storage
is_unwritten = torch._C._is_cow_tensor  # type: ignore[attr-defined]
is_tracing = torch._C._is_tracing
# As `torch.utils.swap_tensors`, which refuses the weak references that an LSTM keeps.
swap_tensors = torch._C._swap_tensor_impl
negated_lazily, mark_negated = torch._neg_view, torch._C._set_neg
ignoring_negation = partial(
    torch._C._ExcludeDispatchKeyGuard, torch._C.DispatchKeySet(torch._C.DispatchKey.Negative)
)
view_base = attrgetter("_base")
may_hook_saved_tensors = vars(torch._C._autograd)["_saved_tensors_hooks_is_enabled"]
# Of a backend, its collectives on one flat tensor; of a Joinable, its place in a Join.
all_gather_flat = attrgetter("_allgather_base")
reduce_scatter_flat = attrgetter("_reduce_scatter_base")
is_first_joinable = attrgetter("_join_config.is_first_joinable")
is_join_enabled = attrgetter("_join_config.enable")
# Of a tensor, how often it has been written in place.
write_count = attrgetter("_version")
# Of a tensor, how many hold it in C++. Python counts once.
use_count: Callable[[Tensor], int] = attrgetter("_use_count")(Tensor)
group_store: Any = dist.distributed_c10d._get_process_group_store
DispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
# Removes a `torch.library.Library`'s kernels, and so brings back those that they replaced.
destroy_library = methodcaller("_destroy")
# Each maps handle ids to hooks.
_OPTIMIZER_HOOKS = (
    "_optimizer_step_pre_hooks",
    "_optimizer_step_post_hooks",
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)


def foreach_types() -> list[type]:
    """Return torch's own list of the tensor classes that its clips pass to foreach operators."""
    return cast(list[type], _foreach_utils._foreach_supported_types)


def has_foreach_support(tensor: Tensor) -> bool:
    return _foreach_utils._has_foreach_support([tensor], tensor.device)


def operator_names() -> list[str]:
    """Return the qualified name of every operator that the dispatcher knows."""
    return torch._C._dispatch_get_all_op_names()


def including_dispatch_key(key: str) -> AbstractContextManager[Any]:
    return torch._C._IncludeDispatchKeyGuard(torch._C._dispatch_key_parse(key))


def dispatch_keys_after(key: str) -> Any:
    return torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, key))


def autograd_key(device_type: str) -> str:
    return "Autograd" + str(vars(torch._C)["_dispatch_key_for_device"](device_type))


def wait_tensor(tensor: Tensor) -> None:
    """Call an operator of c10d's that needs no process group, and does nothing to this tensor."""
    torch.ops._c10d_functional.wait_tensor(tensor)


def operator_name(operator: Any) -> str:
    return str(operator._schema.name).partition("::")[2]


def is_aten(operator: Any) -> bool:
    return bool(operator.namespace == "aten")


@cache
def written_arguments(operator: Any) -> dict[str, bool]:
    """Return, for each of an operator's arguments in order, whether the operator writes it."""
    return {
        a.name: bool(a.alias_info and a.alias_info.is_write) for a in operator._schema.arguments
    }


def writes_any(operator: Any) -> bool:
    return any(written_arguments(operator).values())


def may_write_unseen(function: Any) -> bool:
    """Tell whether it is a collective or a custom operator, which may move no version counter."""
    return str(getattr(function, "__module__", "")).startswith(("torch.distributed", "torch._ops"))


def shares_memory(tensor: Tensor) -> bool:
    """Whether another tensor or array lives on its storage."""
    return view_count(tensor) > 1


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def view_count(tensor: Tensor) -> int:
    """How many tensors and arrays live on its storage, itself included."""
    storage = tensor.untyped_storage()  # which counts too
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def watch_for_writes(tensor: Tensor) -> None:
    """Until anything asks for its memory in order to write, `is_unwritten` is true.

    The storage becomes copy-on-write with no other user, so a write copies nothing. Memory that
    numpy or another library can reach is not watched, and so always counts as written.
    """
    if tensor.untyped_storage().resizable():
        with suppress(RuntimeError), torch.no_grad():
            torch._lazy_clone(tensor)


def own_modules(module: torch.nn.Module) -> Any:
    """Return a module's children. This and the next two take a module that is only half built."""
    return vars(module).get("_modules", {})


def own_parameters(module: torch.nn.Module) -> Any:
    return vars(module).get("_parameters", {})


def own_buffers(module: torch.nn.Module) -> Any:
    return vars(module).get("_buffers", {})


def own_parameter(module: torch.nn.Module, key: str) -> Any:
    with suppress(KeyError):
        return module._parameters[key]
    return None


def process_groups() -> list[tuple[dist.ProcessGroup, dict[int, int]]]:
    """Return this rank's process groups, each with its global ranks as the keys of a dict."""
    listed = list(dist.distributed_c10d._world.pg_group_ranks.items())
    return [pair for pair in listed if isinstance(pair[0], dist.ProcessGroup)]  # or a non-member's


def store_host(store: Any) -> str | None:
    """Return the host of the TCPStore that lies under a store, or else that of the launcher."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None) or os.environ.get("MASTER_ADDR")


def collective_count(group: Any) -> int:
    """Return how many collectives this rank has begun on that group, if its backend counts them."""
    with suppress(RuntimeError):
        return int(group._get_sequence_number_for_group())
    return 0


def hidden_from_checkpointing() -> AbstractContextManager[None]:
    """Hide operations from selective checkpointing, which pairs a pass with its recomputation."""
    return _without_pairing_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def outside_inference_mode() -> AbstractContextManager[Any]:
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


@contextmanager
def _without_pairing_modes() -> Iterator[None]:
    pairing = (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode)
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    depth = next((n for n, mode in enumerate(modes) if isinstance(mode, pairing)), len(modes))
    lifted = modes[depth:]
    others = [mode for mode in lifted if not isinstance(mode, pairing)]
    _replace_modes(len(lifted), others)
    try:
        yield
    finally:
        _replace_modes(len(others), lifted)


def _replace_modes(count: int, modes: list[Any]) -> None:
    for _ in range(count):
        _python_dispatch._pop_mode()
    for mode in modes:
        _python_dispatch._push_mode(mode)


def is_differentiating_functionally() -> bool:
    """Tell whether this is inside `torch.func.grad`, `jvp` or the like, which wrap new tensors."""
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key() != torch._C._functorch.TransformType.Vmap for level in levels)


def is_being_compiled() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def is_in_backward() -> bool:
    """Whether this thread is running a backward pass's node, hook or callback."""
    return bool(torch._C._current_graph_task_id() != -1)


def will_get_gradient(param: Tensor) -> bool:
    """Tell whether the running backward pass reaches a leaf. Nested passes do not count."""
    # Finding the leaf's node takes a view, which a subclass need not have, or may be slow to make.
    with suppress(RuntimeError), without_torch_function(), _without_dispatch(), torch.enable_grad():
        if param.requires_grad and (view := param.view_as(param).grad_fn) is not None:
            return bool(torch._C._will_engine_execute_node(cast(Any, view.next_functions[0][0])))
    return False


def is_accumulating_gradient() -> bool:
    node = torch._C._current_autograd_node()
    return node is not None and node.name() == "torch::autograd::AccumulateGrad"


def leaves_of_compiled_nodes() -> list[list[Tensor]]:
    """For each live node of a compiled backward pass, the leaves that it gives a gradient.

    A hook cannot reach the graph that it runs in, but every node refers to its class.
    """
    every = torch.autograd.function.BackwardCFunction.__subclasses__()
    classes = [cls for cls in every if cls.__name__ == "CompiledFunctionBackward"]
    if not classes:
        return []
    found = []
    for node in gc.get_referrers(*classes):
        with suppress(RuntimeError):  # its graph has been freed
            edges = node.next_functions if type(node) in classes else ()
            found.append([each.variable for each, _ in edges if hasattr(each, "variable")])
    return found


def can_read_saved_tensor_hooks() -> bool:
    return hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """Return the innermost pair of saved-tensor hooks."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def cast_leaf(tensor: Tensor) -> Tensor | None:
    """The trainable leaf that `tensor` is an unedited conversion of, as autocast makes them."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or tensor._version:
        return None
    return getattr(node.next_functions[0][0], "variable", None)


def call_wrapper(module: torch.nn.Module) -> Any:
    """What a call of the module runs in place of `plain_call`, as after `module.compile()`."""
    return vars(module).get("_compiled_call_impl")


def set_call_wrapper(module: torch.nn.Module, wrapper: Any) -> None:
    vars(module)["_compiled_call_impl"] = wrapper
    if wrapper is None:
        del vars(module)["_compiled_call_impl"]


def plain_call(module: Any) -> Any:
    return module._call_impl


def is_compiled(module: torch.nn.Module) -> bool:
    """Tell whether a module is compiled or scripted, so that Python does not call its parts."""
    is_wrapped = hasattr(call_wrapper(module), "_torchdynamo_orig_callable")
    return (
        is_wrapped or "_orig_mod" in module._modules or isinstance(module, torch.jit.ScriptModule)
    )


def state_dict_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return list(module._state_dict_hooks.values())


def remove_state_dict_hooks(module: torch.nn.Module, *hooks: Callable[..., Any]) -> None:
    for registered in (module._state_dict_pre_hooks, module._state_dict_hooks):
        for key in [key for key, hook in registered.items() if hook in hooks]:
            del registered[key]


def after_outermost_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, run `callback` when the outermost one ends.

    Only autograd holds `callback`. If the pass raises it is freed, as a rule uncalled; on a GPU,
    autograd's thread may still hold or run it after the script has seen the error.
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


def after_backward(callback: Callable[[], None]) -> bool:
    """Run `callback` once this backward pass, and its averaging, have ended. False outside any."""
    if is_in_backward():
        # Queued twice over, to come after the callback in which DDP fills in the averages.
        after_outermost_backward(lambda: after_outermost_backward(callback))
    return is_in_backward()


def profiler_label(name: str | None) -> AbstractContextManager[Any]:
    """A range in torch's profiler. With none running, it costs next to nothing."""
    is_shown = name is not None and is_profiling()
    return torch.profiler.record_function(str(name)) if is_shown else nullcontext()


def never_compiled(function: _Function) -> _Function:
    """As `torch.compiler.disable`, without importing the compiler until the first call."""
    return cast(_Function, torch._disable_dynamo(function))  # type: ignore[attr-defined]


def never_intercepted(function: _Function) -> _Function:
    """As `never_compiled` and at no cost for each call, for a function that only C++ calls."""
    frames = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        return never_compiled(function)
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def stream_reader(device: torch.device) -> Callable[[], object]:
    """Return the quickest function whose result tells an accelerator's current stream apart."""
    read = getattr(torch._C, f"_{device.type}_getCurrentRawStream", current_stream)
    return partial(read, device.index)


def is_fsdp_parameter(param: Tensor) -> bool:
    return bool(getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False))


def local_tensor(dtensor: Any) -> Tensor:
    """Return a DTensor's own local tensor, after any collective that is still filling it."""
    local = dtensor._local_tensor
    return local.wait() if hasattr(type(local), "trigger_wait") else local  # type: ignore[no-any-return]


def split_by_placement(placement: Any, tensor: Tensor, count: int) -> list[Tensor]:
    """Cut a tensor into the local tensors that a DTensor's shard placement gives `count` ranks."""
    return list(placement._split_tensor(tensor, count, with_padding=False)[0])


def dtensor_handlers() -> dict[Any, Callable[..., Any]]:
    """Return the functions that DTensor calls in place of its usual dispatch, by operator."""
    dispatcher = sys.modules["torch.distributed.tensor"].DTensor._op_dispatcher
    return dispatcher._custom_op_handlers  # type: ignore[no-any-return]


def gradient_hooks(param: Tensor) -> dict[int, Callable[..., Any]]:
    """Return a parameter's post-accumulate hooks, which run in this dictionary's order."""
    return param._post_accumulate_grad_hooks or {}


def attach_hooks_again(param: Tensor) -> None:
    """Give autograd a parameter's hooks, which `swap_tensors` leaves behind on the object."""
    if param._backward_hooks is not None:
        param._backward_hooks = param._backward_hooks
    if param._post_accumulate_grad_hooks is not None:
        param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks


def replace_swap(function: Any) -> Any:
    """Replace the call with which `torch.utils.swap_tensors` ends, and return the earlier one."""
    earlier, torch._C._swap_tensor_impl = torch._C._swap_tensor_impl, function
    return earlier


def is_localised_dtensor(param: Tensor) -> bool:
    """Tell whether DDP has replaced a DTensor by this, its local tensor."""
    return getattr(param, "_st_info", None) is not None


def pipeline_stage_class() -> type[Any]:
    return sys.modules["torch.distributed.pipelining.stage"]._PipelineStageBase  # type: ignore[no-any-return]


def pipeline_schedule_class() -> type[Any]:
    return sys.modules["torch.distributed.pipelining.schedules"]._PipelineSchedule  # type: ignore[no-any-return]


def stages_in(schedule: Any) -> list[Any]:
    members = vars(schedule)
    return [members["_stage"]] if "_stage" in members else list(members.get("_stages", ()))


def runs_backward(schedule: Any) -> bool:
    """Tell whether a pipeline's schedule has a loss, and is not inside its `eval`."""
    return bool(schedule._has_backward)


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    backend, options = group._get_backend(device), None
    with suppress(AttributeError, RuntimeError):  # a backend need not have any
        options = backend.options
    return cast(timedelta, getattr(options, "_timeout", None) or dist.default_pg_timeout)


def new_nccl_backend(
    store: Any, rank: int, ranks: list[int], timeout: timedelta, most_channels: int | None
) -> Any:
    """Return a communicator of only these ranks, which `destroy_process_group()` ends."""
    nccl = vars(dist)["ProcessGroupNCCL"]
    options = nccl.Options()
    options._timeout, options.global_ranks_in_group = timeout, ranks
    if most_channels is not None:
        options.config.max_ctas = most_channels
    backend = nccl(store, rank, len(ranks), options)
    names: dict[Any, Any] = dist.distributed_c10d._world.pg_names
    holder = next((each for each in names if isinstance(each, _Communicators)), _Communicators())
    names[holder] = "shardwise"
    holder.backends.append(weakref.ref(backend))
    return backend


class _Communicators:
    """Stands in torch's list of the process groups to end, for all the communicators that we made.

    It is one entry, since torch names some groups by that list's length, which ranks must share.
    """

    def __init__(self) -> None:
        self.backends: list[weakref.ref[Any]] = []

    def _take_backends(self) -> list[Any]:
        backends, self.backends = self.backends, []
        return [backend for each in reversed(backends) if (backend := each()) is not None]

    def shutdown(self) -> None:
        for backend in self._take_backends():
            (getattr(backend, "shutdown", None) or backend._shutdown)()

    def abort(self) -> None:
        for backend in self._take_backends():
            backend.abort()

    def _get_backend(self, device: torch.device) -> Any:
        if not hasattr(dist.ProcessGroup, "shutdown"):  # torch 2.6 asks this as it ends a group
            self.shutdown()
        raise RuntimeError(f"No backend type associated with device type {device.type}")


def step_without_hooks(optimizer: Optimizer, **kwargs: Any) -> None:
    step = type(optimizer).step
    (vars(step)["__wrapped__"] if getattr(step, "hooked", False) else step)(optimizer, **kwargs)


def step_fused_adam(
    optimizer: Optimizer, group: dict[str, Any], entries: list[dict[str, Any]]
) -> None:
    """Launch what a fused Adam's `step` would, without its Python loops over the tensors.

    All of the group's tensors have gradients and these state `entries`, and share a dtype and a
    device. Its hyperparameters are numbers.
    """
    for name in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"):
        if check := getattr(optimizer, name, None):
            check()
            break
    keys = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
    first, second, largest, steps = (
        list(map(itemgetter(key), entries)) if group["amsgrad"] or key != keys[2] else []
        for key in keys
    )
    if steps[0].is_cpu:  # where a number would be wrapped anew for each tensor
        torch._foreach_add_(steps, torch.ones((), device="cpu"), alpha=1.0)
    else:
        torch._foreach_add_(steps, 1)
    is_decoupled = group.get("decoupled_weight_decay", type(optimizer) is torch.optim.AdamW)
    kernel: Any = torch._fused_adamw_ if is_decoupled else torch._fused_adam_
    tensors = group["params"], list(map(attrgetter("grad"), group["params"]))
    kernel(
        *(*tensors, first, second, largest, steps),
        **{name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")},
        **dict(zip(("beta1", "beta2"), group["betas"], strict=True)),
        grad_scale=vars(optimizer).get("grad_scale"),
    )


def optimizer_hooks(optimizer: Optimizer, kind: str) -> list[Callable[..., Any]]:
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


def global_step_pre_hooks() -> Any:
    """Return torch's own OrderedDict of the hooks that run before every optimizer's step."""
    return vars(sys.modules[Optimizer.__module__])["_global_optimizer_pre_hooks"]


def take_optimizer_hooks(optimizer: Optimizer) -> dict[str, Any]:
    """Remove and return the hook dictionaries themselves, so the user's handles still work."""
    hooks = {name: getattr(optimizer, name) for name in _OPTIMIZER_HOOKS}
    vars(optimizer).update((name, type(each)()) for name, each in hooks.items())
    return hooks


def move_optimizer_hooks(source: Optimizer, target: Optimizer) -> None:
    vars(target).update(take_optimizer_hooks(source))


def bare_copy(optimizer: Optimizer) -> Optimizer:
    """A shallow copy with no hooks, and none of the methods patched onto the instance."""
    clone = object.__new__(type(optimizer))
    vars(clone).update(vars(optimizer))
    for name in ("step", "zero_grad", "__getstate__"):
        vars(clone).pop(name, None)
    take_optimizer_hooks(clone)
    return clone


def mark_stepped(optimizer: Optimizer) -> None:
    """Set the flag that schedulers look at before they warn of the call order."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def averaged_parameters(ddp: torch.nn.parallel.DistributedDataParallel) -> list[Tensor]:
    return list(getattr(ddp, "_module_parameters", ()))


def disable_step(optimizer: Optimizer, replacement: Callable[..., Any]) -> None:
    """Replace `step`, with the mark without which schedulers warn."""
    replacement._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    vars(optimizer)["step"] = replacement
