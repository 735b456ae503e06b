"""Choosing between stages 1 and 2, by whether DistributedDataParallel averages the gradients."""

import gc
from collections.abc import Callable

from torch.nn.parallel import DistributedDataParallel

from shardwise._params.options import Stage
from shardwise._params.parameters import Parameters
from shardwise._utils import torch_private

_STAGE_2_OPTIONS = ("reduce_dtype", "reduce_in_step", "offload_gradients")


class StageChoice:
    """An optimizer's stage: 1 if DDP averages its gradients, and 2 if it does so itself.

    DDP may wrap the model after the optimizer is built, so the choice waits for the first backward
    pass. Stage 3 has the gradients of stage 2, and counts as 2 here.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._parameters, options = parameters, parameters.options
        self._needs_stage_2 = [name for name in _STAGE_2_OPTIONS if getattr(options, name)]
        # Stage 3 has the gradients of stage 2.
        self._named = 3 if options.stage == 3 else 2
        self.stage: Stage = 2 if self._needs_stage_2 or self._named == 3 else options.stage
        self.is_decided = self.stage == 1

    @property
    def shown(self) -> Stage:
        """The stage that the user sees."""
        return 3 if self._named == 3 else self.stage

    def decide(self) -> Stage:
        """Return the stage, and first look for DDP if it is still open."""
        if not self.is_decided:
            self._parameters.pipeline.find()
            under_ddp = bool(find_ddp(self._parameters))
            if under_ddp and self.stage == 2:
                options = "".join(f" {name} needs stage 2." for name in self._needs_stage_2)
                raise RuntimeError(
                    f"At stage {self._named} the optimizer averages the gradients itself, but "
                    "these parameters run under DistributedDataParallel. Remove that wrapper, or "
                    "use stage=1." + options
                )
            self.stage, self.is_decided = 1 if under_ddp else 2, True
        return self.stage


def find_ddp(parameters: Parameters) -> list[DistributedDataParallel]:
    """Return the live DDP modules that average any of these parameters."""
    held = parameters.index_of
    return live_ddp(lambda ddp: any(id(p) in held for p in torch_private.averaged_parameters(ddp)))


def live_ddp(
    is_wanted: Callable[[DistributedDataParallel], bool] = lambda _: True,
) -> list[DistributedDataParallel]:
    """Return the live DDP modules.

    DDP marks no parameter, but each instance refers to its class.
    """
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
