"""The weight store: where sharded weights lie, and how the script's writes reach the shards."""

import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from shardwise._comm.control import PeerError
from shardwise._comm.group import Group, OutOfStepError, named
from shardwise._comm.late_ranks import log_route
from shardwise._comm.plan import ROUNDINGS, WEIGHT, Step
from shardwise._comm.replicated import broadcast_tensors
from shardwise._comm.sync import SyncPoint, fingerprint, gather_objects, sync_ranks
from shardwise._comm.topology import read_shard_groups
from shardwise._params.layout import BucketLayout, TensorSpec, flat_layout
from shardwise._params.options import Options
from shardwise._stage3.aliases import tensors_on
from shardwise._stage3.blocks import Blocks
from shardwise._stage3.gather import GatherBuffer, Gatherer, lost_write_message
from shardwise._stage3.parameter import is_sharded
from shardwise._stage3.weight import Weight, WeightShard, frees_its_memory, weight_of
from shardwise._utils import timeouts, torch_private
from shardwise._utils.devices import CPU, as_words, digest, host_memory, on_device, wait_for
from shardwise._utils.heap import release_freed_memory
from shardwise._utils.strides import overlaps

# Larger than below stage 3, since each bucket of gradients may be launched at a sync point.
_CPU_BUCKET_BYTES = 8 << 20
# A rank that writes to a larger model waits long for the others, lest it run out of memory.
_LARGE_BYTES = 256 << 20
# The use of one weight looks at this many of the newest tracked ones, and as many of the rest. A
# loop over all weights, as in `state_dict`, then takes linear time.
_LOOKED_AT = 4
# The heap is trimmed each time that weights of this many bytes have moved to their shards.
_TRIM_BYTES = 16 << 20
_KEEPS_WRITES = "keeps the weights that it has written unsharded"


class PassListener(Protocol):
    """A `Coordinator`, which frees cleared gradients before a forward pass."""

    def before_pass(self) -> None: ...


