"""A model's DTensors, and the whole tensors that files and initialisers deal in."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from shardwise.integration import Ranks


def _own(module: nn.Module) -> dict[str, DTensor]:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    own = (*parameters, *module.named_buffers(recurse=False, remove_duplicate=False))
    return {key: tensor for key, tensor in own if isinstance(tensor, DTensor)}


def dtensors_of(model: nn.Module) -> dict[str, DTensor]:
    """The model's DTensors by name, except those under `fully_shard`, which sees to its own."""
    roots = (each for each in model.modules() if isinstance(each, FSDPModule))
    of_fsdp = {module for root in roots for module in root.modules()}
    return {
        f"{path}.{key}".removeprefix("."): tensor
        for path, module in model.named_modules()
        if module not in of_fsdp
        for key, tensor in _own(module).items()
    }


def cut_like(live: Any, value: Any) -> Any:
    """This rank's part of a whole `value`, if `live` is a DTensor. It communicates nothing."""
    is_whole = isinstance(value, Tensor) and not isinstance(value, DTensor)
    if not (isinstance(live, DTensor) and is_whole and value.shape == live.shape):
        return value
    return distribute_tensor(value.detach(), live.device_mesh, live.placements, src_data_rank=None)


@contextmanager
def loading_whole(model: nn.Module) -> Iterator[None]:
    """Inside, `load_state_dict` takes whole tensors for the model's DTensors.

    Each module cuts its own, so the model's hooks and overrides see what the file has.
    """

    def cut(module: nn.Module, entries: dict[str, Any], prefix: str, *_: Any) -> None:
        for key, live in _own(module).items():
            if prefix + key in entries:
                entries[prefix + key] = cut_like(live, entries[prefix + key])

    with ExitStack() as stack:
        for module in filter(_own, model.modules()):
            stack.enter_context(module.register_load_state_dict_pre_hook(cut))
        yield


@contextmanager
def made_whole(module: nn.Module) -> Iterator[None]:
    """Collective. Inside, the module's own DTensors are ordinary tensors, and writes count.

    An initialiser then draws what it would in one process, on any mesh. On the DTensors themselves,
    CPU ranks with one seed would all draw the same part.
    """
    own = _own(module)
    for key, tensor in own.items():
        whole = tensor.full_tensor().detach()
        is_parameter = isinstance(tensor, nn.Parameter)
        setattr(module, key, nn.Parameter(whole, tensor.requires_grad) if is_parameter else whole)
    try:
        yield
        for key, tensor in own.items():
            whole = getattr(module, key).detach()
            tensor.detach().copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements))
    finally:
        for key, tensor in own.items():
            setattr(module, key, tensor)


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def _paths(value: Any, path: str = "") -> Iterator[str]:
    if isinstance(value, DTensor):
        yield f"{path} of shape {list(value.shape)}"
    for key, item in _items(value):
        yield from _paths(item, f"{path}[{key!r}]")


def gathered(entries: Mapping[str, Any], is_writer: bool) -> Any:
    """Collective. The entries, with each DTensor at any depth whole on the writer's CPU.

    The other ranks get stand-ins of that shape, which take no memory. Hooks may read those, where
    reading a DTensor could wait for the writer.
    """
    with Ranks("save_checkpoint").rendezvous().comparing("DTensors to save") as facts:
        facts += _paths(entries)
    # By where the local tensor lies, so that tied weights are stored once. Each is still gathered
    # under every name, since a rank with an empty part cannot see the tie.
    done: dict[Any, Tensor] = {}

    def gather(value: Any) -> Any:
        if isinstance(value, DTensor):
            return done.setdefault(_place(value), _whole(value.detach(), is_writer))
        new = {key: found for key, item in _items(value) if (found := gather(item)) is not item}
        if not new:
            return value
        if isinstance(value, dict):
            (value := copy(value)).update(new)
            return value
        items = [new.get(key, item) for key, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)

    return gather(entries)


def _place(tensor: DTensor) -> tuple[Any, ...]:
    local = tensor.to_local()
    # An empty part has no address, and so says nothing of ties.
    where = local.data_ptr() if local.numel() else id(tensor)
    return where, tensor.shape, local.stride(), tensor.dtype


def _whole(tensor: Any, is_writer: bool) -> Tensor:
    whole: Tensor = tensor.full_tensor()
    if is_writer:
        return whole.to("cpu", copy=True)
    fill = torch.nan if whole.is_floating_point() else 0
    return torch.full((), fill, dtype=whole.dtype, device="cpu").expand(whole.shape)
