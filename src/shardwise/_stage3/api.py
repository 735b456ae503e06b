"""The entry points of stage 3: sharding a model as it is built or afterwards, and unsharding it."""

import gc
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._comm.control import PeerError
from shardwise._comm.group import Group, named
from shardwise._comm.replicated import broadcast_tensors
from shardwise._comm.sync import SyncPoint, comparing, describe
from shardwise._comm.topology import read_shard_groups
from shardwise._params.options import PARAMETER_OPTIONS, Options
from shardwise._stage3.parameter import UnshardedParameter, is_sharded
from shardwise._stage3.store import WeightStore, store_of, stores_of
from shardwise._stage3.weight import Weight, weight_of
from shardwise._utils import listeners, overrides, timeouts, torch_private
from shardwise._utils.devices import CPU
from shardwise._utils.dtensors import is_dtensor
from shardwise._utils.messages import suggestion
from shardwise._utils.modules import IGNORE_LIST, Ignored
from shardwise._utils.strides import is_dense, overlaps

_Module = TypeVar("_Module", bound=nn.Module)
# Shorter vectors, which are biases and norms, are a thousandth of a model and stay replicated.
_SHORTEST_VECTOR = 1 << 16
# Otherwise Hugging Face's `from_pretrained` reads the whole model ahead, in threads.
_LAZY_LOADING = "HF_DEACTIVATE_ASYNC_LOAD"

# In the order of their making, which all ranks share; each with its leases on changes to torch.
_stores: "weakref.WeakKeyDictionary[WeightStore, list[overrides.Lease]]"
_stores = weakref.WeakKeyDictionary()
# Of the `init_sharded` contexts that are open.
_building: list[WeightStore] = []


