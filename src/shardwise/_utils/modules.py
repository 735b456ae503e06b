"""Facts about modules and their parameters."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardwise._utils import torch_private
from shardwise._utils.dtensors import is_dtensor
from shardwise._utils.heap import live_instances

IGNORE_LIST = "_ddp_params_and_buffers_to_ignore"


def is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def hook_gradient(
    param: Tensor, hook: Callable[[Tensor], Any], is_before: bool = False
) -> list[RemovableHandle]:
    """Hook a parameter that can have a gradient. A frozen one too, so unfreezing needs no call.

    The hook gets the parameter after accumulation; or, if it `is_before`, the new gradient.
    """
    if not (param.is_floating_point() or param.is_complex()) or param.is_inference():
        return []
    was_trainable = param.requires_grad
    register: Any = param.register_hook if is_before else param.register_post_accumulate_grad_hook
    param.requires_grad_()
    handle = register(hook)
    param.requires_grad_(was_trainable)
    return [handle]


def holders_of(
    params: Sequence[Tensor], with_frozen: bool = True
) -> list[tuple[nn.Module, list[int]]]:
    """Return each live module that holds any of these, at any depth, with their places in `params`.

    `with_frozen` also looks among what `gc.freeze()` has hidden, if the parameters are there.
    """
    place_of = {id(param): place for place, param in enumerate(params)}
    modules = live_instances(nn.Module, like=params[0] if params and with_frozen else None)
    parents: dict[int, list[nn.Module]] = {}
    for module in modules:
        for child in _children(module):
            parents.setdefault(id(child), []).append(module)
    found: dict[int, tuple[nn.Module, set[int]]] = {}
    for module in modules:
        own = torch_private.own_parameters(module).items()
        places = {place_of[id(param)] for _, param in own if id(param) in place_of}
        above = [module] if places else []
        for holder in above:
            held = found.setdefault(id(holder), (holder, set()))[1]
            if not places <= held:
                held |= places
                above += parents.get(id(holder), ())
    return [(module, sorted(places)) for module, places in found.values()]


class Ignored:
    """What some modules, or any inside them, tell DDP to leave alone."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        # By id: the keys in each module, and the tensors, which may have other names too.
        self._keys: dict[int, set[str]] = {}
        self._tensors: dict[int, Tensor] = {}
        for module in submodules(modules):
            for name in getattr(module, IGNORE_LIST, None) or ():
                path, _, key = name.rpartition(".")
                with suppress(AttributeError):  # DDP also passes over a name that is not there
                    owner = module.get_submodule(path)
                    self._keys.setdefault(id(owner), set()).add(key)
                    # A DTensor's placements say which ranks share it.
                    if isinstance(tensor := getattr(owner, key), Tensor) and not is_dtensor(tensor):
                        self._tensors[id(tensor)] = tensor

    def __bool__(self) -> bool:
        return bool(self._keys)

    def __contains__(self, tensor: object) -> bool:
        return id(tensor) in self._tensors

    def keys_in(self, module: nn.Module) -> set[str]:
        own = (torch_private.own_parameters(module), torch_private.own_buffers(module))
        keys = {key for each in own for key, tensor in each.items() if tensor in self}
        return keys | self._keys.get(id(module), set())


def submodules(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """Return the roots and all inside them, each once. A module need not be hashable or built."""
    found = {id(root): root for root in roots}
    for module in (waiting := list(found.values())):
        for child in _children(module):
            if id(child) not in found:
                waiting.append(found.setdefault(id(child), child))
    return waiting


def _children(module: nn.Module) -> list[nn.Module]:
    return [child for _, child in torch_private.own_modules(module).items() if child is not None]
