"""Reducing once for each step of a pipeline's schedule, and not for each of its micro-batches.

torch's stages do that only for DDP and FSDP, which they know by class. A call of `step` that does
not come through here reduces after every backward pass, with the same result.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from shardwise._grads.reducer import Reducer
from shardwise._params.pipeline import schedules_of
from shardwise._utils import torch_private


def reduce_once_a_step(reducer: Reducer) -> None:
    """Have the schedules that run these parameters accumulate, unless memory comes first."""
    options = reducer.parameters.options
    if reducer.has_grad_tensors and options.stage != 3 and not options.offload_gradients:
        for schedule in schedules_of(reducer.parameters.pipeline.stages):
            schedule.step = _Step(schedule, reducer)


class _Step:
    """Stands in for one schedule's `step`, for as long as the optimizer is open."""

    def __init__(self, schedule: Any, reducer: Reducer) -> None:
        self._schedule, self._reducer = weakref.ref(schedule), weakref.ref(reducer)
        # Set if another optimizer, or the script, has replaced the method before.
        self._replaced: Callable[..., Any] | None = vars(schedule).get("step")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        schedule: Any = self._schedule()
        step, reducer = self._replaced or type(schedule).step.__get__(schedule), self._reducer()
        is_training = torch.is_grad_enabled() and torch_private.runs_backward(schedule)
        if reducer is None or not (is_training and reducer.is_active and reducer.is_syncing):
            return step(*args, **kwargs)
        with reducer.no_sync():
            result = step(*args, **kwargs)
        reducer.reduce_accumulated()
        return result
