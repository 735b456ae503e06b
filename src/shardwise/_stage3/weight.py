"""One stage-3 weight: where its shard lies, and the full copy that this rank may have of it."""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shardwise._params.layout import BucketLayout
from shardwise._stage3.aliases import Aliases, HostEntry, count_as_full_copy, full_copies_beside
from shardwise._stage3.parameter import (
    DATA,
    Read,
    ShardedParameter,
    UnshardedParameter,
    deferred,
    fill,
    is_sharded,
    placeholder,
)
from shardwise._stage3.saved import SavedWeights
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU, autocast_dtype, digest
from shardwise._utils.strides import is_dense


@dataclass(eq=False)
class WeightShard:
    """This rank's shard of one bucket of weights. It is in host memory if they are offloaded.

    16-bit weights are their `master` rounded, so `flat` is that very tensor, and is cast as it is
    sent. Before anything but a step writes to either, the store gives the weights memory of their
    own: a write to them may be undone, and must then have left the master exact.
    """

    layout: BucketLayout
    start: int
    flat: Tensor
    # Of the weights, and where they are used.
    dtype: torch.dtype
    device: torch.device
    master: Tensor | None = None
    # An optimizer steps it, so its layout must stay.
    is_trained: bool = False
    # That optimizer has gone on this rank. Another rank may not have collected it yet.
    is_orphan: bool = False

    def piece(self, offset: int, numel: int) -> tuple[int, Tensor]:
        """Return where this rank's part of a range of the bucket begins in it, and that part."""
        first, flat = offset - self.start, self.flat
        start, stop = (min(max(at, 0), flat.numel()) for at in (first, first + numel))
        return start - first if start < stop else 0, flat[start:stop]


class StoreLike(Protocol):
    """What a weight needs of its `WeightStore`, in store.py."""

    # The weights that have a full copy or an export.
    tracked: "dict[Weight, None]"
    is_building: bool

    def reshard_idle(self, keep: Collection["Weight"] = ()) -> None: ...
    def gather(self, weight: "Weight") -> Tensor: ...
    def on_copy(self, param: nn.Parameter) -> None: ...
    def require_no_lost_write(self, waits: bool) -> None: ...


@dataclass
class _Export:
    """The CPU copy that a state dict's entries live on. A write to it is one to the weight."""

    tensor: Tensor
    version: int
    digest: Tensor
    has_seen_pass: bool = False


