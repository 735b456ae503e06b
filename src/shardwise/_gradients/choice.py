"""Choosing the stage: 1 if DistributedDataParallel averages the gradients, else 2."""

import gc
from collections.abc import Collection, Iterator

from torch.nn.parallel import DistributedDataParallel

from shardwise import _torch_private
from shardwise._buffers import Buffers
from shardwise._options import Options, Stage


class StageChoice:
    """Decided at the first backward pass or step, since DDP may wrap the model until then."""

    def __init__(self, options: Options, buffers: Buffers) -> None:
        self._buffers = buffers
        self._needs_stage_2 = options.reduce_in_step or options.reduce_dtype is not None
        self.stage: Stage = 2 if self._needs_stage_2 else options.stage
        self.is_checked = self.stage == 1

    def decide(self) -> Stage:
        if not self.is_checked:
            under_ddp = bool(find_wrappers(self._buffers.index_of))
            if under_ddp and self.stage == 2:
                options = " reduce_dtype and reduce_in_step need stage 2." * self._needs_stage_2
                raise RuntimeError(
                    "At stage 2 the optimizer averages the gradients itself, but these parameters "
                    "run under DistributedDataParallel. Remove that wrapper, or use stage=1."
                    + options
                )
            self.settle(1 if under_ddp else 2)
        return self.stage

    def settle(self, stage: Stage) -> None:
        if not self.is_checked:
            self.stage, self.is_checked = stage, True


def find_wrappers(identities: Collection[int]) -> list[DistributedDataParallel]:
    """The live DDP modules that average any of the parameters with these ids.

    DDP leaves no mark on a parameter, but every instance refers to its class.
    """

    def search() -> list[DistributedDataParallel]:
        return [
            found
            for found in gc.get_referrers(*_family(DistributedDataParallel))
            if issubclass(type(found), DistributedDataParallel)
            and any(id(param) in identities for param in _torch_private.averaged_parameters(found))
        ]

    if not search():
        return []
    gc.collect()  # a wrapper that the user has dropped must not count
    return search()


def _family(cls: type[object]) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)
