"""`overlap_gather`: a step only starts the all-gather, and whatever needs a weight waits for it."""

import warnings
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._comm.router import Router
from shardwise._comm.side_stream import is_capturing, record_side_stream, run_on_side_stream
from shardwise._optim import in_flight
from shardwise._params.buckets import Bucket
from shardwise._params.parameters import Parameters
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU
from shardwise._utils.modules import is_callable
from shardwise._utils.overrides import Lease

# A module that holds more than this share of the model's bytes is not one block, if it has parts.
_LARGEST_SHARE = 1 / 4
# Of a step, as a rule. A block waits for all of one, and each costs the host a few calls.
_MOST_GATHERS = 12
_LITTLE_EFFECT = (
    "overlap_gather has little effect, since step must wait for most of the weights: {}. The "
    "results are the same."
)
_VIEWED = (
    "other tensors share their memory, as those of a state_dict() that is kept do, or they are "
    "complex or of a subclass of nn.Parameter"
)
_UNSEEN = (
    "they belong to no block of `module` that is called in every step. If the whole model is "
    "compiled, compile its blocks instead"
)


@dataclass(eq=False)
class _Block:
    """A module, and the last bucket that holds any of its weights."""

    module: "weakref.ref[nn.Module]"
    last: int


@dataclass
class _Gather:
    """Buckets whose gather has been started."""

    first: int
    params: list[Tensor]
    wait: Callable[[], None]


