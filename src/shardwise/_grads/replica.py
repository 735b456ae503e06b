"""The rest of an optimizer's models: the buffers, and the parameters that it does not hold.

DDP makes these equal at the start, keeps the buffers so, and averages the gradients. Without DDP,
the optimizer does. This module is one rank's bookkeeping, and replica_sync.py moves the values.
"""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._comm.group import Group
from shardwise._comm.replicated import broadcast_tensors
from shardwise._comm.sync import broadcast_object, describe, fingerprint
from shardwise._params.distribution import dtensors_in
from shardwise._params.models import Models
from shardwise._params.parameters import Parameters
from shardwise._params.validation import can_be_copied, is_distributed
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU, digest
from shardwise._utils.modules import IGNORE_LIST, Ignored, hook_gradient, submodules
from shardwise._utils.subclasses import plain_parts

# A module's name, the module, and the keys of its buffers to leave alone.
_Module = tuple[str, "weakref.ref[nn.Module]", Collection[str]]

# An optimizer's id, and a tensor's name.
Key = tuple[int, str]
# The replicas of the open optimizers, on any process group.
_open: "weakref.WeakSet[Replica]" = weakref.WeakSet()


class Buffers:
    """A model's buffers, and which of them may have been written since they were last broadcast.

    Only those travel, so masks and rotary tables cost nothing. Neither BatchNorm's kernel nor a
    write through `.data` moves a version counter, and comparing values would make the host wait. So
    the storage itself is watched for writes.
    """

    def __init__(self, are_synced: bool) -> None:
        self._are_synced = are_synced
        self._all: list[_Module] = []
        # The modules with buffers; and the others' dictionaries, to see at once if one gains any.
        self._with_buffers: list[_Module] = []
        self._empty: list[Collection[str]] = []
        # An adapter's choices: by module, the keys to leave alone, or None for all.
        self.choices = WeakIdKeyDictionary()
        # The buffers that the first pass changed. A CUDA graph may go on writing them unseen.
        self.always_due: set[str] = set()

    def follow(self, modules: Mapping[str, nn.Module], ignored: Collection[str]) -> None:
        self._all = []
        keys: dict[str, set[str]] = {}
        for path, _, key in (name.rpartition(".") for name in ignored):
            keys.setdefault(path, set()).add(key)
        for name, module in modules.items():
            left = self.choices.get(module, () if self._are_synced else None)
            if left is not None:
                self._all.append((name, weakref.ref(module), {*left, *keys.get(name, ())}))
        self._sort()

    def _sort(self) -> None:
        self._with_buffers, self._empty = [], []
        for name, reference, left in self._all:
            if (module := reference()) is None:
                continue
            if own := torch_private.own_buffers(module):
                self._with_buffers.append((name, reference, left))
            else:
                self._empty.append(own)

    def _registered(self) -> Iterator[tuple[str, Tensor]]:
        if any(self._empty):
            self._sort()
        for name, reference, left in self._with_buffers:
            if (module := reference()) is not None:
                for key, buffer in torch_private.own_buffers(module).items():
                    if buffer is not None and key not in left:
                        yield f"{name}.{key}", buffer

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return (pair for pair in self._registered() if can_be_copied(pair[1]))

    def due(self, after_backward: bool) -> dict[str, Tensor]:
        """Return the buffers that must be broadcast, by name."""
        due = {}
        for name, buffer in self._registered():
            is_always_due = after_backward and name in self.always_due
            is_plain = type(buffer) is Tensor and torch_private.has_storage(buffer)
            if is_plain and not is_always_due and torch_private.is_unwritten(buffer):
                continue
            if can_be_copied(buffer) and (is_always_due or _may_have_changed(buffer)):
                due[name] = buffer
        return due


def mark_equal(buffer: Tensor) -> None:
    """Record that a buffer is equal on all ranks, until it is next written."""
    for part in plain_parts(buffer):
        torch_private.watch_for_writes(part)


