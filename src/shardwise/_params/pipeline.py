"""Finding the stages of `torch.distributed.pipelining` that run some parameters."""

import gc
import sys
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from shardwise._comm.group import Group
from shardwise._utils import torch_private
from shardwise._utils.heap import live_instances


class Stage(NamedTuple):
    """One of this rank's stages. It outlasts torch's object, and keeps no model alive."""

    number: int
    module: "weakref.ref[nn.Module]"
    process_group: dist.ProcessGroup | None


def stages_of(params: Collection[Tensor]) -> list[Stage]:
    """Return this rank's live stages of the pipeline that runs any of these, in their order.

    A pipeline whose stages are all on this rank does not count.
    """
    if "torch.distributed.pipelining" not in sys.modules or not dist.is_initialized():
        return []
    if not _live_stages(params):
        return []
    gc.collect()  # one that the script has dropped must count on no rank
    return _live_stages(params)


def _live_stages(params: Collection[Tensor]) -> list[Stage]:
    held = set(map(id, params))
    live = live_instances(torch_private.pipeline_stage_class(), like=next(iter(params), None))
    built = [stage for stage in live if getattr(stage, "group_size", 1) > 1]
    own = [stage for stage in built if not held.isdisjoint(map(id, stage.submod.parameters()))]
    found = (Stage(each.stage_index, weakref.ref(each.submod), each.group) for each in own)
    return sorted(found, key=lambda stage: stage.number)


def schedules_of(stages: Sequence[Stage]) -> list[Any]:
    """Return the live schedules that run any of these stages."""
    modules = [module for stage in stages if (module := stage.module()) is not None]
    live = live_instances(torch_private.pipeline_schedule_class(), like=next(iter(modules), None))
    ids = set(map(id, modules))
    return [x for x in live if any(id(each.submod) in ids for each in torch_private.stages_in(x))]


class Pipeline:
    """The pipeline that an optimizer's parameters are in, if any.

    The stages may be built after the optimizer, so they are sought at several points.
    """

    def __init__(self, params: Sequence[Tensor], group: Group) -> None:
        self._params, self._own = params, group
        # One rank of each stage, once a pipeline is found.
        self.group: Group | None = None
        self.stages: list[Stage] = []
        # Whether it is not found yet, and the job has ranks that could hold other stages.
        self.is_possible = group.process_group is not None and group.size < dist.get_world_size()

    def find(self, params: Collection[Tensor] | None = None) -> None:
        """Look for the stages, and raise if the optimizer would take them for replicas."""
        if self.group is not None or not (stages := stages_of(params or self._params)):
            return
        group = Group.resolve(stages[0].process_group)
        if len(set(group.global_ranks).intersection(self._own.global_ranks)) > 1:
            raise ValueError(
                "The optimizer's process_group holds several stages of a pipeline, which it would "
                'take for copies of one model. Pass process_group=mesh["dp"], which may have one '
                "rank."
            )
        self.group, self.stages, self.is_possible = group, stages, False