class WeightStore:
    """The weights that are sharded over one group with the same options.

    Every rank has the same parameters under the same numbers, since all make them in one order.

    Invariant: the shards change only after a sync point. A write stays in the rank's full copy
    until all ranks have proposed the same values, or until a step or a checkpoint commits it, and
    each rank then keeps its slice of rank 0's. So a remote read finds the shards steady, and a rank
    may try something out alone. A new parameter is a written full copy that has no shard yet.
    """

    def __init__(self, group: Group, options: Options) -> None:
        """Collective."""
        self.group, self.options = group, options
        self.shard_groups = read_shard_groups(
            options.process_group, options.shard_group_size, group
        )
        self.weights: dict[int, Weight] = {}
        # The weights that have a full copy or an export, in the order in which they got it.
        self.tracked: dict[Weight, None] = {}
        # By number, so that a weight which is dropped is freed: those that were used last, and
        # those whose turn to be looked at is still to come.
        self._recent: list[int] = []
        self._due: list[int] = []
        self.gatherer = Gatherer(group, self.shard_groups, options.transport, self._buffers_of)
        self.blocks = Blocks(self.gatherer, self._before_pass)
        self.blocks.keeps_for_backward = not options.reshard_after_forward
        # Those that train these weights.
        self.pass_listeners: weakref.WeakSet[PassListener] = weakref.WeakSet()
        # The shards that have been written, or whose masters have, since the last pass.
        self._separated: dict[WeightShard, None] = {}
        # Inside `init_sharded`.
        self.is_building = False
        # The models whose blocks are hooked; and by id, their parameters that stay replicated.
        self.models: dict[nn.Module, None] = {}
        self.replicated: dict[int, Tensor] = {}
        self.number_of_replicated: dict[int, int] = {}
        # What was on the meta device and is not sharded: by name, each tensor and its version then.
        self.uninitialised: dict[str, tuple[Tensor, int]] = {}
        self._is_filled, self._count = True, 0
        self._added_bytes = self._freed_bytes = 0
        # Writes that the other ranks turned out not to share, as the count at which they did.
        self._unshared: dict[Weight, int] = {}

    def new_number(self) -> int:
        self._count += 1
        return self._count - 1

    def add(
        self, param: nn.Parameter, meta: Tensor | None = None, number: int | None = None
    ) -> Weight:
        """Take over a parameter. It keeps its memory until it is moved to a shard.

        One that comes with a `meta` tensor has no values yet. `number` is from `new_number`.
        """
        if self.is_building and not frees_its_memory(param):
            param.data = param.data.clone()
        number = self.new_number() if number is None else number
        weight = self.weights[number] = Weight(param, self, number, meta)
        self._added_bytes += weight.meta.nbytes
        self._is_filled &= meta is None
        return weight

    def add_replicated(self, param: Tensor, number: int | None = None) -> None:
        """Record a parameter that every rank keeps whole."""
        if id(param) not in self.replicated:
            self.replicated[id(param)] = param
            self.number_of_replicated[id(param)] = self.new_number() if number is None else number

    def sort(self) -> None:
        """Put the parameters in the order of their numbers, which collectives over them follow."""
        self.weights = dict(sorted(self.weights.items()))
        ids = sorted(self.replicated, key=self.number_of_replicated.__getitem__)
        self.replicated = {key: self.replicated[key] for key in ids}

    def take(self, weight: Weight, other: "WeightStore") -> None:
        """Move a weight here from a store with other options. Collective."""
        if not weight.writes and not weight.is_uninitialised:
            weight.full_copy = other._all_gather(weight)
        other.remove(weight)
        self._lay_out([self.add(weight.param, weight.meta if weight.is_uninitialised else None)])

    def convert(self, weight: Weight, device: torch.device) -> None:
        """Move a weight to that device, where only its shard stays. Collective."""
        full = weight.unshard() if weight.writes else self._all_gather(weight)
        is_uninitialised = weight.is_uninitialised
        weight.assign(full.to(device))
        weight.is_uninitialised = is_uninitialised
        if _can_reshard(weight):
            self._reshard(weight)

    def move_from_cpu(self, device: torch.device) -> None:
        """Move the weights that were built on the CPU to `device`. Collective.

        Each rank moves its own shard, so only a weight that the script still views travels again.
        """
        self.reshard_idle()
        on_cpu = [weight for weight in self.weights.values() if weight.device == CPU]
        own = {weight.number for weight in on_cpu if weight in self.tracked}
        in_use = set.union(*gather_objects(self.group, own))
        self.gatherer.router(device)
        for weight in on_cpu:
            shard = weight.shard
            if shard is None or len(shard.layout.specs) > 1 or weight.number in in_use:
                self.convert(weight, device)
                continue
            with self._changing_shards(device, on_host=False), torch.inference_mode(False):
                shard.flat = self._new_flat(shard.flat, device).copy_(shard.flat)
                shard.device = device
                weight.follow_shard_to(device)

    def replicate(self, weight: Weight) -> None:
        """Make a weight an ordinary parameter on every rank. Collective."""
        if not weight.writes:
            weight.full_copy = self._all_gather(weight)
        self.remove(weight)

    def remove(self, weight: Weight) -> None:
        """Restore a weight's parameter. The last to go closes the store."""
        weight.restore()
        self.blocks.remove(weight)
        self.tracked.pop(weight, None)
        del self.weights[weight.number]
        if not self.weights:
            self.blocks.reshard_all()
            self.blocks.unhook(self.blocks.hooks)
            self.gatherer.close()

    def drop_unused(self) -> None:
        """Free the weights that the script has replaced, as by tying or resizing. Collective."""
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

    def _buffers_of(self, request: Step) -> list[GatherBuffer]:
        """Return the buffers that a request fills, or none if this rank lacks those weights."""
        if request.kind != WEIGHT:
            return self.blocks.blocks[request.number].buffers(ROUNDINGS[request.rounding])
        weight = self.weights.get(request.number)
        return [] if weight is None else [GatherBuffer.of(weight)]

    def gather(self, weight: Weight) -> Tensor:
        """Return a weight's shards as a new full tensor. One rank may call this alone."""
        if (view := self.blocks.view_if_gathered(weight)) is not None:
            return view.clone()
        buffer = GatherBuffer.of(weight).allocate()
        if torch_private.is_in_backward():
            self.blocks.expect_backward()
        self.gatherer.enter_pass(WEIGHT)
        self.gatherer.planner.record(step := self.gatherer.step(WEIGHT, weight.number))
        self.gatherer.start(step, [buffer])
        self.gatherer.finish()
        return buffer.view(weight)

    def _all_gather(self, weight: Weight) -> Tensor:
        """Return a weight's shards as a new full tensor, where all ranks are known to call this."""
        self.gatherer.all_gather([buffer := GatherBuffer.of(weight).allocate()])
        self.gatherer.finish()
        return buffer.view(weight)

    def _before_pass(self) -> None:
        """Before a model's pass, reshard what is idle, and refuse uninitialised weights."""
        for weight in list(self.tracked):
            weight.before_pass()
        self.reshard_idle()
        self._rejoin_masters()
        for listener in list(self.pass_listeners):
            listener.before_pass()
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
        """Free the full copies that are not in use, and propose the writes among them.

        A caller that is about to use the weights in `keep` has it look at only a few of the others.
        """
        self.blocks.promote_escaped(keep)
        written = []
        for weight in self._to_look_at(keep):
            if weight in keep:
                weight.detect_export_writes(thoroughly=False)
                continue
            weight.free_unused()
            is_shared = self._unshared.get(weight) != weight.writes
            if weight.writes and is_shared and not weight.is_viewed and _can_reshard(weight):
                written.append(weight)
        if not written or torch_private.is_in_backward():
            return
        is_urgent = self.is_building or self._added_bytes > _LARGE_BYTES
        timeout = timeouts.LATE_RANK_IN_TRAINING if is_urgent else timeouts.LATE_RANK
        with suppress(PeerError):  # the others have ended, and this rank's full copies will do
            for weight in sorted(written, key=lambda weight: weight.number):
                if not self._propose_write(weight, timeout):
                    return

    def _to_look_at(self, used: Collection[Weight]) -> list[Weight]:
        """Return the tracked weights among the recent, the used and the next due; or else all."""
        recent, own = self._recent, sorted(each.number for each in used if each.store is self)
        self._recent = list(dict.fromkeys([*recent[-_LOOKED_AT:], *own]))
        if not used or len(self.tracked) <= 2 * _LOOKED_AT:
            return list(self.tracked)
        due = self._due or [weight.number for weight in self.tracked]
        numbers = dict.fromkeys([*recent, *own, *due[-_LOOKED_AT:]])
        del due[-_LOOKED_AT:]
        self._due = due
        found = (self.weights[number] for number in numbers if number in self.weights)
        return [weight for weight in found if weight in self.tracked]

    def _propose_write(self, weight: Weight, timeout: float) -> bool:
        """Reshard a written weight if all ranks propose the same values. False if any is missing.

        Where the ranks propose different weights, the one with the lowest number is passed over
        until it is written again, and the others are proposed anew.
        """
        values = weight.writes if (checksum := self._checksum(weight)) is None else checksum
        facts = fingerprint([self.gatherer.source.key, values, _describe(weight)])
        while self.group.size > 1:
            fields = {"number": weight.number, "facts": facts}
            sync_point = SyncPoint(
                self.group, "a write to a weight", fields, is_counted=False, is_optional=True
            )
            all_present = sync_point.wait(timeout, _KEEPS_WRITES)
            if not all_present and self.group.sync_state.abandoned:
                return False
            if all_present and not sync_point.differs("number", "facts"):
                break
            if not all_present or sync_point.lowest("number") == weight.number:
                log_route(self.group, _KEEPS_WRITES, "the other ranks have not written the same")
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
        """Find what views the full copies that were the script's own memory. It walks the heap."""
        if weights := [weight for weight in self.tracked if weight.may_have_unknown_aliases]:
            found = tensors_on([w.unshard() for w in weights], (w.full_copy for w in self.tracked))
            for weight, tensors in zip(weights, found, strict=True):
                weight.adopt_aliases(tensors)

    def _lost_write(self, waits: bool) -> str | None:
        """Return the error for a write that never reached a full copy, if one is known."""
        self.blocks.check_escaped()
        number = self.blocks.lost_writes.take(waits)
        if number is None:
            return None
        return lost_write_message(
            self.weights[number].name if number in self.weights else "a weight"
        )

    def _tied_weights(self) -> str | None:
        """Return the error for two trained weights that share memory, and would lose an update."""
        trained = [w for w in self.tracked if w.is_trained and w.full_copy is not None]
        if trained and (pair := next(overlaps([weight.unshard() for weight in trained]), None)):
            first, second = pair
            return (
                f"{trained[first].name} and {trained[second].name} overlap in memory, and sharding "
                "would untie them. Tie weights by using one Parameter in both places."
            )
        return None

    def require_no_lost_write(self, waits: bool) -> None:
        if message := self._lost_write(waits):
            raise RuntimeError(message)

    def has_writes(self) -> bool:
        """Tell whether this rank has written to a weight since the shards last had its value."""
        self._detect_all_writes()
        return any(weight.writes for weight in self.tracked)

    def agree_on_writes(self, waits: bool = True) -> list[Weight]:
        """Return the weights that all ranks have written, or raise if only some have. Collective.

        Unless it `waits` for the device, it may find a lost write only the next time.
        """
        self._detect_all_writes()
        self._find_aliases()
        lost = self._lost_write(waits) or self._tied_weights()
        written = sorted((w for w in self.tracked if w.writes), key=lambda weight: weight.number)
        own = {weight.number: _describe(weight) for weight in written}
        facts = fingerprint([self.gatherer.source.key, own])
        is_any_lost, differ = bool(lost), False
        if self.group.size > 1:
            sync_point = sync_ranks(self.group, "writes", facts=facts, lost=bool(lost))
            is_any_lost, differ = sync_point.highest("lost") > 0, sync_point.differs("facts")
        if is_any_lost:
            raise OutOfStepError(next(filter(None, gather_objects(self.group, lost))))
        if not differ:
            return written
        everyone = gather_objects(self.group, own)
        for number in sorted({number for theirs in everyone for number in theirs}):
            if len({theirs.get(number) for theirs in everyone}) > 1:
                self._require_undone(number, [theirs.get(number) for theirs in everyone])
        return [weight for weight in written if weight.writes]

    def _require_undone(self, number: int, kinds: list[str | None]) -> None:
        """Raise unless the ranks that wrote a weight have put its values back. Collective.

        That is what a rank does which evaluates an average of the weights alone.
        """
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

    def commit_writes(self, source: int | None = 0, waits: bool = True) -> None:
        """Move every write into the shards, with the values of rank `source`. Collective.

        With None, the ranks are meant to have written the same.
        """
        with named("Sharding the written weights"):
            written = list(filter(_can_reshard, self.agree_on_writes(waits)))
            if source is None and written:
                self._warn_unless_equal(written)
            for weight in written:
                self._reshard(weight, source or 0)
        self._unshared.clear()

    def _warn_unless_equal(self, written: list[Weight]) -> None:
        everyone = gather_objects(self.group, list(map(self._checksum, written)))
        for weight, sums in zip(written, zip(*everyone, strict=True), strict=True):
            if len(set(sums) - {None}) > 1:
                warnings.warn(
                    f"The ranks have written different values to {weight.name}. At stage 3 they "
                    "share one weight, so all now get rank 0's.",
                    stacklevel=2,
                )
                return

    def _checksum(self, weight: Weight) -> int | None:
        """Return None while a model is first filled: all ranks then get rank 0's, as from DDP."""
        is_new = self.is_building or not self._is_filled or self.group.size == 1
        return None if is_new else int(digest(weight.unshard()))

    def _reshard(self, weight: Weight, source: int = 0) -> None:
        if weight.fits_shard:
            assert weight.shard is not None
            self.move([(weight, weight.offset)], weight.shard, source)
        else:
            self._lay_out([weight], source)

    # Shards.

    def bucket_bytes(self, device: torch.device) -> float:
        """Return the cap on a bucket. A GPU's host pays for each collective, so there is none."""
        default = _CPU_BUCKET_BYTES if device == CPU else float("inf")
        return self.options.bucket_cap_mb * 2**20 if self.options.bucket_cap_mb else default

    def arrange(self) -> None:
        """Give the weights that no optimizer steps buckets that follow the blocks. Collective."""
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
        """Move these weights to a new bucket of that layout.

        Collective, after `agree_on_writes`.
        """
        device = weights[0].device
        router = self.gatherer.router(device)
        position = router.positions[self.group.rank]
        start, stop = layout.bounds[position], layout.bounds[position + 1]
        flat = self._new_flat(weights[0].meta.new_empty(stop - start), device)
        shard = WeightShard(layout, start, flat.zero_(), flat.dtype, device)
        self.move(list(zip(weights, layout.offsets, strict=True)), shard, source)
        return shard

    def _new_flat(self, like: Tensor, device: torch.device) -> Tensor:
        """Allocate a shard for weights that are used on `device`."""
        if not self.options.offload_parameters:
            return torch.empty_like(like, device=device)
        ranks = len(self.gatherer.router(device).holders)
        return host_memory(like, device, lambda: self.nbytes() // ranks)

    def set_offload(self, is_offloaded: bool) -> None:
        """Move the shards to host memory, or back. None may be its master."""
        self.options = replace(self.options, offload_parameters=is_offloaded)
        for shard in dict.fromkeys(w.shard for w in self.weights.values() if w.shard):
            self._replace_memory(shard, self._new_flat(shard.flat, shard.device).copy_(shard.flat))

    def use_master(self, shard: WeightShard, master: Tensor) -> None:
        """Serve a shard from a master that rounds to it, and free its own memory."""
        shard.master = master
        self._replace_memory(shard, master)

    @torch.inference_mode(False)
    def separate_from_master(self, shard: WeightShard) -> None:
        """Give a shard memory of its own, since it or its master is about to be written."""
        if shard.master is not None:
            self._separated[shard] = None
        if shard.flat is shard.master:
            self._replace_memory(shard, shard.flat.to(shard.dtype))

    def _rejoin_masters(self) -> None:
        """Free the shards that equal their masters rounded, as after a load. The host waits."""
        while self._separated:
            shard, _ = self._separated.popitem()
            if (master := shard.master) is None or shard.flat is master:
                continue
            if torch.equal(as_words(master.to(shard.dtype)), as_words(shard.flat)):
                self._replace_memory(shard, master)

    def _replace_memory(self, shard: WeightShard, flat: Tensor) -> None:
        """Give a shard other memory for the same weights. No gather or reader keeps the old."""
        self.gatherer.finish()
        self.gatherer.source.mark_written(shard.device)
        shard.flat = flat
        self.gatherer.source.repeat_answers()

    def nbytes(self) -> int:
        return sum(weight.meta.nbytes for weight in self.weights.values())

    @torch.no_grad()
    def move(self, places: list[tuple[Weight, int]], shard: WeightShard, source: int = 0) -> None:
        """Move each weight to that offset in `shard`, and unshard one at a time. Collective."""
        for weight, offset in places:
            # Asked now, since the backend may hold on to what it has sent.
            is_done, full = weight.is_unwanted or not weight.is_viewed, None
            if weight.writes and not weight.is_uninitialised:
                full = weight.unshard().as_strided((weight.meta.numel(),), (1,))
                broadcast_tensors(self.group, [full], source)
            elif not weight.is_uninitialised:
                full = self._all_gather(weight).as_strided((weight.meta.numel(),), (1,))
            with self._changing_shards(weight.device, on_host=True):
                self.separate_from_master(shard)
                weight.shard, weight.offset, weight.kind_in_shard = shard, offset, weight.kind
                start, piece = weight.piece
                piece[:] = torch.nan if full is None else full[start : start + len(piece)]
                self.gatherer.pieces[weight.number] = partial(
                    shard.piece, offset, weight.meta.numel()
                )
            for _, view in self.blocks.viewed([weight]):
                view.copy_(weight.unshard())
            del full
            weight.follow_shards(None, drop=is_done)
            self._unshared.pop(weight, None)
            self._count_freed(weight)

    def _count_freed(self, weight: Weight) -> None:
        """Trim the heap now and then, as full weights are freed between the shards that last."""
        self._freed_bytes += weight.meta.nbytes if weight.device == CPU else 0
        if self._freed_bytes >= _TRIM_BYTES:
            self._freed_bytes = 0
            release_freed_memory()

    @contextmanager
    def _changing_shards(self, device: torch.device, on_host: bool) -> Iterator[None]:
        self.blocks.reshard_all()
        if on_host:
            self.wait_for_copies()
        with on_device(device), self.gatherer.source.changing(device):
            yield

    def wait_for_copies(self) -> None:
        """Wait for the device's copies of offloaded shards, before the host touches them."""
        if self.options.offload_parameters:
            for device in self.gatherer.devices():
                wait_for(device)

    @contextmanager
    def changing(self, weights: Collection[Weight], on_host: bool = False) -> Iterator[None]:
        """Surround a write to the shards of these weights. Collective, after `commit_writes`.

        `on_host` is for any write but a step's, and it is to the weights and not to their masters.
        Afterwards, whatever the script still views of them shows the new values.
        """
        device = next((weight.device for weight in weights), CPU)
        with self._changing_shards(device, on_host):
            if on_host:
                for shard in {weight.shard for weight in weights if weight.shard}:
                    self.separate_from_master(shard)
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
    """Return the key by which weights may share a bucket: their dtype and their block."""
    return weight.meta.dtype, -1 if weight.block is None else weight.block.number


def store_of(param: Tensor) -> WeightStore:
    store = weight_of(param).store
    assert isinstance(store, WeightStore)
    return store


def stores_of(params: Iterable[Tensor]) -> list[WeightStore]:
    return list(dict.fromkeys(map(store_of, filter(is_sharded, params))))


def sharded_models(params: Sequence[Tensor]) -> list[nn.Module]:
    """Return the models that were sharded with any of these parameters in them."""
    ids = set(map(id, params))
    known = (model for store in stores_of(params) for model in store.models)
    return [model for model in known if not ids.isdisjoint(map(id, model.parameters()))]


@contextmanager
def changing_shards(params: Collection[Tensor], on_host: bool = False) -> Iterator[None]:
    """Do `WeightStore.changing` for sharded parameters of any stores."""
    with ExitStack() as stack:
        for store in stores_of(params):
            own = [weight_of(param) for param in params if store_of(param) is store]
            stack.enter_context(store.changing(own, on_host))
        yield


def _can_reshard(weight: Weight) -> bool:
    """Tell whether a weight has a shard to go to. One converted under an optimizer has none."""
    return weight.fits_shard or not weight.is_trained


def _describe(weight: Weight) -> str:
    shape, strides, dtype, device = weight.kind
    return f"shape {tuple(shape)}, strides {strides}, {dtype}, {device.type}"


def _is_untouched(tensor: Tensor, version: int) -> bool:
    is_nan = not tensor.is_floating_point() or bool(tensor.isnan().all())
    return tensor.numel() > 0 and torch_private.write_count(tensor) == version and is_nan
