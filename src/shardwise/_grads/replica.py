"""The rest of an optimizer's models: the buffers, and the parameters that it does not hold.

DDP makes these equal at the start, keeps the buffers so, and averages the gradients. Without DDP,
the optimizer does. This module is one rank's bookkeeping; `replica_sync.py` moves the values.

A tensor is known by its module and key, and modules are held weakly. So a tensor that is replaced
is followed, and a model that holds its own optimizer can still be freed.
"""

import weakref
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._comm.group import Group
from shardwise._comm.replicated import broadcast_tensors
from shardwise._comm.sync import broadcast_object, describe
from shardwise._grads.buffers import Buffers
from shardwise._params.models import Models
from shardwise._params.parameters import Parameters
from shardwise._params.validation import can_be_copied, is_distributed
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU, digest
from shardwise._utils.modules import Ignored, hook_gradient, submodules
from shardwise._utils.subclasses import plain_parts

# Those of the open optimizers, on any process group.
_open: "weakref.WeakSet[Replica]" = weakref.WeakSet()


class Fact(NamedTuple):
    """What the ranks compare of a tensor, once it is known that DDP is absent."""

    kind: str
    checksum: list[int]
    # At construction, for a buffer; the forward pass may have changed it since.
    first_checksum: list[int] | None
    is_buffer: bool
    # Every rank must have it, since it was part of a model that the optimizer found.
    is_required: bool