class Overlap:
    """One optimizer's all-gathers in flight. They end in the order of their buckets.

    Invariant: nothing reads a weight before its gather has ended. A block waits before it runs. Any
    other use of a parameter trips its guard, in in_flight.py. A weight that could be read in some
    third way, through a view or by compiled code, is waited for before the step returns.
    """

    def __init__(self, parameters: Parameters, fail: Callable[[Exception], None]) -> None:
        """`fail` is a method that raises the error of a gather."""
        self._fail, self._is_asked = weakref.WeakMethod(fail), parameters.options.overlap_gather
        self._gathers: list[_Gather] = []
        self._guarded: deque[_Gather] = deque()
        self._errors: list[Exception] = []
        self._generation, self._device = -1, parameters.device
        self._bucket_of: dict[int, int] = {}
        self._blocks: list[_Block] = []
        # Those that have not run with gradients since the last step.
        self._awaited: set[_Block] = set()
        # The last bucket that may be read unseen: by compiled code, or the replay of a CUDA graph.
        self._unseen = -1
        # For each bucket, how many tensors of ours live on each parameter's memory.
        self._own_views: list[list[int]] = []
        # The leases on the dispatcher's overrides. Without them, a step waits for all the weights.
        self._marks: dict[str, Lease] | None = None
        in_flight.gathers.add(self)

    def begin_step(self, parameters: Parameters, model: nn.Module | None) -> int:
        """Return the last bucket that this step must wait for."""
        assert model is not None
        self.wait()
        self._gathers.clear()
        self._unseen = max([self._unseen, *(block.last for block in self._awaited)])
        is_new = self._generation != parameters.generation
        if is_new:
            self._arrange(parameters, model)
        viewed = -1
        for number, bucket in enumerate(parameters.buckets):
            plain = (slot.param for slot in bucket.slots if in_flight.can_guard(slot.param))
            counts = list(map(torch_private.view_count, plain))
            viewed = viewed if bucket.is_ignored or counts == self._own_views[number] else number
        held = max(viewed, self._unseen)
        sizes = [bucket.layout.numel for bucket in parameters.buckets]
        # The first bucket is needed at once anyway.
        if self._is_asked and 2 * sum(sizes[1 : held + 1]) > sum(sizes):
            self._is_asked = False
            reason = _VIEWED if viewed > self._unseen else _UNSEEN
            warnings.warn(_LITTLE_EFFECT.format(reason), stacklevel=2)
        # Until a pass has shown that the blocks are called.
        return len(sizes) if is_new or self._marks is None else held

    def _arrange(self, parameters: Parameters, model: nn.Module) -> None:
        self._remove_hooks()
        buckets = parameters.buckets
        self._generation, self._device = parameters.generation, parameters.device
        self._marks = in_flight.lease_guards(self._device or CPU)
        gathered = parameters.sharded_among(range(len(buckets)))
        self._bucket_of = {id(slot.param): n for n in gathered for slot in buckets[n].slots}
        record_side_stream(slot.param for slot in parameters.slots.values())
        self._own_views = list(map(_own_views, buckets))
        self._blocks, outside = [], dict(self._bucket_of)
        limit = _LARGEST_SHARE * _bytes(model)
        for module, params in (x for child in model.children() for x in _divide(child, limit)):
            if own := [self._bucket_of[id(p)] for p in params if id(p) in self._bucket_of]:
                self._blocks.append(_Block(weakref.ref(module), max(own)))
                for param in params:
                    outside.pop(id(param), None)
        self._unseen = max([self._unseen, *outside.values()])

    def start(self, router: Router, numbers: list[int], buckets: Sequence[Bucket]) -> None:
        """Launch these buckets' gathers on the side stream. Collective.

        On return, all that other ranks need of this one is queued.
        """
        width = -(-len(buckets) // _MOST_GATHERS)
        for first in range(0, len(numbers), width):
            chosen = [buckets[number] for number in numbers[first : first + width]]
            wait = run_on_side_stream(router.device, partial(_gather, router, chosen, self._errors))
            self._gathers.append(
                _Gather(numbers[first], [s.param for b in chosen for s in b.slots], wait)
            )
            self._guarded.append(self._gathers[-1])

    def end_step(self, held: int) -> None:
        """Wait for the buckets up to `held`, guard the rest, and hook the blocks that hold them."""
        self.wait(held)
        for gather in self._guarded:
            assert self._marks is not None
            in_flight.guard(gather.params, self._marks)
        self._remove_hooks()
        self._awaited = {block for block in self._blocks if block.last > self._unseen}
        for block in self._awaited:
            if (module := block.module()) is not None:
                hook = _Hook(self, block, torch_private.call_wrapper(module))
                torch_private.set_call_wrapper(module, hook)

    def wait(self, last: float = float("inf")) -> None:
        """Wait for the buckets up to that one. Their parameters are then ordinary ones again."""
        if gather := next((each for each in reversed(self._gathers) if each.first <= last), None):
            gather.wait()
        while self._guarded and self._guarded[0].first <= last:
            in_flight.release(self._guarded.popleft().params)
        if self._errors and self._gathers:
            self._gathers.clear()
            if fail := self._fail():
                fail(self._errors[0])
            raise self._errors[0]

    def wait_for(self, params: Sequence[Tensor]) -> None:
        self.wait(max(self._bucket_of.get(id(param), -1) for param in params))

    @torch_private.never_compiled
    def before_block(self, block: _Block) -> None:
        self.wait(block.last)
        assert self._device is not None
        if torch.is_grad_enabled() and not is_capturing(self._device):
            self._awaited.discard(block)
            _unhook(block)

    def close(self, buckets: Sequence[Bucket]) -> None:
        """Wait for all gathers, and give up the overrides wherever no view may still need them."""
        self._remove_hooks()
        self.wait()
        if self._marks is None:
            return
        self._marks = None
        for bucket in buckets:
            for slot, count in zip(bucket.slots, _own_views(bucket), strict=True):
                if (
                    in_flight.can_guard(slot.param)
                    and torch_private.view_count(slot.param) == count
                ):
                    in_flight.unmark(slot.param)

    def _remove_hooks(self) -> None:
        while self._awaited:
            _unhook(self._awaited.pop())


def _gather(router: Router, buckets: list[Bucket], errors: list[Exception]) -> None:
    if errors:
        return
    try:
        with torch_private.profiler_label("shardwise.gather"):
            for bucket in buckets:
                router.start_gather(bucket.gathered, bucket.bounds)
            router.finish()
    except Exception as error:
        errors.append(error)


def _bytes(module: nn.Module) -> int:
    return sum(param.nbytes for param in module.parameters())


def _divide(module: nn.Module, limit: float) -> Iterator[tuple[nn.Module, list[nn.Parameter]]]:
    """Yield a module's blocks, each with the parameters that it waits for."""
    if not is_callable(module):
        pass
    elif _bytes(module) <= limit or torch_private.is_compiled(module):
        yield module, list(module.parameters())
        return
    else:
        yield module, list(module.parameters(recurse=False))
    for child in module.children():
        yield from _divide(child, limit)


def _own_views(bucket: Bucket) -> list[int]:
    """Return, for each parameter of a bucket, how many tensors of ours live on its storage."""
    ours = [*(slot.param for slot in bucket.slots), *bucket.pieces]
    ours += (*bucket.weights.parts, *bucket.own.parts)
    params = {id(slot.param) for slot in bucket.slots}
    bases = [base for each in ours if (base := torch_private.view_base(each)) is not None]
    views = {id(each): each for each in ours + bases if id(each) not in params}
    counts = Counter(view.untyped_storage() for view in views.values())
    return [1 + counts[slot.param.untyped_storage()] for slot in bucket.slots]


class _Hook:
    """Stands in for one call of a block. Copies, pickles and TorchScript do not see it."""

    def __init__(self, overlap: Overlap, block: _Block, wrapped: Any) -> None:
        self.overlap, self.block, self.wrapped = overlap, block, wrapped

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.overlap.before_block(self.block)
        call = self.wrapped or torch_private.plain_call(self.block.module())
        return call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _unhook(block: _Block) -> None:
    """Remove a block's hook, from under any that other optimizers have put over it."""
    module, above = block.module(), None
    hook = None if module is None else torch_private.call_wrapper(module)
    while isinstance(hook, _Hook) and hook.block is not block:
        above, hook = hook, hook.wrapped
    if above is not None and isinstance(hook, _Hook):
        above.wrapped = hook.wrapped
    elif module is not None and isinstance(hook, _Hook):
        torch_private.set_call_wrapper(module, hook.wrapped)