class Weight:
    """One sharded parameter's record on this rank.

    Invariant: its value here is `full_copy` if there is one, and otherwise what the shards hold. A
    full copy is an ordinary tensor, made for use outside the weight's block, and kept while it is
    in use, viewed or written. So no write is lost: one to a gathered block makes a full copy too,
    and a written copy stays until the store has moved it into the shards.

    A write shows in the version counter; or, while others hold the memory, in a checksum.
    """

    @torch.inference_mode(False)
    def __init__(
        self, param: nn.Parameter, store: StoreLike, number: int, meta: Tensor | None
    ) -> None:
        """Take over a parameter, whose memory becomes the first full copy.

        One that was made on the meta device has no memory, and comes with a `meta` tensor of its
        layout.
        """
        self.param: Any = param
        self.store, self.number = store, number
        self.shard: WeightShard | None = None
        self.offset = 0
        # The block that gathers it, and its name in the model.
        self.block: Any = None
        self.name = f"a weight of shape {tuple(param.shape)}"
        self.full_copy: Tensor | None = None
        # How often the full copy has been found changed since the shards last had its value.
        self.writes = int(meta is None)
        # It was made on the meta device, and nothing has filled it.
        self.is_uninitialised = meta is not None
        # The script has taken its address, so the full copy must stay until the next update.
        self.is_pinned = False
        # Its module is inside `state_dict`.
        self.is_exporting = False
        # While it is bound: by how many users, the addresses of its data, and that data.
        self.uses, self.span = 0, range(0)
        self._bound: Tensor | None = None
        # The dtypes in which its block has been seen to use it. If that is only autocast's, the
        # block may travel rounded; its values are then here while it runs, and it is not bound.
        self.used_as: set[torch.dtype] = set()
        self.rounded: Tensor | None = None
        self._export: _Export | None = None
        # Set while others may hold the full copy's memory. Some writes show in nothing else.
        self._digest: Tensor | None = None
        self._version = 0
        self._aliases = Aliases()
        # If the full copy was the script's own memory: the tensors on it that cannot be deferred.
        self._holders: list[weakref.ref[Tensor]] | None = None
        # A search has just found that nothing needs the full copy, whatever else is in its storage.
        self.is_unwanted = False
        self._take_kind_of(self._set_full_copy(param.data) if meta is None else meta, param.device)
        self._holders = [] if meta is None else None
        self.kind_in_shard = self.kind
        vars(param)["sharded_weight"] = self
        self._set_data(None)

    def _take_kind_of(self, tensor: Tensor, device: torch.device) -> None:
        self.meta = torch.empty_like(tensor, device="meta")
        self.kind = (tensor.shape, self.meta.stride(), tensor.dtype, device)
        self._placeholder = placeholder(self.meta, device)

    def follow_shard_to(self, device: torch.device) -> None:
        """Take on the device to which its shard has moved. It must have no full copy."""
        self._take_kind_of(self.meta, device)
        self.kind_in_shard = self.kind
        self._set_data(None)

    @property
    def device(self) -> torch.device:
        return self.kind[3]

    @property
    def is_trained(self) -> bool:
        return self.shard is not None and self.shard.is_trained

    @property
    def fits_shard(self) -> bool:
        """Whether it still has the shape, strides, dtype and device that its shard was made for."""
        return self.shard is not None and self.kind == self.kind_in_shard

    @property
    def piece(self) -> tuple[int, Tensor]:
        """The offset of this rank's first element, and its elements in memory order.

        They are the master's, unrounded, if that is the shard.
        """
        assert self.shard is not None
        return self.shard.piece(self.offset, self.meta.numel())

    # In use.

    def _set_data(self, tensor: Tensor | None) -> None:
        """Point the parameter at `tensor`, or with None at the placeholder."""
        param, self._bound = self.param, tensor
        param.__class__ = UnshardedParameter
        with torch_private.ignoring_negation():
            DATA.__set__(param, self._placeholder if tensor is None else tensor)
        if tensor is None:
            param.__class__ = ShardedParameter
        address = 0 if tensor is None else tensor.data_ptr()
        self.span = range(address, address and address + self.meta.nbytes)

    def bind(self, gathered: Tensor | None = None) -> None:
        """Give the parameter its full data until `unbind`: its full copy, or else `gathered`."""
        self.uses += 1
        if self.uses == 1:
            self._set_data(gathered if self.full_copy is None else self.full_copy)
            if self.full_copy is None:
                self.accept_version()

    def watch(self) -> Callable[[], bool]:
        """Checksum the bound data.

        The result keeps any write since, and tells whether there was one.
        """
        before = digest(DATA.__get__(self.param))

        def keep_write() -> bool:
            if torch.equal(before, digest(DATA.__get__(self.param))):
                return False
            self.unshard()
            self.mark_written()
            return True

        return keep_write

    def unbind(self) -> None:
        """End one use.

        After the last, keep any write as a full copy, and put the placeholder back.
        """
        self.uses -= 1
        if self.uses or not is_sharded(self.param):
            return
        param = self.param
        is_written = self.has_new_version
        is_reshaped = is_written and (param.shape, param.stride()) != self.kind[:2]
        if is_reshaped or param.data_ptr() != self.span.start:  # as by `t_` and `set_`
            self.assign(DATA.__get__(param))
        elif is_written:
            self.unshard()
        self._set_data(None)
        if self.full_copy is not None and self.is_viewed:
            self.watch_memory()
        if self.full_copy is not None and (is_written or self.is_viewed):
            self._update_export(self.unshard)

    @staticmethod
    @contextmanager
    def using(weights: Sequence["Weight"], is_shared: bool) -> Iterator[None]:
        """Unshard weights for code outside their blocks. With `is_shared`, it may write unseen."""
        require_eager(weights)
        stack = ExitStack()
        try:
            with torch_private.hidden_from_checkpointing():
                for store in dict.fromkeys(weight.store for weight in weights if not weight.uses):
                    store.reshard_idle(keep=set(weights))
                for weight in weights:
                    weight.detect_export_writes(thoroughly=not weight.uses)
                    if is_shared:
                        weight.defer_entries()
                        weight.watch_memory()
                    elif not weight.uses:
                        weight.unshard()
                    weight.bind()
                    stack.callback(weight.unbind)
            if weights and torch_private.may_hook_saved_tensors():
                hooks = SavedWeights(weights, Weight.read, defer=True)
                if torch.is_grad_enabled():
                    stack.enter_context(hooks.in_force())
                else:
                    hooks.stand_in()
            yield
        finally:
            with torch_private.hidden_from_checkpointing():
                stack.close()

    @staticmethod
    def call_rounded(weights: Sequence["Weight"], call: Callable[[], Tensor]) -> Tensor | None:
        """Run a function of autocast's on rounded weights, or return None if it needs exact ones.

        Each is widened again, so that autocast, autograd and checkpointing see the usual
        operations. Rounding twice gives what rounding once does.
        """
        rounded = [w.rounded for w in weights if w.rounded is not None and w.full_copy is None]
        dtype = autocast_dtype(weights[0].device)
        if len(rounded) < len(weights) or any(each.dtype != dtype for each in rounded):
            return None
        with ExitStack() as stack:
            with torch_private.hidden_from_checkpointing():
                for weight, values in zip(weights, rounded, strict=True):
                    weight.bind(values.to(weight.meta.dtype))
                    stack.callback(weight.unbind)
            result = call()
            with torch_private.hidden_from_checkpointing():
                stack.close()
        return result if result.dtype == dtype else None

    def need_exact(self) -> None:
        """Keep its block from travelling rounded again, if it is running so now."""
        if self.rounded is not None:
            self.used_as.add(self.meta.dtype)

    def read(self, dtype: torch.dtype) -> tuple[Tensor, int]:
        """Return the full weight for backward, and its offset in its storage."""
        if is_sharded(self.param):
            self.store.reshard_idle(keep=[self])
            full = self.unshard()
        else:  # it has been restored since
            full = self.param.detach()
        return full, int(full.storage_offset())

    # The full copy.

    @torch.inference_mode(False)
    def unshard(self) -> Tensor:
        """Return the full copy, and first make it from the gathered block or by a gather."""
        if self.full_copy is None and self._bound is not None:
            version = self._version  # a write to the block's memory is yet to be detected
            self._set_data(self._set_full_copy(self._bound.clone()))
            self._version = version
        elif self.full_copy is None:
            self.need_exact()
            self._set_full_copy(self.store.gather(self))
        assert self.full_copy is not None
        return self.full_copy

    def _set_full_copy(self, tensor: Tensor) -> Tensor:
        if tensor is not self.full_copy:
            self._holders, self.is_unwanted = None, False
            if not owns_its_memory(tensor):
                count_as_full_copy(tensor)
        self.full_copy, self._digest, self.store.tracked[self] = tensor, None, None
        self.accept_version()
        return tensor

    @property
    def has_new_version(self) -> bool:
        """Whether torch has counted a write to it, or to a view, that is yet to be detected."""
        return bool(torch_private.write_count(self.param) != self._version)

    def accept_version(self) -> None:
        self._version = torch_private.write_count(self.param)

    def adopt_view(self, view: Tensor) -> None:
        """Make the weight's place in a gathered block, which the script views, its full copy."""
        is_written = self.has_new_version
        self._set_full_copy(view)
        self.watch_memory()
        if is_written:
            self.mark_written()

    @property
    def is_viewed(self) -> bool:
        """Whether anything but this record may hold the full copy's memory."""
        if self.uses or self.is_pinned or self.full_copy is None:
            return self.uses > 0 or self.is_pinned
        count = torch_private.view_count(self.full_copy)
        return count > 1 and count > len(full_copies_beside(self.full_copy))

    def watch_memory(self) -> None:
        """Checksum the full copy from now on, since others may write to it uncounted."""
        if self._digest is None:
            self._digest = digest(self.unshard())

    @torch.inference_mode(False)
    def assign(self, value: Tensor) -> None:
        """Serve `param.data = value`, which `model.to(...)` does too."""
        if value.layout != torch.strided or value.is_meta or type(value) is not Tensor:
            raise RuntimeError(
                f"The data of {self.name} is sharded, and can be replaced only by a plain, dense "
                "tensor. Convert the model before you shard it, or after optimizer.close()."
            )
        is_alike = (value.shape, value.dtype) == (self.meta.shape, self.meta.dtype)
        # Part of a gathered block, or of a file that is being loaded, would keep all of that.
        is_transient = self.store.is_building or (self.uses > 0 and self.full_copy is None)
        if is_alike and self.is_trained and value.stride() != self.kind[1]:
            value = torch.empty_like(self.meta, device=value.device).copy_(value)
        elif value.is_inference() or not (frees_its_memory if is_transient else is_dense)(value):
            value = value.clone()
        if self.full_copy is None or not value.is_set_to(self.full_copy):
            self._aliases.release()
            self._export = None
        self._take_kind_of(self._set_full_copy(value), value.device)
        self._holders = None if owns_its_memory(value) else []
        self._set_data(value if self._bound is not None else None)
        self.mark_written()
        if self.is_viewed:
            self.watch_memory()

    def mark_written(self) -> None:
        self.writes += 1
        self.is_uninitialised = False
        self._update_export(self.unshard)

    def defer_entries(self) -> None:
        """Defer the state dict's entries, since something is about to get the full copy."""
        self._update_export()

    def detect_writes(self) -> None:
        """Mark the weight as written if its version counter or its checksum has changed."""
        if self.full_copy is None and self._bound is None:
            return
        has_changed = self.has_new_version
        if has_changed:
            self.unshard()
        if self._digest is not None:
            before, self._digest = self._digest, digest(self.unshard())
            has_changed |= not torch.equal(before, self._digest)
        self.accept_version()
        if has_changed:
            self.mark_written()

    def follow_shards(self, read: Callable[[], Tensor] | None, drop: bool = False) -> None:
        """Record that the shards now have this weight's value, and free a copy that nobody views.

        With `read` the value is new, and a copy that is viewed is refilled from it.
        """
        self.writes = 0
        if self.is_viewed and not (drop and not self.uses):
            if read:
                self.unshard().copy_(read())
                read = self.unshard
            self._set_full_copy(self.unshard())
            self.watch_memory()
        else:
            self.full_copy = self._digest = None
        if read:
            self._update_export(read)

    def free_unused(self) -> None:
        """Detect the writes that are cheap to detect, and free the copies that nobody needs."""
        self.detect_export_writes(thoroughly=False)
        if self.full_copy is not None and not self.is_viewed:
            self.detect_writes()
            self._digest = None
            if not self.writes:
                self.full_copy = None
        if self.full_copy is None and self._export is None:
            del self.store.tracked[self]

    def is_abandoned(self) -> bool:
        """Tell whether nothing else refers to the parameter. A new one then takes its place."""
        if self.is_viewed:
            return False
        param, self.param = weakref.ref(self.param), None
        self.param = param()
        if self.param is not None:
            return False
        self.param = nn.Parameter(self.meta.new_empty(0, device=self.device), requires_grad=False)
        vars(self.param)["sharded_weight"] = self
        self._set_data(None)
        self.accept_version()
        return True

    def restore(self) -> None:
        """Make it an ordinary parameter again, with the full copy for its memory."""
        self.defer_entries()
        self._set_data(self.full_copy)
        self.param.__class__ = nn.Parameter
        del self.param.sharded_weight, self._placeholder

    def on_copy(self, param: nn.Parameter) -> None:
        self.store.on_copy(param)

    # Aliases.

    @property
    def may_have_unknown_aliases(self) -> bool:
        """Whether its full copy was the script's own memory, and something unknown views it."""
        is_needed = self._holders is None or any(each() is not None for each in self._holders)
        return self.full_copy is not None and not is_needed and not self.uses and self.is_viewed

    def adopt_aliases(self, found: Sequence[tuple[Tensor, bool]]) -> None:
        """Take on all the tensors that overlap the full copy.

        Any that cannot be deferred keeps it.
        """
        first = self.unshard().storage_offset()
        for tensor in (tensor for tensor, can_defer in found if can_defer):
            place = tensor.shape, tensor.stride(), int(tensor.storage_offset() - first)
            self._aliases.add(tensor, partial(_read_view, self.param, place))
        self._holders = [weakref.ref(tensor) for tensor, can_defer in found if not can_defer]
        self.defer_aliases()
        # Its neighbours in the storage may still count as views, and so may a graph's tensors.
        self.is_unwanted = not self._holders
        if self.is_unwanted and not self.writes:
            self.full_copy = self._digest = None

    def defer_aliases(self) -> None:
        """Defer the aliases on the full copy, once writes are detected, so it can be freed."""
        if self.full_copy is not None:
            self._aliases.defer(self.full_copy)

    def view_for(self, tensor: Tensor, read: Read) -> Tensor:
        """Return the full copy, for that alias to live on."""
        self.store.reshard_idle(keep=[self])
        self._aliases.add(tensor, read)
        self.watch_memory()
        self.defer_entries()
        return self.unshard()

    # State dicts.

    def state_dict_entry(self) -> Tensor:
        """Return its entry for a state dict.

        Until the model is complete it stays deferred, since loaders then want only the names.
        """
        self.is_exporting = False
        entry = deferred(self.meta, CPU, partial(_read_entry, self.param))
        if self.block is not None:
            self.store.require_no_lost_write(waits=True)
            fill(entry)
        return entry

    def _exported(self, tensor: Tensor, read: Read) -> Tensor:
        """Return a CPU tensor for an entry.

        It is one memory until the weight changes, as ties need.
        """
        self.store.reshard_idle(keep=[self])
        self.detect_export_writes(thoroughly=False)
        self.detect_writes()
        if (
            self._export is None
            and self.device == CPU
            and self.full_copy is not None
            and self.is_viewed
        ):
            return self.view_for(tensor, read).data
        if self._export is None:
            source = self.store.gather(self) if self.full_copy is None else self.full_copy
            copy = source.to(CPU, copy=source is self.full_copy).data
            self._export, self.store.tracked[self] = _Export(copy, 0, digest(copy)), None
        self._aliases.add(tensor, read)
        entry = self._export.tensor.detach()
        entry.__class__ = Tensor if self.device == CPU else HostEntry
        return entry

    def detect_export_writes(self, thoroughly: bool) -> None:
        """Carry a write to a state dict's entry over to the weight.

        Unless `thoroughly`, it takes a checksum only if the version has moved or the entry is gone.
        """
        if (export := self._export) is None:
            return
        is_held = torch_private.shares_memory(export.tensor)
        version, export.version = export.version, torch_private.write_count(export.tensor)
        if thoroughly or not is_held or version != export.version:
            before, export.digest = export.digest, digest(export.tensor)
            if not torch.equal(before, export.digest):
                if self.full_copy is None and self._bound is None:
                    self._set_full_copy(torch.empty_like(self.meta, device=self.device))
                self.unshard().copy_(export.tensor)
                self._digest = None if self._digest is None else digest(self.unshard())
                self.writes, self.is_uninitialised = self.writes + 1, False
        if not is_held:
            self._export = None

    def before_pass(self) -> None:
        """Detect writes through aliases, by which a script may have filled the model."""
        if self._export is not None and not self._export.has_seen_pass:
            self._export.has_seen_pass = True
            self.detect_export_writes(thoroughly=True)
        if self.full_copy is not None and self._aliases.on(self.full_copy):
            self.detect_writes()
            self.defer_aliases()

    def _update_export(self, read: Callable[[], Tensor] | None = None) -> None:
        """Defer the entries of a weight that has changed, and refill views of them from `read`."""
        if (export := self._export) is None:
            return
        self._aliases.defer(export.tensor)
        if not torch_private.shares_memory(export.tensor):
            self._export = None
        elif read is not None:
            export.tensor.copy_(read())
            export.version = torch_private.write_count(export.tensor)
            export.digest, export.has_seen_pass = digest(export.tensor), False


