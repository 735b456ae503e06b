"""One optimizer, as the reductions and meetings of its process group see it."""

import gc
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import numpy.typing as npt
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from shardwise._comm.router import Router
from shardwise._grads import stock_hooks
from shardwise._grads.consistency import DeviceChecks
from shardwise._grads.grad_tensor import GradTensor
from shardwise._grads.local import LocalGradients
from shardwise._grads.replica import Replica
from shardwise._params.options import Stage
from shardwise._params.parameters import Parameters
from shardwise._unshard.source import ShardSource
from shardwise._utils import torch_private
from shardwise._utils.modules import hook_gradient

# A member's serial number, and the number of one of its buckets.
BucketKey = tuple[int, int]
Flags = npt.NDArray[np.bool_]
_COMPILED_WHOLE = (
    "Most of this model is one compiled graph, which delivers all its gradients at once. The "
    "results are the same, but no gradient is sent or freed until backward has ended, which costs "
    "time and memory. Compile the blocks instead: for block in model.blocks: block.compile()"
)


class StageChoice:
    """1 if DDP averages the gradients, else 2. DDP may wrap the model until the first backward."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters, options = parameters, parameters.options
        self._needs_stage_2 = options.reduce_in_step or options.reduce_dtype is not None
        # Stage 3 has the gradients of stage 2.
        self._named = 3 if options.stage == 3 else 2
        self.stage: Stage = 2 if self._needs_stage_2 or self._named == 3 else options.stage
        self.is_decided = self.stage == 1

    @property
    def shown(self) -> Stage:
        return 3 if self._named == 3 else self.stage

    def decide(self) -> Stage:
        if not self.is_decided:
            under_ddp = bool(find_ddp(self._parameters))
            if under_ddp and self.stage == 2:
                options = " reduce_dtype and reduce_in_step need stage 2." * self._needs_stage_2
                raise RuntimeError(
                    f"At stage {self._named} the optimizer averages the gradients itself, but "
                    "these parameters run under DistributedDataParallel. Remove that wrapper, or "
                    "use stage=1." + options
                )
            self.stage, self.is_decided = 1 if under_ddp else 2, True
        return self.stage


def find_ddp(parameters: Parameters) -> list[DistributedDataParallel]:
    """The live DDP modules that average any of these parameters."""
    held = parameters.index_of
    return live_ddp(lambda ddp: any(id(p) in held for p in torch_private.averaged_parameters(ddp)))


def live_ddp(
    is_wanted: Callable[[DistributedDataParallel], bool] = lambda _: True,
) -> list[DistributedDataParallel]:
    """DDP leaves no mark on a parameter, but every instance refers to its class."""
    classes: list[type] = [DistributedDataParallel]
    for cls in classes:
        classes += cls.__subclasses__()
    for is_collected in (False, True):
        found = [
            each
            for each in gc.get_referrers(*classes)
            if issubclass(type(each), DistributedDataParallel) and is_wanted(each)
        ]
        if found and not is_collected:  # a wrapper that the user has dropped must not count
            found.clear()
            gc.collect()
        else:
            break
    return found


@dataclass
class Schedule:
    """What recent backward passes that began with one optimizer did. The same on every rank."""

    order: list[BucketKey] | None = None
    # Two passes, so that a loop which alternates between two heads waits for both.
    used: deque[dict[int, Flags]] = field(default_factory=lambda: deque(maxlen=2))

    def expected(self, optimizer_id: int, count: int) -> Flags:
        flags = np.zeros(count, dtype=bool)
        for used in (each[optimizer_id] for each in self.used if optimizer_id in each):
            flags[: len(used)] |= used
        return flags


@dataclass(eq=False)
class Reducer:
    """An optimizer on a process group. At stage 1 it has no gradients of ours, and only meets."""

    parameters: Parameters
    local: LocalGradients
    router: Router
    choice: StageChoice
    checks: DeviceChecks
    # Serves the raw shards to other ranks.
    source: ShardSource
    replica: Replica
    # Tells the optimizers of a process group apart.
    optimizer_id: int = -1
    schedule: Schedule = field(default_factory=Schedule)
    is_syncing: bool = True
    closed_because: str | None = None
    # Backward passes that began with it.
    _passes: int = 0
    _has_warned: bool = False
    _hooks: list[RemovableHandle] = field(default_factory=list)

    @property
    def has_grad_tensors(self) -> bool:
        is_hooked = self.local.owner is not None and not self.parameters.options.reduce_in_step
        return is_hooked and self.choice.stage == 2

    @property
    def stands_in_for_ddp(self) -> bool:
        return self.local.owner is not None and self.choice.is_decided and self.choice.stage == 2

    def watch(self, first: int = 0) -> None:
        """Hook the parameters from that index on, and the rest of the model."""
        owner, parameters = self.local.owner, self.parameters
        if owner is None or self.choice.stage == 1:
            return
        stock_hooks.listen(owner, GradTensor)
        if self.replica.trainable():
            stock_hooks.watch_plain_optimizers(owner)
        if parameters.options.reduce_in_step:
            return
        self.replica.watch(owner.on_other_gradient)
        for index, param in enumerate(parameters.params[first:], first):
            if index not in parameters.ignored:
                self._hooks += hook_gradient(param, partial(owner.on_gradient, index))

    def warn_if_compiled_whole(self) -> None:
        """As a backward pass begins. Looking walks the heap, so it is done ever more rarely."""
        self._passes += 1
        if self._has_warned or self._passes.bit_count() > 1:
            return
        parameters = self.parameters
        total = sum(bucket.layout.numel for bucket in parameters.buckets)
        for leaves in torch_private.leaves_of_compiled_nodes():
            indices = {parameters.index_of.get(id(leaf), -1) for leaf in leaves}
            slots = [parameters.slots[index] for index in indices if index in parameters.slots]
            # Vectors have a bucket apart, and one more would have waited for its last anyway.
            is_spread = len({parameters.bucket_of[slot.index] for slot in slots}) > 2
            if is_spread and 2 * sum(slot.numel for slot in slots) > total:
                self._has_warned = True
                warnings.warn(_COMPILED_WHOLE, stacklevel=2)
                return

    def unwatch(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self.replica.watch(None)
        if self.local.owner is not None:
            stock_hooks.stop_listening(self.local.owner)

    def refresh(self, rebind: bool = False) -> None:
        """Catch up with what the user has done to the groups, the weights and the gradients."""
        self.parameters.refresh(rebind)
        self.replica.refresh()
        if (known := len(self.local.grad_tensors)) < len(self.parameters.params):
            self.local.grow()
            self.watch(known)
        if self.has_grad_tensors:
            self.local.notice_changes()

    def close(self, reason: str) -> None:
        self.closed_because = self.closed_because or reason
        self.unwatch()
        self.replica.close()
        self.local.clear()
        self.local.owner = None  # it refers to this, and would keep it alive