def shard_parameters(
    module: _Module, *, device: torch.device | str | int | None = None, **options: Any
) -> _Module:
    """Stage 3 with no optimizer: each rank keeps a shard of rank 0's weights. Collective.

    A sharded optimizer that is built later takes them over. Returns `module`.

    Args:
        module: The model. Tensors on the meta device get memory, and must then be filled.
        device: Where the model is to run. It moves there without ever being unsharded on it.
        options: `process_group`, `shard_group_size`, `offload_parameters`, `reshard_after_forward`,
            `bucket_cap_mb` and `transport`, as for `ShardedOptimizer`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"shard_parameters needs a torch.nn.Module, not {type(module)}.")
    checked = inherit(_checked("shard_parameters", options), module.parameters())
    with named("shard_parameters"):
        if store := take_module(module, checked, None if device is None else torch.device(device)):
            store.arrange()
            listeners.announce(module)
    return module


@contextmanager
def init_sharded(**options: Any) -> Iterator[None]:
    """Parameters that are made inside are sharded as they are made. Collective.

    They get the values of a plain build on rank 0. `options` are those of `shard_parameters`. Give
    the model to that, or to an optimizer with `stage=3`, afterwards.

    If the process group has no backend for the CPU, as with NCCL, the model ends on this rank's
    device. It gets there last, so that its random values are still those of the plain build.
    """
    checked = _checked("init_sharded", options)
    if _building and _is_placed_as(_building[-1], _with_defaults_of(_building[-1], checked)):
        yield
        return
    group = Group.resolve(checked.process_group)
    with named("init_sharded"):
        with comparing(group, "options") as facts:
            facts += _facts_of(checked, group)
        store = _new_store(group, checked)
    if store is None:
        yield
        return

    buffers: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
    # By module and name, the numbers of parameters on the meta device, for those that replace them.
    # A loader may fill a model in the order of a set, which differs between ranks.
    reserved = WeakIdKeyDictionary()

    def on_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> None:
        if buffer is not None and _building[-1] is store:
            buffers[id(buffer)] = buffer

    def on_parameter(module: nn.Module, name: str, param: nn.Parameter) -> None:
        if _building[-1] is not store or nn.parameter.is_lazy(param):
            return
        numbers = reserved.setdefault(module, {})
        number = numbers.pop(name, None)
        if param.is_meta:
            numbers[name] = store.new_number() if number is None else number
            return
        if _can_shard(param):
            store.reshard_idle()  # the ones before are initialised by now
            store.add(param, number=number).name = f"{type(module).__name__}.{name}"
        if is_sharded(param):
            _hook_state_dict(module)
        else:
            store.add_replicated(param, number)

    def on_module(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        """Record the tensors of a module that was copied, for which no hook has run."""
        if module is None or _building[-1] is not store:
            return
        for param in module.parameters():
            if not (is_sharded(param) or param.is_meta or nn.parameter.is_lazy(param)):
                store.add_replicated(param)
        buffers.update((id(buffer), buffer) for buffer in module.buffers())

    with ExitStack() as stack:
        _building.append(store)
        stack.callback(_building.pop)
        stack.enter_context(register_module_parameter_registration_hook(on_parameter))
        stack.enter_context(register_module_module_registration_hook(on_module))
        stack.enter_context(register_module_buffer_registration_hook(on_buffer))
        if _LAZY_LOADING not in os.environ:
            os.environ[_LAZY_LOADING] = "1"
            stack.callback(os.environ.pop, _LAZY_LOADING, None)
        store.is_building = True
        stack.callback(setattr, store, "is_building", False)
        yield
    store.sort()
    store.commit_writes()
    if group.size > 1 and not group.backend(CPU):
        with named("init_sharded"):
            _move_to_own_device(store, buffers.values())
    _copy_from(0, store, store.replicated.values())


def _move_to_own_device(store: WeightStore, buffers: Iterable[Tensor]) -> None:
    """Move what was built on the CPU, if the script has shown its device. Collective."""
    device, is_known = store.group.own_device()
    if not is_known:
        return
    store.move_from_cpu(device)
    for tensor in (*store.replicated.values(), *buffers):
        # A quantised subclass moves by a `to` of its own, which the script must call.
        if type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu:
            tensor.data = tensor.data.to(device)


@contextmanager
def full_parameters(
    parameters: nn.Module | Tensor | Iterable[Tensor], *, source: int | None = None
) -> Iterator[None]:
    """Keep these parameters unsharded: for speed in `generate`, or for code outside torch.

    One rank may do so alone. Writes that every rank makes are kept. Those of a model that is not
    sharded are left as they are.

    Args:
        parameters: A module, a parameter, or several.
        source: Keep the values that this rank of their process group has at the end. Collective.
    """
    if isinstance(parameters, nn.Module):
        parameters = parameters.parameters()
    params = [parameters] if isinstance(parameters, Tensor) else list(dict.fromkeys(parameters))
    # Ranks may list them in any order, as from a set. So the stores' own order counts.
    weights = sorted(map(weight_of, filter(is_sharded, params)), key=lambda weight: weight.number)
    ids, own = set(map(id, params)), stores_of(params)
    stores = [s for s in _stores if s in own or (s.weights and not ids.isdisjoint(s.replicated))]
    for store in stores:
        if source is not None and not (type(source) is int and 0 <= source < store.group.size):
            raise ValueError(f"source must be one of the {store.group.size} ranks, not {source!r}.")
    with Weight.using(weights, is_shared=True):
        yield
    if source is not None:
        for weight in weights:
            weight.mark_written()
    for store in stores:
        if source is None:
            store.reshard_idle()
        else:
            if store.is_building:
                store.sort()
            store.commit_writes(source)
            _copy_from(
                source, store, (param for key, param in store.replicated.items() if key in ids)
            )


def wait_for_passes(module: nn.Module) -> None:
    """Take part in other ranks' gathers of this model, until all have called this.

    It follows passes whose number differs between ranks, as in `generate`. A rank that went on to a
    collective of the script's would leave the others to remote reads. One rank may call it alone.
    """
    for group in dict.fromkeys(store.group for store in stores_of(module.parameters())):
        if group.size > 1 and dist.is_initialized() and group.control.can_give_up:
            end = SyncPoint(group, "the end of some passes", {}, is_counted=False, is_optional=True)
            with named("Gathering weights"), suppress(PeerError):
                end.wait(timeouts.LATE_RANK)


def unshard_parameters(module: nn.Module) -> None:
    """Make a sharded model an ordinary one again. No open optimizer may be training it."""
    weights = [weight_of(param) for param in module.parameters() if is_sharded(param)]
    shards = [weight.shard for weight in weights if weight.shard and weight.is_trained]
    if shards:
        gc.collect()  # an optimizer that the script has dropped must not count
    if not all(shard.is_orphan for shard in shards):
        raise RuntimeError("A sharded optimizer is training this model. Close it first.")
    stores = stores_of(module.parameters())
    for weight in weights:  # all first, as other ranks may yet request any
        weight.detect_export_writes(thoroughly=True)
        weight.unshard()
    for weight in weights:
        store_of(weight.param).remove(weight)
    for each in module.modules():
        torch_private.remove_state_dict_hooks(each, _before_state_dict, _after_state_dict)
    for store in stores:
        store.models.pop(module, None)
        store.blocks.unhook(module.modules())
        for param in module.parameters():
            store.replicated.pop(id(param), None)
    for store, leases in list(_stores.items()):
        if not (store.weights or store.is_building):
            for lease in leases:
                lease.close()
    overrides.restore_torch()


def inherit(options: Options, params: Iterable[Tensor]) -> Options:
    """Return `options`, completed by those that the weights were sharded with."""
    stores = stores_of(params)
    return _with_defaults_of(stores[0], options) if stores else options


def _with_defaults_of(store: WeightStore, options: Options) -> Options:
    unset = [name for name in PARAMETER_OPTIONS if getattr(options, name) == getattr(Options, name)]
    if options.process_group is not None:
        is_other = (
            Group.resolve(options.process_group).process_group is not store.group.process_group
        )
        if is_other or getattr(options.process_group, "ndim", 1) > 1:
            unset = [name for name in unset if name != "shard_group_size"]
    return replace(options, stage=3, **{name: getattr(store.options, name) for name in unset})


def require_placed_as(options: Options, params: Iterable[Tensor]) -> None:
    if not all(_is_placed_as(store, options) for store in stores_of(params)):
        raise ValueError(
            "These weights are sharded with another process_group, shard_group_size, transport or "
            "offload_parameters. Pass the same; or close any optimizer that trains them, and pass "
            "stage=3 and a module that holds them all, which shards them anew."
        )


def _is_placed_as(store: WeightStore, options: Options) -> bool:
    group = Group.resolve(options.process_group)
    return (
        group.process_group is store.group.process_group
        and read_shard_groups(options.process_group, options.shard_group_size, group)
        == store.shard_groups
        and options.offload_parameters == store.options.offload_parameters
        and options.transport == store.options.transport
    )


def take_module(
    module: nn.Module,
    options: Options,
    device: torch.device | None = None,
    ignored: Ignored | None = None,
) -> WeightStore | None:
    """Add a model's weights to a store, which the caller must then `arrange`. Collective."""
    device = device and torch.empty(0, device=device).device  # as its tensors will name it
    params = dict(module.named_parameters())
    ignored = Ignored([module]) if ignored is None else ignored
    # A sparse table's gradient cannot be sharded, and its own optimizer steps it in place.
    tables = (each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    stay_replicated = {id(each.weight) for each in tables if each.sparse}
    stay_replicated.update(id(param) for param in params.values() if param in ignored)
    real = next((param.device for param in params.values() if not param.is_meta), None)
    group = Group.resolve(options.process_group, device or real)
    with comparing(group, "models") as facts:
        facts += _facts_of(options, group)
        for name, param in params.items():
            if nn.parameter.is_lazy(param):
                raise ValueError(f"{name} is not initialised yet. Run one forward pass first.")
            if is_dtensor(param) and param.is_meta:
                raise ValueError(f"{name} is a DTensor on the meta device. Call to_empty first.")
            if param in ignored:
                require_never_copied(param, name)
            else:
                facts.append(f"{name}: {describe(param)}, {param.device.type}, {is_sharded(param)}")
        facts += _order_of_making(params)
        trained = [p for p in params.values() if is_sharded(p) and weight_of(p).is_trained]
        require_placed_as(options, trained)
    known = [store for store in stores_of(params.values()) if _is_placed_as(store, options)]
    store = store_of(trained[0]) if trained else known[0] if known else _new_store(group, options)
    uninitialised = _give_memory(
        module,
        device or real or group.default_device(),
        lambda tensor: (
            store is not None and id(tensor) not in stay_replicated and _can_shard(tensor)
        ),
    )
    if store is None:
        module.to(device)
        return None

    for other in stores_of(params.values()):
        other.commit_writes()
        other.drop_unused()
    plain = [p for p in params.values() if not is_sharded(p) and id(p) not in uninitialised]
    kept = stay_replicated | {id(plain[place]) for pair in overlaps(plain) for place in pair}
    for name, param in params.items():
        if is_sharded(param) and store_of(param) is not store and not weight_of(param).is_trained:
            store.take(weight_of(param), store_of(param))
        elif id(param) in uninitialised and uninitialised[id(param)][1].is_meta:
            store.add(param, uninitialised.pop(id(param))[1])
        elif _can_shard(param) and id(param) not in kept:
            store.add(param)
        if is_sharded(param):
            weight_of(param).name = name
            if device is not None and device != param.device:
                store_of(param).convert(weight_of(param), device)
    for param in (p for p in params.values() if id(p) in stay_replicated and is_sharded(p)):
        if not weight_of(param).is_trained:  # `init_sharded` saw it before `sparse` was set
            store.replicate(weight_of(param))
    if device is not None:  # even a move to nowhere would swap each DTensor's local tensor
        module.to(device)
    store.uninitialised |= {
        name: (t, torch_private.write_count(t)) for name, t in uninitialised.values()
    }
    replicated = [p for p in params.values() if not (is_sharded(p) or p in ignored)]
    replicated = [param for param in replicated if id(param) not in store.replicated]
    for param in replicated:
        store.add_replicated(param)
    _copy_from(0, store, replicated)
    store.models[module] = None
    store.blocks.keeps_for_backward |= not options.reshard_after_forward
    store.blocks.hook(module, store)
    for each in module.modules():
        if any(map(is_sharded, each.parameters(recurse=False))):
            _hook_state_dict(each)
    return store


def _order_of_making(params: dict[str, nn.Parameter]) -> list[str]:
    """Return facts on the order of the numbers. Ranks that differ in it have mixed up values."""
    numbers = {name: weight_of(p).number for name, p in params.items() if is_sharded(p)}
    for store in stores_of(params.values()):
        kept = ((name, p) for name, p in params.items() if id(p) in store.replicated)
        numbers.update((name, store.number_of_replicated[id(p)]) for name, p in kept)
    return [
        f"{name} made next (every rank must make the parameters in one order, so sort any set)"
        for name in sorted(numbers, key=numbers.__getitem__)
    ]


def require_never_copied(param: Tensor, name: str) -> None:
    """Raise if a parameter that is each rank's own has been given rank 0's values."""
    shared = [store for store in _stores if store.replicated.get(id(param)) is param]
    if any(store.group.size > 1 for store in [*shared, *stores_of([param])]):
        raise ValueError(
            f"{name} is in {IGNORE_LIST}, but every rank has been given rank 0's values of it. "
            "Make that parameter outside init_sharded, and set the list before you shard."
        )


def _checked(caller: str, options: dict[str, Any]) -> Options:
    for name in options.keys() - set(PARAMETER_OPTIONS):
        raise TypeError(f"{caller} has no option {name!r}.{suggestion(name, PARAMETER_OPTIONS)}")
    return Options(stage=3, **options)


def _facts_of(options: Options, group: Group) -> list[str]:
    if not torch_private.can_read_saved_tensor_hooks():
        raise RuntimeError(f"Stage 3 needs torch 2.8 or later, not {torch.__version__}.")
    shard_groups = read_shard_groups(options.process_group, options.shard_group_size, group)
    settings = {**options.of_parameters(), "process_group": shard_groups}
    return [f"{name}={value!r}" for name, value in settings.items()]


def _new_store(group: Group, options: Options) -> WeightStore | None:
    """Return a new store, or None if there is nothing to gain. Collective."""
    if group.size == 1 and not options.offload_parameters:
        return None
    lease = overrides.PLAIN_STEP.lease(_refuse_plain_step) or overrides.refuse(
        "see a plain optimizer step a sharded weight", "Use stage=2."
    )
    store = WeightStore(group, replace(options, module=None))
    _stores[store] = [lease, *filter(None, [overrides.NEW_PARAMETER.lease(UnshardedParameter)])]
    return store


def is_worth_sharding(param: Tensor) -> bool:
    return param.numel() >= (1 if param.dim() > 1 else _SHORTEST_VECTOR)


def _can_shard(param: Tensor) -> bool:
    """Tell whether stage 3 shards this tensor.

    A subclass or quantised dtype is more than elements.
    """
    return (
        type(param) is nn.Parameter
        and (param.is_floating_point() or param.is_complex())
        and param.itemsize > 1
        and is_worth_sharding(param)
        and param.layout == torch.strided
        and is_dense(param)
        and not (param.is_inference() or torch_private.is_fsdp_parameter(param))
    )


def _give_memory(
    module: nn.Module, device: torch.device, will_shard: Callable[[Tensor], bool]
) -> dict[int, tuple[str, Tensor]]:
    """Give a model's meta tensors memory, in place, and return their names by id.

    Each name comes with the tensor itself; or, if it will be sharded and so gets no memory yet,
    with a meta tensor of its layout.
    """
    uninitialised = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if not tensor.is_meta:
            continue
        is_float = tensor.is_floating_point() or tensor.is_complex()
        fill, meta = torch.nan if is_float else 0, torch.empty_like(tensor)
        if is_placeholder := will_shard(tensor):
            new = tensor.new_full((), fill, device=device).expand(tensor.shape).data
        else:
            new = torch.full_like(tensor, fill, device=device)
        torch_private.swap_tensors(tensor, new.requires_grad_(tensor.requires_grad))
        uninitialised[id(tensor)] = name, meta if is_placeholder else tensor
    return uninitialised


def _copy_from(source: int, store: WeightStore, params: Iterable[Tensor]) -> None:
    plain = [param for param in params if type(param) is nn.Parameter]
    with named("Copying the parameters that stay whole"):
        with comparing(store.group, "parameters") as facts:
            facts += map(describe, plain)
        broadcast_tensors(store.group, plain, source)


def _hook_state_dict(module: nn.Module) -> None:
    if _after_state_dict not in torch_private.state_dict_hooks(module):
        module.register_state_dict_pre_hook(_before_state_dict)
        module.register_state_dict_post_hook(_after_state_dict)


def _before_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    """Mark the module's weights, so that the `detach` which follows gives entries on the CPU.

    Pickled models name this hook and the next, so both keep their names.
    """
    for param in filter(is_sharded, module.parameters(recurse=False)):
        weight_of(param).is_exporting = not keep_vars


def _after_state_dict(module: nn.Module, *_: Any) -> None:
    _before_state_dict(module, "", keep_vars=True)


def _refuse_plain_step(optimizer: torch.optim.Optimizer) -> None:
    """Raise if a plain optimizer is about to step a sharded weight with a local gradient."""
    params = (param for group in optimizer.param_groups for param in group["params"])
    if any(is_sharded(p) and type(p.grad) is Tensor and store_of(p).group.size > 1 for p in params):
        raise RuntimeError(
            f"This {type(optimizer).__name__} would update weights that stage 3 has sharded, "
            "of which no rank holds all. Use optimizer = shardwise.shard_optimizer(optimizer)."
        )