def _read_entry(param: Tensor, entry: Tensor) -> Tensor:
    if not is_sharded(param):
        return param.detach()
    return weight_of(param)._exported(entry, partial(_read_entry, param))


def _read_view(param: Tensor, place: tuple[Any, ...], view: Tensor) -> Tensor:
    shape, strides, offset = place
    again = partial(_read_view, param, place)
    full = weight_of(param).view_for(view, again) if is_sharded(param) else param.data
    return full.as_strided(shape, strides, full.storage_offset() + offset).data


def require_eager(weights: Sequence[Weight]) -> None:
    """Raise under a trace, which would record the gather, and under torch.func's grad."""
    is_traced = torch_private.is_tracing() or torch_private.is_differentiating_functionally()
    if is_traced and any(weight.full_copy is None and not weight.uses for weight in weights):
        raise RuntimeError(
            "Sharded weights cannot be gathered under torch.jit.trace, or under torch.func's grad, "
            "vjp and jvp. Do this on copy.deepcopy(model), which is an ordinary, whole model."
        )


def weight_of(param: Tensor) -> Weight:
    weight: Weight = vars(param)["sharded_weight"]
    return weight


def frees_its_memory(tensor: Tensor) -> bool:
    """Tell whether dropping a tensor frees all its bytes, and no more are kept while it lives.

    A tensor in a mapped file does not: each page that is written stays until the file is closed.
    """
    return owns_its_memory(tensor) and tensor.untyped_storage().resizable()


def owns_its_memory(tensor: Tensor) -> bool:
    """Tell whether a tensor fills its storage. Otherwise its neighbours count as views of it."""
    return is_dense(tensor) and tensor.untyped_storage().nbytes() == tensor.nbytes
