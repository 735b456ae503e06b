"""Stands in for `torch.distributed.optim.ZeroRedundancyOptimizer` and its DDP hooks."""

import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardwise.integration import after_backward, build_optimizer, split_options

from ._drop_in import WithRanks

__all__ = ["ZeroRedundancyOptimizer", "hook_with_zero_step", "hook_with_zero_step_interleaved"]

_CommunicationHook = Callable[[Any, GradBucket], torch.futures.Future[Tensor]]


@dataclass
class _Overlap:
    """The state of stepping from inside backward."""

    is_hooked: bool = False
    is_stepping: bool = False
    # Only autograd holds the queued step, so a backward pass that raises leaves none behind.
    queued: Callable[[], object] = field(default_factory=lambda: lambda: None)
    # torch's own hooks write these. Until `status` says initialised, they only average.
    status: int = 0
    params_per_bucket: list[Any] = field(default_factory=list)
    shard_buckets: bool = False


class ZeroRedundancyOptimizer(WithRanks):
    """Shards `optimizer_class`'s state. DDP, or the user, averages the gradients.

    Args:
        params: Parameters or groups, as for any torch optimizer.
        optimizer_class: The optimizer to run.
        process_group: The ranks that share the optimizer. By default, all.
        parameters_as_bucket_view: Has no effect, since parameters never need to move.
        overlap_with_ddp: Let `hook_with_zero_step` make the step, at the end of backward.
        defaults: The arguments of `optimizer_class`, and `ShardedOptimizer`'s options.
    """

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: Callable[..., Optimizer],
        process_group: dist.ProcessGroup | None = None,
        parameters_as_bucket_view: bool = False,
        overlap_with_ddp: bool = False,
        **defaults: Any,
    ) -> None:
        self.parameters_as_bucket_view = parameters_as_bucket_view
        self._overlap_with_ddp, self._overlap = overlap_with_ddp, _Overlap()
        options, arguments = split_options(optimizer_class, defaults)
        options = {"stage": 1, "master_weights": False, "process_group": process_group, **options}
        super().__init__(
            lambda: build_optimizer(optimizer_class, _checked(params), arguments), **options
        )
        self.initialized = True

    def _update_parameters(self, **kwargs: Any) -> None:
        if self._overlap.is_hooked and not self._overlap.is_stepping:
            warnings.warn(
                "With overlap_with_ddp=True the DDP hook has made the step during backward, so "
                "step() does nothing. Leave it out of the training loop.",
                stacklevel=2,
            )
        else:
            super()._update_parameters(**kwargs)

    def _step_after_backward(self) -> None:
        """Queue one step for the end of this backward pass.

        A communication hook calls this. Join also runs those outside any pass, and nothing is
        queued.
        """
        overlap = self._overlap
        if overlap.queued() is not None:
            return

        def step() -> None:
            overlap.queued, overlap.is_stepping = lambda: None, True
            try:
                self.step()
            finally:
                overlap.is_stepping = False

        if after_backward(step):
            overlap.is_hooked, overlap.queued = True, weakref.ref(step)

    # torch's own hooks use the next two. They read `_overlap_info` for every bucket that DDP sends.

    @property
    def _overlap_info(self) -> _Overlap:
        self._step_after_backward()
        return self._overlap

    def _init_zero_for_overlap(self) -> None:
        self._overlap.params_per_bucket.clear()


def _checked(params: Any) -> Any:
    if isinstance(params, Tensor):
        return params  # the optimizer refuses it
    params = list(params)
    groups = [entry for entry in params if isinstance(entry, dict)]
    if groups and len(groups) < len(params):
        raise TypeError("params must be all tensors or all dicts, not a mixture.")
    if any("params" not in group for group in groups):
        raise ValueError("Each parameter group needs the key 'params'.")
    return params


def hook_with_zero_step(
    hook: _CommunicationHook,
    ddp: DistributedDataParallel,
    zero: ZeroRedundancyOptimizer,
    shard_buckets: bool = False,
) -> _CommunicationHook:
    """A hook for `ddp.register_comm_hook` that runs `hook`, and steps `zero` as backward ends.

    `zero` splits its buckets over all ranks, whatever `shard_buckets` says.
    """
    if not (isinstance(zero, ZeroRedundancyOptimizer) and zero._overlap_with_ddp):
        raise ValueError(
            "This hook needs shardwise's ZeroRedundancyOptimizer, built with overlap_with_ddp=True."
        )

    # DDP checks this name and these annotations.
    def average_then_step(state: Any, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        zero._step_after_backward()
        return hook(state, bucket)

    return average_then_step


hook_with_zero_step_interleaved = hook_with_zero_step