class Replica:
    """Its tensors have the same names on every rank. Another sharded optimizer's are left out."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._modules: dict[str, weakref.ref[nn.Module]] = {}
        self._roots = 0
        self._ignored: set[str] = set()
        self._under_ddp = WeakIdKeyDictionary()
        self._places: dict[str, tuple[weakref.ref[nn.Module], str]] = {}
        self.buffers = Buffers(parameters.options.broadcast_buffers)
        self._hook: Callable[[Tensor], None] | None = None
        self._hooks: list[RemovableHandle] = []
        self._held: set[tuple[int, int]] = set()
        # Each gradient as it was last averaged, and its version then.
        self._averaged: dict[str, tuple[weakref.ref[Tensor], int]] = {}
        # Until the ranks have compared them: what was copied from rank 0, what was only found, and
        # the checksums that the latter's buffers had.
        self.is_new = False
        self.copied: set[str] = set()
        self._found: dict[str, list[Tensor] | None] = {}
        self.ambiguous: set[str] = set()
        self._compared: set[str] = set()
        # Until then too, by the id of a parameter: this rank's own values, and rank 0's checksum.
        self._overwritten: dict[int, tuple[Tensor, list[int]]] = {}
        # Why no step may be made. It is set on all ranks or on none.
        self.refusal: str | None = None

    def add(self, models: Models, is_copied: bool, params: Collection[Tensor]) -> dict[str, Tensor]:
        """Gives the tensors to copy from rank 0, if the given models are. `params` are the new."""
        _open.add(self)
        copied = self._add_roots(models.given, models.ignored, params)
        found = self._add_roots(models.found, models.ignored, params)
        if not is_copied:
            copied, found = {}, copied | found
        self.copied |= copied.keys()
        buffers = dict(self.buffers)
        self._found |= {name: _digests(found[name]) if name in buffers else None for name in found}
        unsure = set(map(id, models.ambiguous))
        self.ambiguous |= {name for name, each in self._modules.items() if id(each()) in unsure}
        self.is_new = True
        return copied

    def copy_from_rank_0(self, tensors: Collection[Tensor], group: Group) -> None:
        """Collective. An optimizer on another group may yet take a parameter, as for an expert."""
        tensors = list(filter(can_be_copied, tensors))
        if trainable := [tensor for tensor in tensors if tensor.requires_grad]:
            own = [_read(_digests(tensor)) for tensor in trainable]
            first = broadcast_object(group, own, source=0)
            for tensor, ours, theirs in zip(trainable, own, first, strict=True):
                if ours != theirs:
                    self._overwritten[id(tensor)] = tensor.detach().to(CPU, copy=True), theirs
        broadcast_tensors(group, tensors, source=0)

    def _add_roots(
        self, roots: list[nn.Module], ignored: Ignored, params: Collection[Tensor]
    ) -> dict[str, Tensor]:
        known = dict(self._tensors())
        for root in roots:
            self._add_root(root)
        self.follow(ignored)
        own = set(map(id, params))
        new = {name: t for name, t in self._tensors() if name not in known and id(t) not in own}
        for name in (name for name, tensor in new.items() if nn.parameter.is_lazy(tensor)):
            raise ValueError(f"{name} is not initialised yet. Run one forward pass first.")
        return new

    def _add_root(self, root: nn.Module) -> None:
        self._roots += 1
        self._modules[f"model{self._roots if self._roots > 1 else ''}"] = weakref.ref(root)

    def follow(self, ignored: Ignored | None = None, under_ddp: Collection[nn.Module] = ()) -> None:
        """Walk the models again, and see which parameters the open optimizers hold."""
        self._under_ddp.update((module, None) for module in submodules(under_ddp))
        modules = self.modules()
        self._modules = {name: weakref.ref(module) for name, module in modules.items()}
        modules = {name: each for name, each in modules.items() if each not in self._under_ddp}
        if ignored:
            for name, module in modules.items():
                self._ignored.update(f"{name}.{key}" for key in ignored.keys_in(module))
        self.buffers.follow(modules, self._ignored)
        self._held = _held_by_optimizers()
        seen = {key for each in list(_open) for key in each._parameters.index_of}
        self._places = {}
        for name, module in modules.items():
            for key, param in torch_private.own_parameters(module).items():
                if param is not None and id(param) not in seen and not is_distributed(param):
                    seen.add(id(param))
                    if f"{name}.{key}" not in self._ignored:
                        self._places[f"{name}.{key}"] = weakref.ref(module), key
        self.watch(self._hook)

    def refresh(self) -> None:
        """Catch up with optimizers that were dropped, and with groups that were edited."""
        if self._modules and self._held != _held_by_optimizers():
            self.follow()

    def modules(self) -> dict[str, nn.Module]:
        found: dict[str, nn.Module] = {}
        seen: set[int] = set()
        waiting = [(name, reference()) for name, reference in reversed(self._modules.items())]
        while waiting:
            name, module = waiting.pop()
            if module is not None and id(module) not in seen and name not in found:
                seen.add(id(module))
                found[name] = module
                children = list(torch_private.own_modules(module).items())
                waiting += ((f"{name}.{key}", child) for key, child in reversed(children))
        return found

    def is_ignored(self, name: str) -> bool:
        return name in self._ignored

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        for name, (reference, key) in self._places.items():
            if (module := reference()) is not None:
                param = torch_private.own_parameter(module, key)
                if isinstance(param, nn.Parameter) and id(param) not in self._parameters.index_of:
                    yield name, param

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Those that every rank has whole."""
        yield from (pair for pair in self.parameters() if can_be_copied(pair[1]))
        yield from self.buffers

    # Gradients.

    def watch(self, hook: Callable[[Tensor], None] | None) -> None:
        """A backward pass that reaches only these must begin a reduction too."""
        while self._hooks:
            self._hooks.pop().remove()
        self._hook = hook
        if hook is not None:
            for _, param in self.parameters():
                self._hooks += hook_gradient(param, hook)

    def trainable(self) -> dict[str, Tensor]:
        with torch_private.without_torch_function():
            return {name: param for name, param in self.parameters() if param.requires_grad}

    def unaveraged(self) -> dict[str, Tensor]:
        """The parameters whose gradient is new, or has been written since it was averaged."""
        found = {}
        for name, param in self.trainable().items():
            if (grad := param.grad) is not None and type(grad) is Tensor:
                averaged, version = self._averaged.get(name, (lambda: None, 0))
                if averaged() is not grad or torch_private.write_count(grad) != version:
                    found[name] = param
        return found

    def mark_averaged(self, name: str, grad: Tensor) -> None:
        self._averaged[name] = weakref.ref(grad), torch_private.write_count(grad)

    # The first comparison.

    def facts(self) -> dict[str, Fact]:
        """Waits for the device."""
        facts, buffers, are_equal = {}, dict(self.buffers), self.copied | self._compared
        for name, tensor in self._tensors():
            first = self._found.get(name)
            is_trained = tensor.requires_grad and name not in are_equal
            if name in buffers or name in self._found or is_trained:
                facts[name] = Fact(
                    kind=describe(tensor),
                    checksum=_read(_digests(tensor)),
                    first_checksum=None if first is None else _read(first),
                    is_buffer=name in buffers,
                    is_required=name in self._found,
                )
        return facts

    def choose_buffers(self, module: nn.Module, left: Collection[str] | None) -> None:
        """For an adapter, which sees to their first values: keep all but `left` equal, or none."""
        places = [name.rpartition(".") for name in left or ()]
        for path, each in module.named_modules():
            keys = {key for owner, _, key in places if owner == path}
            self.buffers.choices[each] = None if left is None else keys
        inside = set(map(id, module.modules()))
        if left is not None:
            self._add_root(module)
        self.follow()
        for name, each in self.modules().items():
            if id(each) in inside:
                for key, _ in torch_private.own_buffers(each).items():
                    self._found.pop(f"{name}.{key}", None)

    def end_comparison(self) -> None:
        self._compared.update(self.trainable())
        self.is_new, self.copied, self._found, self.ambiguous = False, set(), {}, set()
        self._overwritten.clear()

    def close(self) -> None:
        _open.discard(self)
        self.watch(None)
        self._modules, self._places = {}, {}
        self.buffers.follow({}, ())


def restore_own_values(params: Collection[Tensor]) -> None:
    """For the optimizer that takes these: undo another's copy of rank 0's, unless since written."""
    for replica in list(_open):
        for param in params if replica._overwritten else ():
            own, copied = replica._overwritten.pop(id(param), (None, None))
            if own is not None and can_be_copied(param) and _read(_digests(param)) == copied:
                param.data.copy_(own)


def follow_optimizers() -> None:
    """An optimizer has taken parameters, or given them up."""
    for replica in list(_open):
        replica.refresh()


def _held_by_optimizers() -> set[tuple[int, int]]:
    return {(id(each), len(each._parameters.params)) for each in list(_open)}


def _digests(tensor: Tensor) -> list[Tensor]:
    return [digest(part.detach()) for part in plain_parts(tensor)]


def _read(digests: list[Tensor]) -> list[int]:
    return [int(each) for each in digests]