def _may_have_changed(buffer: Tensor) -> bool:
    return buffer.numel() > 0 and not all(map(torch_private.is_unwritten, plain_parts(buffer)))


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
    """The tensors of an optimizer's models that no sharded optimizer holds.

    Invariant: each has the same name on every rank, since the ranks have agreed on the outermost
    modules and their order. A tensor is known by its module and key, and modules are held weakly.
    So a tensor that is replaced is followed, and a model that holds its own optimizer can still be
    freed.
    """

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
        """Take on the models of the new `params`, and return the tensors to copy from rank 0."""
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
        """Broadcast these tensors. Collective.

        A parameter's own values are kept for now, as an optimizer on another group may yet take it,
        as for an expert.
        """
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
        """Yield the parameters and buffers that every rank has in full."""
        yield from (pair for pair in self.parameters() if can_be_copied(pair[1]))
        yield from self.buffers

    def require_dtensors_held(self) -> None:
        """Raise if a DTensor has a gradient that no sharded optimizer averages."""
        held = {key for each in list(_open) for key in each._parameters.index_of}
        roots = [each for name, each in self.modules().items() if "." not in name]
        for name, tensor in dtensors_in(roots).items():
            if id(tensor) not in held and name not in self._ignored and tensor.grad is not None:
                raise ValueError(
                    f"{name} is a DTensor that no sharded optimizer holds, so nothing averages its "
                    "gradient. Give it to one, or freeze it. If the script averages it, list it in "
                    f"model.{IGNORE_LIST}."
                )

    # Gradients.

    def watch(self, hook: Callable[[Tensor], None] | None) -> None:
        """Hook the parameters, since a pass that reaches only these must begin a reduction too."""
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
        """Return the parameters whose gradient is new, or was written since it was averaged."""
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
        """Return what the ranks compare of each tensor. It waits for the device."""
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
        """Keep a module's buffers equal but for `left`, or with None keep none equal.

        It is for an adapter, which sees to their first values itself.
        """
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


class Due:
    """The tensors of some replicas that must be averaged or broadcast, as this rank sees it."""

    def __init__(self) -> None:
        # The optimizers whose replicas the ranks have not compared yet.
        self.new: list[int] = []
        self.params: dict[Key, Tensor] = {}
        self.buffers: dict[Key, Tensor] = {}
        # Several optimizers may share a model.
        self._seen: set[int] = set()

    def add(self, optimizer_id: int, replica: Replica, after_backward: bool) -> None:
        if replica.refusal:
            return
        if replica.is_new:
            self.new.append(optimizer_id)
        due = replica.unaveraged(), replica.buffers.due(after_backward)
        for found, tensors in zip((self.params, self.buffers), due, strict=True):
            for name, tensor in tensors.items():
                if id(tensor) not in self._seen:
                    self._seen.add(id(tensor))
                    found[optimizer_id, name] = tensor

    @property
    def checksum(self) -> int:
        """A hash of the list that fits a signed 32-bit number, or 0 if nothing is due."""
        if not (self.new or self.params or self.buffers):
            return 0
        grads = [(key, form_of(param.grad)) for key, param in self.params.items()]
        buffers = [(key, form_of(buffer)) for key, buffer in self.buffers.items()]
        return 1 + fingerprint([self.new, grads, buffers]) % (2**31 - 1)


def form_of(tensor: Any) -> tuple[Any, ...]:
    """Return a tensor's shape, its dtype, and whether it is sparse."""
    with torch_private.without_torch_function():
        return tuple(tensor.shape), tensor.dtype, tensor.is_sparse


def restore_own_values(params: Collection[Tensor]) -> None:
    """Undo another optimizer's broadcast of these parameters, unless they were written since."""
    for replica in list(_open):
        if not replica._overwritten:
            continue
        for param in params:
            own, copied = replica._overwritten.pop(id(param), (None, None))
            if own is not None and can_be_copied(param) and _read(_digests(param)) == copied:
                param.data.copy_(own)


def follow_optimizers() -> None:
    """Update every replica, after an optimizer has taken parameters or given them up."""
    for replica in list(_open):
        replica.refresh()


def _held_by_optimizers() -> set[tuple[int, int]]:
    return {(id(each), len(each._parameters.params)) for each in list(_open)}


def _digests(tensor: Tensor) -> list[Tensor]:
    return [digest(part.detach()) for part in plain_parts(tensor)]


def _read(digests: list[Tensor]) -> list[int]:
    return [int(each) for each in digests]
