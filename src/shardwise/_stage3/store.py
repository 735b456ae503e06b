"""Weights that are sharded alike: where they lie, and how writes to them reach the shards.

A write stays in the rank's mirror until all ranks have made it. Each then keeps its slice of rank
0's value. So the shards change only at a meeting, and a rank may try something out alone.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn

from shardwise._comm.group import WEIGHT, GatherRequest, Group, OutOfStepError, PeerError, named
from shardwise._comm.replicated import broadcast_tensors
from shardwise._comm.sync import SyncPoint, fingerprint, gather_objects, sync_ranks
from shardwise._comm.topology import read_shard_groups
from shardwise._params.layout import BucketLayout, TensorSpec, flat_layout
from shardwise._params.options import Options
from shardwise._stage3.aliases import tensors_on
from shardwise._stage3.blocks import Blocks
from shardwise._stage3.gather import GatherBuffer, Gatherer
from shardwise._stage3.lost_writes import lost_write_message
from shardwise._stage3.parameter import is_sharded
from shardwise._stage3.weight import Weight, WeightShard, owns_its_memory, weight_of
from shardwise._utils import timeouts, torch_private
from shardwise._utils.devices import CPU, host_memory, on_device, wait_for
from shardwise._utils.strides import overlaps

# Larger than below stage 3, since the ranks meet before each bucket of gradients leaves.
_CPU_BUCKET_BYTES = 8 << 20
# A rank that has written more than this waits long for the others, lest it run out of memory.
_MOST_WRITTEN_BYTES = 256 << 20


class WeightStore:
    """Every rank has the same weights under the same numbers."""

    def __init__(self, group: Group, options: Options) -> None:
        """Collective."""
        self.group, self.options = group, options
        self.shard_groups = read_shard_groups(
            options.process_group, options.shard_group_size, group
        )
        self.weights: dict[int, Weight] = {}
        self.tracked: dict[Weight, None] = {}
        self.gatherer = Gatherer(group, self.shard_groups, options.transport, self._buffers_of)
        self.blocks = Blocks(self.gatherer, self._before_pass)
        # Inside `init_sharded`.
        self.is_building = False
        # The models whose blocks are hooked; and by id, their parameters that stay whole.
        self.models: dict[nn.Module, None] = {}
        self.replicated: dict[int, Tensor] = {}
        # What was on the meta device and is not sharded: by name, each tensor and its version then.
        self.uninitialised: dict[str, tuple[Tensor, int]] = {}
        self._is_filled, self._count, self._has_waited = True, 0, False
        # Writes that the other ranks turned out not to share, as the count at which they did.
        self._unshared: dict[Weight, int] = {}

    def add(self, param: nn.Parameter, meta: Tensor | None = None) -> Weight:
        """It stays whole until it is moved to a shard. One with a meta `meta` has no values yet."""
        if self.is_building and not owns_its_memory(param):
            param.data = param.data.clone()
        weight = self.weights[self._count] = Weight(param, self, self._count, meta)
        self._count += 1
        self._is_filled &= meta is None
        return weight

    def take(self, weight: Weight, other: "WeightStore") -> None:
        """Collective. From a store with other options."""
        if not weight.writes and not weight.is_uninitialised:
            weight.full_copy = other._all_gather(weight)
        other.remove(weight)
        self._lay_out([self.add(weight.param, weight.meta if weight.is_uninitialised else None)])

    def convert(self, weight: Weight, device: torch.device) -> None:
        """Collective. Move it to that device, where only its shard stays."""
        full = weight.unshard() if weight.writes else self._all_gather(weight)
        is_uninitialised = weight.is_uninitialised
        weight.assign(full.to(device))
        weight.is_uninitialised = is_uninitialised
        if _can_reshard(weight):
            self._reshard(weight)

    def replicate(self, weight: Weight) -> None:
        """Collective. It becomes an ordinary parameter."""
        if not weight.writes:
            weight.full_copy = self._all_gather(weight)
        self.remove(weight)

    def remove(self, weight: Weight) -> None:
        weight.restore()
        self.blocks.remove(weight)
        self.tracked.pop(weight, None)
        del self.weights[weight.number]
        if not self.weights:
            self.blocks.reshard_all()
            self.blocks.unhook()
            self.gatherer.close()

    def drop_unused(self) -> None:
        """Collective. Free the weights that the script has replaced, as by tying or resizing."""
        unused = [w.number for w in self.weights.values() if not w.is_trained and w.is_abandoned()]
        for number in set.intersection(*map(set, gather_objects(self.group, unused))):
            self.blocks.reshard_all()
            self.blocks.remove(weight := self.weights.pop(number))
            self.tracked.pop(weight, None)
            self.gatherer.pieces.pop(number, None)

    def on_copy(self, param: nn.Parameter) -> None:
        if self.is_building:
            self.add(param)

    # Reading.

    def _buffers_of(self, request: GatherRequest) -> list[GatherBuffer]:
        """Return the buffers that a request fills, or none if this rank lacks those weights."""
        if request.kind != WEIGHT:
            return self.blocks.blocks[request.number].buffers()
        weight = self.weights.get(request.number)
        return [] if weight is None else [GatherBuffer.of([weight])]

    def gather(self, weight: Weight) -> Tensor:
        """A new tensor, on any rank."""
        if (view := self.blocks.view_if_gathered(weight)) is not None:
            return view.clone()
        buffer = GatherBuffer.of([weight]).allocate()
        self.gatherer.start(WEIGHT, weight.number, [buffer])
        self.gatherer.finish()
        return buffer.view(weight)

    def _all_gather(self, weight: Weight) -> Tensor:
        self.gatherer.all_gather([buffer := GatherBuffer.of([weight]).allocate()])
        self.gatherer.finish()
        return buffer.view(weight)

    def _before_pass(self) -> None:
        for weight in list(self.tracked):
            weight.before_pass()
        self.reshard_idle()
        if not any(weight.is_trained for weight in self.weights.values()):  # so no step will come
            self.require_no_lost_write(waits=False)
        if self._is_filled and not self.uninitialised:
            return
        self._detect_all_writes()
        unfilled = [weight.name for weight in self.weights.values() if weight.is_uninitialised]
        unfilled += [name for name, each in self.uninitialised.items() if _is_untouched(*each)]
        if unfilled:
            raise RuntimeError(
                f"{unfilled[0]} was made on the meta device, and nothing has filled it "
                f"({len(unfilled)} such tensors). Load a checkpoint or initialise it. A buffer "
                "that no checkpoint holds must be computed again, or build the model under "
                "shardwise.init_sharded()."
            )
        self._is_filled, self.uninitialised = True, {}

    # Writing.

    def reshard_idle(self, keep: Collection[Weight] = ()) -> None:
        """Let go of mirrors that have served, and shard those that all ranks have written."""
        self.blocks.promote_escaped(keep)
        written = []
        for weight in list(self.tracked):
            if weight in keep:
                weight.detect_export_writes(thoroughly=False)
                continue
            weight.free_unused()
            is_shared = self._unshared.get(weight) != weight.writes
            if weight.writes and is_shared and not weight.is_viewed and _can_reshard(weight):
                written.append(weight)
        if torch_private.is_in_backward():
            return
        nbytes = sum(weight.meta.nbytes for weight in written)
        with suppress(PeerError):  # the others have ended, and this rank's own mirrors will do
            for weight in written:
                if not self._propose_write(
                    weight, self.is_building or nbytes > _MOST_WRITTEN_BYTES
                ):
                    return

    def _propose_write(self, weight: Weight, is_urgent: bool) -> bool:
        """Fold it, if every rank is about to. False if some rank has not come."""
        facts = fingerprint([self.gatherer.source.key, weight.writes, _describe(weight)])
        waits_long = is_urgent and not self._has_waited
        while self.group.size > 1:
            fields = {"number": weight.number, "facts": facts}
            sync_point = SyncPoint(
                self.group, "a write", fields, is_counted=False, is_optional=True
            )
            all_present = sync_point.wait(
                timeouts.URGENT_WRITE if waits_long else timeouts.NEGOTIATION, waits_long
            )
            if not all_present and self.group.sync_state.abandoned:
                self._has_waited |= waits_long
                return False
            self._has_waited = False
            if all_present and not sync_point.differs("number", "facts"):
                break
            if not all_present or sync_point.lowest("number") == weight.number:
                self._unshared[weight] = weight.writes
                return True
        self._reshard(weight)
        return True

    def _detect_all_writes(self) -> None:
        self.blocks.promote_escaped(())
        for weight in list(self.tracked):
            weight.detect_export_writes(thoroughly=True)
            weight.detect_writes()
            weight.defer_aliases()
            weight.free_unused()

    def _find_aliases(self) -> None:
        """On mirrors that were the script's own memory. It walks the heap, so it is done once."""
        if weights := [weight for weight in self.tracked if weight.may_have_unknown_aliases]:
            found = tensors_on([w.unshard() for w in weights], (w.full_copy for w in self.tracked))
            for weight, tensors in zip(weights, found, strict=True):
                weight.adopt_aliases(tensors)

    def _lost_write(self, waits: bool) -> str | None:
        self.blocks.check_escaped()
        number = self.blocks.lost_writes.take(waits)
        if number is None:
            return None
        return lost_write_message(
            self.weights[number].name if number in self.weights else "a weight"
        )

    def _tie(self) -> str | None:
        """Each would be stepped in its own shard, and one of the updates would be lost."""
        trained = [w for w in self.tracked if w.is_trained and w.full_copy is not None]
        for first, second in overlaps([weight.unshard() for weight in trained]):
            return (
                f"{trained[first].name} and {trained[second].name} overlap in memory, and sharding "
                "would untie them. Tie weights by using one Parameter in both places."
            )
        return None

    def require_no_lost_write(self, waits: bool) -> None:
        if message := self._lost_write(waits):
            raise RuntimeError(message)

    def has_writes(self) -> bool:
        """Whether this rank has written to a weight since the shards last had its value."""
        self._detect_all_writes()
        return any(weight.writes for weight in self.tracked)

    def agree_on_writes(self, waits: bool = True) -> list[Weight]:
        """Collective. Those that all ranks have written; raises if only some have written one.

        Unless it `waits` for the device, it may find a lost write only the next time.
        """
        self._detect_all_writes()
        self._find_aliases()
        lost = self._lost_write(waits) or self._tie()
        written = sorted((w for w in self.tracked if w.writes), key=lambda weight: weight.number)
        own = {weight.number: _describe(weight) for weight in written}
        facts = fingerprint([self.gatherer.source.key, own])
        sync_point = (
            sync_ranks(self.group, "writes", facts=facts, lost=bool(lost))
            if self.group.size > 1
            else None
        )
        if lost if sync_point is None else sync_point.highest("lost"):
            raise OutOfStepError(next(filter(None, gather_objects(self.group, lost))))
        if sync_point is None or not sync_point.differs("facts"):
            return written
        everyone = gather_objects(self.group, own)
        for number in sorted({number for theirs in everyone for number in theirs}):
            if len({theirs.get(number) for theirs in everyone}) > 1:
                self._require_undone(number, [theirs.get(number) for theirs in everyone])
        return [weight for weight in written if weight.writes]

    def _require_undone(self, number: int, kinds: list[str | None]) -> None:
        """Collective. A rank may have put back what it changed, as after evaluating an average."""
        weight = self.weights.get(number)
        can_compare = weight is not None and weight.fits_shard
        if weight is None or not all(gather_objects(self.group, can_compare)):
            raise OutOfStepError(
                f"The ranks have built or converted a sharded weight differently: by rank, they "
                f"have {kinds}. Build the same on every rank."
            )
        stored = self._all_gather(weight)
        has_changed = weight.writes > 0 and not torch.equal(stored, weight.unshard())
        if any(changed := gather_objects(self.group, has_changed)):
            raise OutOfStepError(
                f"Rank {changed.index(True)} has written to {weight.name}, but rank "
                f"{kinds.index(None)} has not. At stage 3 every rank must make the same write. To "
                "keep one rank's, make it inside shardwise.full_parameters(..., source=rank)."
            )
        weight.follow_shards(None)

    def commit_writes(self, source: int = 0, waits: bool = True) -> None:
        """Collective. Afterwards the shards hold every write, as that rank made it."""
        with named("Sharding the written weights"):
            for weight in filter(_can_reshard, self.agree_on_writes(waits)):
                self._reshard(weight, source)
        self._unshared.clear()

    def _reshard(self, weight: Weight, source: int = 0) -> None:
        if weight.fits_shard:
            assert weight.shard is not None
            self.move([(weight, weight.offset)], weight.shard, source)
        else:
            self._lay_out([weight], source)

    # Shards.

    def bucket_bytes(self, device: torch.device) -> float:
        """A GPU's host pays for each collective, so there a block is one bucket."""
        default = _CPU_BUCKET_BYTES if device == CPU else float("inf")
        return self.options.bucket_cap_mb * 2**20 if self.options.bucket_cap_mb else default

    def arrange(self) -> None:
        """Collective. Give the weights that no optimizer steps buckets that follow the blocks."""
        self.agree_on_writes()
        self._lay_out([w for w in self.weights.values() if not w.is_trained])

    def _lay_out(self, weights: Sequence[Weight], source: int = 0) -> None:
        for device in dict.fromkeys(weight.device for weight in weights):
            specs = [
                TensorSpec(w.number, w.meta.numel(), w.meta.itemsize, kind_of(w))
                for w in weights
                if w.device == device
            ]
            ranks = len(self.gatherer.router(device).holders)
            for layout in flat_layout(specs, ranks, self.bucket_bytes(device)):
                members = [self.weights[spec.index] for spec in layout.specs]
                if not all(w.fits_shard and w.shard and w.shard.layout == layout for w in members):
                    self.new_shard(layout, members, source)

    @torch.inference_mode(False)
    def new_shard(
        self, layout: BucketLayout, weights: Sequence[Weight], source: int = 0
    ) -> WeightShard:
        """Collective, after `agree_on_writes`. Move these weights to a bucket of that layout."""
        device = weights[0].device
        router = self.gatherer.router(device)
        position = router.positions[self.group.rank]
        start, stop = layout.bounds[position], layout.bounds[position + 1]
        flat = weights[0].meta.new_empty(stop - start)
        if self.options.offload_parameters:
            flat = host_memory(flat, device, lambda: self.nbytes() // len(router.holders))
        else:
            flat = torch.empty_like(flat, device=device)
        shard = WeightShard(layout, start, flat.zero_(), device)
        self.move(list(zip(weights, layout.offsets, strict=True)), shard, source)
        return shard

    def nbytes(self) -> int:
        return sum(weight.meta.nbytes for weight in self.weights.values())

    @torch.no_grad()
    def move(self, places: list[tuple[Weight, int]], shard: WeightShard, source: int = 0) -> None:
        """Collective. One weight is whole at a time, unless it was already."""
        for weight, offset in places:
            # Asked now, since the backend may hold on to what it has sent.
            is_done, full = weight.is_unwanted or not weight.is_viewed, None
            if weight.writes and not weight.is_uninitialised:
                full = weight.unshard().as_strided((weight.meta.numel(),), (1,))
                broadcast_tensors(self.group, [full], source)
            elif not weight.is_uninitialised:
                full = self._all_gather(weight).as_strided((weight.meta.numel(),), (1,))
            with self._changing_shards(weight.device, on_host=True):
                weight.shard, weight.offset, weight.kind_in_shard = shard, offset, weight.kind
                start, piece = weight.piece
                piece[:] = torch.nan if full is None else full[start : start + len(piece)]
                self.gatherer.pieces[weight.number] = piece
            for _, view in self.blocks.viewed([weight]):
                view.copy_(weight.unshard())
            del full
            weight.follow_shards(None, drop=is_done)
            self._unshared.pop(weight, None)

    @contextmanager
    def _changing_shards(self, device: torch.device, on_host: bool) -> Iterator[None]:
        self.blocks.reshard_all()
        if on_host:
            self.wait_for_copies()
        with on_device(device), self.gatherer.source.changing(device, is_collective=True):
            yield

    def wait_for_copies(self) -> None:
        for device in self.gatherer.devices() if self.options.offload_parameters else ():
            wait_for(device)

    @contextmanager
    def changing(self, weights: Collection[Weight], on_host: bool = False) -> Iterator[None]:
        """Collective, after `commit_writes`.

        The block writes the shards of these weights itself.
        """
        device = next((weight.device for weight in weights), CPU)
        with self._changing_shards(device, on_host):
            yield
        torch.autograd.graph.increment_version([weight.param for weight in weights])
        for weight in list(self.tracked):
            weight.is_pinned = False
        changed = set(weights)
        with torch.no_grad():
            for weight in weights:
                weight.is_uninitialised = False
                if weight.uses or weight in self.tracked:
                    weight.follow_shards(partial(self.gather, weight))
            for weight, view in self.blocks.viewed(changed):
                view.copy_(self.gather(weight))
            for weight in self.blocks.escaped_weights():
                weight.accept_version()


def kind_of(weight: Weight) -> tuple[torch.dtype, int]:
    """Weights of one kind may share a bucket."""
    return weight.meta.dtype, -1 if weight.block is None else weight.block.number


def store_of(param: Tensor) -> WeightStore:
    store = weight_of(param).store
    assert isinstance(store, WeightStore)
    return store


def stores_of(params: Iterable[Tensor]) -> list[WeightStore]:
    return list(dict.fromkeys(map(store_of, filter(is_sharded, params))))


def sharded_models(params: Sequence[Tensor]) -> list[nn.Module]:
    """The models that were sharded with any of these in them."""
    ids = set(map(id, params))
    known = (model for store in stores_of(params) for model in store.models)
    return [model for model in known if not ids.isdisjoint(map(id, model.parameters()))]


@contextmanager
def changing_shards(params: Collection[Tensor], on_host: bool = False) -> Iterator[None]:
    """`WeightStore.changing`, for sharded parameters of any stores."""
    with ExitStack() as stack:
        for store in stores_of(params):
            own = [weight_of(param) for param in params if store_of(param) is store]
            stack.enter_context(store.changing(own, on_host))
        yield


def _can_reshard(weight: Weight) -> bool:
    """One that `model.to(...)` has converted under an optimizer stays whole."""
    return weight.fits_shard or not weight.is_trained


def _describe(weight: Weight) -> str:
    shape, strides, dtype, device = weight.kind
    return f"shape {tuple(shape)}, strides {strides}, {dtype}, {device.type}"


def _is_untouched(tensor: Tensor, version: int) -> bool:
    is_nan = not tensor.is_floating_point() or bool(tensor.isnan().all())
    return tensor.numel() > 0 and torch_private.write_count(tensor) == version and is_nan
