"""The main path of stage 3: a block is unsharded for its forward pass, and again for backward.

Start at `Blocks.pre_forward`.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._comm.plan import BACKWARD, FORWARD, ROUNDINGS, Step
from shardwise._stage3.gather import GatherBuffer, Gatherer, LostWrites
from shardwise._stage3.partition import find_blocks, find_callers
from shardwise._stage3.saved import SavedWeights
from shardwise._stage3.weight import Weight, WeightShard, require_eager, weight_of
from shardwise._utils import torch_private
from shardwise._utils.devices import autocast_dtype, current_stream

# A backward pass that reduces gradients has its plan from its first gradient on. It gathers at most
# this often before that, as a rule, so a pass that goes on gathering is another kind.
_GATHERS_BEFORE_A_GRADIENT = 2


class Block:
    """Weights that are gathered together, as those of one FSDP unit are."""

    def __init__(self, number: int, weights: list[Weight], modules: list[nn.Module]) -> None:
        self.number, self.weights = number, weights
        inside = [each for module in modules for each in module.modules()]
        # A table that is tied to a head is also read exactly, of which autograd saves nothing.
        tables = {id(p) for m in inside if isinstance(m, nn.Embedding) for p in m.parameters()}
        self._is_exact = any(id(weight.param) in tables for weight in weights)
        self._is_exact |= any(map(torch_private.is_compiled, inside))
        # What to prefetch: the block that followed it last time, in forward (False) and backward.
        self.next: dict[bool, Block] = {}
        self.uses = 0
        # Of its last forward pass: the dtype in which it could travel, and when it ended.
        self.rounding: torch.dtype | None = None
        self.ended = 0
        # By `training`, how many weights its first pass wrote.
        self._writes: dict[bool, int] = {}

    def watch(self, is_training: bool, stack: ExitStack) -> None:
        """Checksum the weights around this pass, if the block is new or known to write them.

        A write through numpy, or through a view's `.data`, shows in nothing else. Checksums are too
        slow for each pass of every block, and `LostWrites` finds a block that begins to write
        later.
        """
        if self._writes.get(is_training) != 0:
            checks = [weight.watch() for weight in self.weights]
            stack.callback(
                lambda: self._writes.setdefault(is_training, sum(check() for check in checks))
            )

    def rounding_now(self, is_training: bool) -> torch.dtype | None:
        """Return autocast's dtype, if training has so far used every weight in that alone.

        This is only a forecast. Any other use of a rounded weight gathers it exactly.
        """
        if not (is_training and self.weights) or self._is_exact or self._writes.get(True) != 0:
            return None
        dtype = autocast_dtype(self.weights[0].device)
        is_enough = dtype in ROUNDINGS[1:] and all(
            w.used_as == {dtype} and w.meta.dtype == torch.float32 for w in self.weights
        )
        return dtype if is_enough else None

    def buffers(self, rounding: torch.dtype | None) -> list[GatherBuffer]:
        """Return one unallocated buffer for each bucket that holds weights of this block."""
        by_shard: dict[WeightShard | None, list[Weight]] = {}
        for weight in self.weights:
            by_shard.setdefault(weight.shard, []).append(weight)
        return [
            GatherBuffer(shard, 0, shard.layout.bounds[-1], weights, rounding or shard.dtype)
            for shard, weights in by_shard.items()
            if shard
        ]


class Blocks:
    """Hooks the blocks of one store's models, and keeps the few that are gathered.

    Invariant: a gathered block equals the shards, because every change to the shards begins with
    `reshard_all`. A block is resharded only when another is used, so backward begins with the last
    one at hand. A buffer that anything still views is never used for another block.
    """

    def __init__(self, gatherer: Gatherer, before_pass: Callable[[], None]) -> None:
        self._gatherer, self._before_pass = gatherer, before_pass
        self.blocks: list[Block] = []
        self.hooks: dict[nn.Module, list[Any]] = {}
        # The gathered blocks, least recently used first; each with the streams that may use it.
        self._gathered: dict[Block, tuple[list[GatherBuffer], list[torch.Stream | None]]] = {}
        # Buffers of resharded blocks: those to use again, and those that something still views.
        self._spare: list[Tensor] = []
        self._viewed: dict[tuple[Any, ...], GatherBuffer] = {}
        self.lost_writes = LostWrites()
        # How many hooked modules are running; and the last block, with whether it ran in backward.
        self._depth = 0
        self._last: tuple[Block | None, bool] = (None, False)
        # Blocks that were prefetched and have not been used, each with that gather.
        self._prefetched: dict[Block, Step] = {}
        # The final callback of the running backward pass, which autograd frees if that raises.
        self._end_of_backward: weakref.ref[Callable[[], None]] | None = None
        self._hooks_made = 0
        # Whether the module that was called last is training.
        self._is_training = False
        # Without `reshard_after_forward`: the blocks that backward will need, each with the time at
        # which its forward pass began. That counts the uses of blocks.
        self.keeps_for_backward = self._expects_backward = False
        self._kept: dict[Block, int] = {}
        self._time = 0

    def hook(self, model: nn.Module, store: object) -> None:
        """Hook a model's blocks, for the weights of `store`.

        These leave any block that they were in.
        """
        self.reshard_all()
        self.unhook(model.modules())
        hooks: dict[nn.Module, _Hook] = {}
        for modules, params in find_blocks(model):
            weights = [weight for weight in map(weight_of, params) if weight.store is store]
            if not weights:
                continue
            if (block := weights[0].block) is None or block.weights != weights:
                self.blocks.append(block := Block(len(self.blocks), weights, modules))
                for weight in weights:
                    self.remove(weight)
                    weight.block = block
            for module in modules:
                hooks.setdefault(module, _Hook(self)).blocks.append(block)
        for module in find_callers(model, hooks):  # so that one pass spans all their blocks
            hooks.setdefault(module, _Hook(self))
        self._gatherer.planner.forget()
        for module, hook in hooks.items():
            hook.number = self._hooks_made = self._hooks_made + 1
            self.hooks[module] = [
                module.register_forward_pre_hook(hook, prepend=True),
                module.register_forward_hook(hook, always_call=True),
            ]

    def remove(self, weight: Weight) -> None:
        self._gatherer.planner.forget()
        if weight.block is not None:
            weight.block.weights = [each for each in weight.block.weights if each is not weight]
            weight.block = None

    def unhook(self, modules: Iterable[nn.Module]) -> None:
        for module in list(modules):
            for handle in self.hooks.pop(module, ()):
                handle.remove()

    # Forward and backward.

    def pre_forward(self, hook: "_Hook", is_training: bool, stack: ExitStack) -> None:
        """Unshard a module's blocks and point their parameters at the result, until `stack` closes.

        What autograd saves of the weights meanwhile becomes a reference, which
        `_unshard_for_backward` serves.
        """
        blocks = hook.blocks
        weights = [weight for block in blocks for weight in block.weights]
        require_eager(weights)
        is_backward, self._is_training = torch_private.is_in_backward(), is_training
        if not self._depth and not is_backward:
            self._last = (None, False)
            self._expects_backward = self.keeps_for_backward and torch.is_grad_enabled()
            self._end_backward()
            self._before_pass()
            if self._gatherer.expect_pass((hook.number, is_training, torch.is_grad_enabled())):
                stack.callback(self._gatherer.end_pass)
        self._depth += 1
        stack.callback(self._leave)
        for block in blocks:
            buffers = []
            if not block.uses:
                block.rounding = block.rounding_now(is_training)
                buffers = self._unshard(block, block.rounding)
            if self._expects_backward and not is_backward:
                self._time += 1
                self._kept.setdefault(block, self._time)
            block.uses += 1
            stack.callback(self._post_forward, block, buffers)
            self._bind(block, buffers, is_training, stack)
        if blocks and torch_private.may_hook_saved_tensors():
            stack.enter_context(
                SavedWeights(weights, self._unshard_for_backward, defer=False).in_force()
            )

    def _bind(
        self, block: Block, buffers: list[GatherBuffer], is_training: bool, stack: ExitStack
    ) -> None:
        """Give a block's weights their values. With no `buffers`, they have them or full copies."""
        views = {weight: buffer.view(weight) for buffer in buffers for weight in buffer.weights}
        if buffers and buffers[0].is_rounded:
            for weight, view in views.items():
                weight.rounded = view
                stack.callback(setattr, weight, "rounded", None)
            return
        for buffer in buffers:
            self.lost_writes.prepare(buffer)
        for weight in block.weights:
            if weight.rounded is None:
                weight.bind(views.get(weight))
                stack.callback(weight.unbind)
        if buffers:
            block.watch(is_training, stack)

    def _leave(self) -> None:
        self._depth -= 1

    def _post_forward(self, block: Block, buffers: list[GatherBuffer]) -> None:
        """End one use of a block. It stays gathered until another block needs the memory."""
        block.uses -= 1
        if block.uses:
            return
        torch.clear_autocast_cache()  # which would keep a copy of every weight
        # A pass that checkpointing repeats has been checked, and saved tensors view its buffers.
        if block in self._gathered and not torch_private.is_in_backward():
            block.ended = self._time
            for buffer in (buffer for buffer in buffers if not buffer.is_rounded):
                self.lost_writes.check(buffer)
                buffer.has_escaped |= torch_private.shares_memory(buffer.tensor)
        self._touch(block)
        # Such full copies come from `.data`, or from a write, in its forward pass.
        if idle := [w for w in block.weights if w.full_copy is not None and not w.is_viewed]:
            idle[0].store.reshard_idle()

    def _touch(self, block: Block) -> None:
        """Mark a gathered block as the most recently used."""
        if block in self._gathered:
            self._gathered[block] = self._gathered.pop(block)

    def _unshard_for_backward(self, weight: Weight, dtype: torch.dtype) -> tuple[Tensor, int]:
        """Find a weight that autograd saved in `dtype`, and gather its block again if need be."""
        block = weight.block
        if weight.full_copy is not None or block is None:
            return weight.read(dtype)
        rounding = dtype if dtype == block.rounding else None
        if block.uses and not self._is_gathered(block, rounding):
            return weight.read(dtype)
        buffer = _buffer_of(weight, self._unshard(block, rounding))
        return buffer.tensor, weight.offset - buffer.start

    def _is_gathered(self, block: Block, rounding: torch.dtype | None) -> bool:
        """Tell whether a block is gathered, and either exactly or with that rounding."""
        if block not in self._gathered:
            return False
        first = self._gathered[block][0][0]
        return not first.is_rounded or first.dtype == rounding

    def view_if_gathered(self, weight: Weight) -> Tensor | None:
        """Return the weight's place in its block's buffers, if the block is gathered exactly."""
        if not self._is_gathered(weight.block, None):
            return None
        return _buffer_of(weight, self._wait_for(weight.block)).view(weight)

    def _wait_for(self, block: Block) -> list[GatherBuffer]:
        """Make the current stream wait for a block's gather, and return its buffers."""
        buffers, streams = self._gathered[block]
        if buffers[0] in self._gatherer.in_flight:
            self._gatherer.finish()
        for buffer in buffers:  # the model may run a block on a stream of its own
            if (stream := current_stream(buffer.shard.device)) not in streams and stream:
                self._gatherer.wait_on_this_stream(buffer.shard.device)
                for each in buffers:
                    if each.shard.device == buffer.shard.device:
                        each.tensor.record_stream(stream)
                streams.append(stream)
        return buffers

    def _unshard(self, block: Block, rounding: torch.dtype | None) -> list[GatherBuffer]:
        """Gather a block, prefetch the one that will follow it, and return its buffers.

        It returns none if every weight has a full copy, since those are used instead.
        """
        (last, was_backward), is_backward = self._last, torch_private.is_in_backward()
        if is_backward and self._kept and last is not block:
            self._kept = {each: at for each, at in self._kept.items() if at <= block.ended}
        if not self._start_gather(block, rounding):
            return []
        if (step := self._prefetched.pop(block, None)) is not None:
            self._gatherer.planner.record(step)
        buffers = self._wait_for(block)
        self._touch(block)
        if last is not block or was_backward != is_backward:
            if last is not None and was_backward == is_backward:
                last.next[is_backward] = block
            self._last = (block, is_backward)
            following = self._following(block, is_backward)
            if following and self._gatherer.can_overlap(buffers[0].shard.device):
                now = (
                    following.rounding if is_backward else following.rounding_now(self._is_training)
                )
                self._start_gather(following, now, current=block)
            if not is_backward or self.keeps_for_backward:
                self._reshard(self._idle(block, following))
        return buffers

    def _idle(self, *needed: Block | None) -> list[Block]:
        """Return the gathered blocks that are not in use, kept for backward, or `needed`."""
        return [x for x in self._gathered if not (x.uses or x in needed or x in self._kept)]

    def _following(self, block: Block, is_backward: bool) -> Block | None:
        """Return the block to prefetch: the plan's next, or else the one that last followed it."""
        following, owed = block.next.get(is_backward), self._gatherer.planner.owed
        if following in self._gathered or not self._gatherer.planner.is_replaying:
            return following
        kind = BACKWARD if is_backward else FORWARD
        is_ours = owed and (owed[0].owner, owed[0].kind) == (self._gatherer.source.key, kind)
        return self.blocks[owed[0].number] if is_ours else None

    def expect_backward(self) -> None:
        """Before a gather in backward, announce that pass, unless a reduction has."""
        if self._end_of_backward is not None and self._end_of_backward() is not None:
            return
        self._end_backward()
        if self._gatherer.expect_pass("backward", after=_GATHERS_BEFORE_A_GRADIENT):
            end = self._end_backward  # a new object, which only autograd holds
            self._end_of_backward = weakref.ref(end)
            torch_private.after_outermost_backward(end)

    def _end_backward(self) -> None:
        if self._end_of_backward is not None:
            self._end_of_backward = None
            self._gatherer.end_pass()

    def _start_gather(
        self, block: Block, rounding: torch.dtype | None, current: Block | None = None
    ) -> bool:
        """Reshard the idle blocks and start to gather this one. Returns whether it is gathered.

        It is a prefetch if another block is `current`.
        """
        if self._is_gathered(block, rounding) or (current and block.uses):
            return True
        if all(weight.full_copy is not None for weight in block.weights):
            return False
        self._reshard([*self._idle(current, block), *self._gathered.keys() & {block}])
        if is_backward := torch_private.is_in_backward():
            self.expect_backward()
        self._gatherer.enter_pass(kind := BACKWARD if is_backward else FORWARD)
        planner, needed = self._gatherer.planner, self._gatherer.step(kind, block.number, rounding)
        if current is None:
            planner.record(needed)
        step = planner.serving(needed)
        # Views that have outlasted the last gather are then the block's own again.
        buffers = [
            self._viewed.get(_key(buffer)) or buffer.allocate(self._spare)
            for buffer in block.buffers(ROUNDINGS[step.rounding])
        ]
        self._spare.clear()
        for buffer in buffers:
            self._check_escaped(buffer)
        if not self._gatherer.start(step, buffers, is_prefetch=current is not None):
            return False
        self._gathered[block] = buffers, [current_stream(each.shard.device) for each in buffers]
        if current is None:
            self._prefetched.pop(block, None)
        else:
            self._prefetched[block] = needed
        return True

    def _reshard(self, blocks: Collection[Block]) -> None:
        """Free these blocks' buffers, except those that something still views."""
        for key, buffer in list(self._viewed.items()):
            if not torch_private.shares_memory(buffer.tensor):
                self._check_escaped(self._viewed.pop(key))
        for buffer in (buffer for block in blocks for buffer in self._gathered.pop(block)[0]):
            if buffer in self._gatherer.in_flight:
                self._gatherer.finish()
            if torch_private.shares_memory(buffer.tensor):
                self._viewed[_key(buffer)] = buffer
                continue
            self._check_escaped(buffer)
            if buffer.tensor.is_cpu:  # a device's allocator keeps such a pool itself
                self._spare.append(buffer.tensor)

    # A buffer has escaped if a view of it has outlasted its block's forward pass.

    def _escaped(self) -> list[GatherBuffer]:
        gathered = (buffer for buffers, _ in self._gathered.values() for buffer in buffers)
        return [
            buffer
            for buffer in dict.fromkeys([*gathered, *self._viewed.values()])
            if buffer.has_escaped
        ]

    def escaped_weights(self) -> list[Weight]:
        """Return the weights that have no full copy, and lie in an escaped buffer."""
        return [
            weight
            for buffer in self._escaped()
            for weight in buffer.weights
            if weight.full_copy is None
        ]

    def _check_escaped(self, buffer: GatherBuffer) -> None:
        if buffer.has_escaped:
            self._gatherer.wait_on_this_stream(buffer.shard.device)
            self.lost_writes.check(buffer)
            buffer.has_escaped = torch_private.shares_memory(buffer.tensor)

    def check_escaped(self) -> None:
        """Check the escaped buffers for lost writes, before the shards change."""
        for buffer in self._escaped():
            self._check_escaped(buffer)

    def promote_escaped(self, used: Collection[Weight]) -> None:
        """Between passes, make full copies of an escaped buffer that was written or is `used`.

        A full copy is the weight's value, so the script's view and the parameter then agree at
        once.
        """
        if self._depth or torch_private.is_in_backward():
            return
        for buffer in self._escaped():
            weights = buffer.weights
            is_free = all(
                w.full_copy is None and not w.uses and w.shard is buffer.shard for w in weights
            )
            if is_free and any(weight in used or weight.has_new_version for weight in weights):
                self._make_full_copies(buffer)
                self._reshard(
                    [block for block in self._gathered if buffer in self._gathered[block][0]]
                )
                self._viewed.pop(_key(buffer), None)

    def _make_full_copies(self, buffer: GatherBuffer) -> None:
        for weight in (weight for weight in buffer.weights if weight.has_new_version):
            weight.adopt_view(buffer.view(weight))
        self._check_escaped(buffer)  # which passes over those
        for weight in (weight for weight in buffer.weights if weight.full_copy is None):
            weight.adopt_view(buffer.view(weight))
        buffer.has_escaped = False

    # Changes to the shards.

    def reshard_all(self) -> None:
        """Reshard every block, before the shards change."""
        self._gatherer.finish()
        self._kept.clear()
        self._reshard(list(self._gathered))
        self._spare.clear()

    def viewed(self, changed: Collection[Weight]) -> Iterator[tuple[Weight, Tensor]]:
        """Yield each of these weights with its place in a resharded buffer that is viewed."""
        self._reshard(())
        for buffer in self._viewed.values():
            for weight in buffer.weights:
                if weight in changed and weight.shard is buffer.shard:
                    yield weight, buffer.view(weight)


def _key(buffer: GatherBuffer) -> tuple[Any, ...]:
    return buffer.shard, buffer.dtype, *buffer.weights


def _buffer_of(weight: Weight, buffers: list[GatherBuffer]) -> GatherBuffer:
    return next(buffer for buffer in buffers if buffer.shard is weight.shard)


class _Hook:
    """A module's hook before and after `forward`. In a copy of the module it does nothing.

    Pickled models name this class, and `_do_nothing`, so both keep their names.
    """

    def __init__(self, manager: Blocks | None = None) -> None:
        self._manager = manager
        self.blocks: list[Block] = []
        # The same on every rank.
        self.number = 0
        self._calls: list[ExitStack] = []

    @torch_private.never_compiled
    def __call__(self, module: nn.Module, args: Any, *output: Any) -> None:
        with torch_private.hidden_from_checkpointing():
            if output and self._calls:
                self._calls.pop().close()
            elif not output and self._manager is not None:
                self._calls.append(stack := ExitStack())
                self._manager.pre_forward(self, module.training, stack)

    def __deepcopy__(self, memo: Any) -> Callable[..., None]:
        return _do_nothing  # which, unlike this, the compiler can trace

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def _do_nothing(*_: Any) -> None:
    pass
