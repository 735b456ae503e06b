"""Stands in for fairscale's `OSS`, `ShardedDataParallel` and `ShardedGradScaler`."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

import shardwise
from shardwise.integration import (
    Controls,
    DataParallel,
    Options,
    Ranks,
    build_optimizer,
    combine_norms,
    resolve_set_to_none,
    split_options,
    sync_module,
)

from ._drop_in import WithRanks

__all__ = ["OSS", "ShardedDataParallel", "ShardedGradScaler"]


class OSS(WithRanks):
    """Shards `optim`'s state. `ShardedDataParallel`, DDP or the user averages the gradients.

    Args:
        params: Parameters or groups, as for any torch optimizer.
        optim: The optimizer to run.
        group: The ranks that share the optimizer. By default, all.
        broadcast_buffer_size: Unused, as in fairscale. `bucket_cap_mb` sizes the messages.
        broadcast_fp16: Send the updated weights in float16. Their owner keeps them exact.
        force_broadcast_object: Chose between two ways to send the same state. There is one here.
        default: The arguments of `optim`, and `ShardedOptimizer`'s options.
    """

    def __init__(
        self,
        params: Iterable[Any],
        optim: Callable[..., Optimizer] = SGD,
        group: dist.ProcessGroup | None = None,
        broadcast_buffer_size: int = -1,
        broadcast_fp16: bool = False,
        force_broadcast_object: bool = False,
        **default: Any,
    ) -> None:
        options, arguments = split_options(optim, default)
        for ours, theirs, value in (
            ("process_group", "group", group),
            ("gather_dtype", "broadcast_fp16", torch.float16 if broadcast_fp16 else None),
        ):
            if value is not None and options.setdefault(ours, value) is not value:
                raise ValueError(f"{theirs} and {ours} set the same thing: pass only one.")
        self.force_broadcast_object = force_broadcast_object
        self._wants_stage_1 = options.get("stage") == 1
        reduces = any(map(options.get, ("reduce_dtype", "reduce_in_step", "offload_gradients")))
        options = {"stage": 2 if reduces else 1, "master_weights": False, **options}
        super().__init__(lambda: build_optimizer(optim, params, arguments), **options)

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self.process_group

    @property
    def broadcast_fp16(self) -> bool:
        return Controls(self).options.gather_dtype == torch.float16

    @broadcast_fp16.setter
    def broadcast_fp16(self, value: bool) -> None:
        if bool(value) != self.broadcast_fp16:
            raise ValueError(f"Pass broadcast_fp16={value} to OSS; it cannot be changed later.")

    @property
    def backend(self) -> str | None:
        return None if self.group is None else dist.get_backend(self.group)

    @torch.no_grad()
    def clip_grad_norm(
        self,
        max_norm: float | None,
        norm_type: float | str = 2.0,
        filter_params_fn: Callable[[list[Tensor]], Iterable[Tensor]] | None = None,
    ) -> Tensor:
        """Collective over the whole job. Returns the norm before clipping.

        `filter_params_fn` picks the parameters that count towards the norm; all are scaled. Ranks
        outside `group` are taken to hold other parts of the model, and their norms count too.
        """
        spans_the_job = self.group is None or self.world_size == dist.get_world_size()
        if filter_params_fn is None and spans_the_job:
            return super().clip_grad_norm(max_norm, norm_type)
        if Controls(self).options.reduce_in_step:
            raise ValueError(
                "With reduce_in_step, clip_grad_norm takes neither filter_params_fn nor a group "
                "smaller than the job. Remove reduce_in_step."
            )
        limit = Options(max_grad_norm=None if max_norm is None else float(max_norm)).max_grad_norm
        order = float(norm_type)
        norm = Controls(self).norm(order)
        params = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        if filter_params_fn is not None:
            grads = [p.grad for p in filter_params_fn(list(params)) if p.grad is not None]
            norm = nn.utils.get_total_norm(grads, order).to(norm)
        if not spans_the_job:
            norm = combine_norms(norm, order, replicas=self._replicas)
        if limit:
            nn.utils.clip_grads_with_norm_(params, limit, norm)
        Controls(self).set_grad_norm(norm)
        return norm

    def _clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        # `max_grad_norm` is the core's option, and spans `group` alone as it does there.
        return super().clip_grad_norm(max_norm, norm_type)

    @cached_property
    def _replicas(self) -> int:
        return Controls(self).replicas()

    def state_dict(self, all_ranks: bool = False) -> dict[str, Any]:
        """Plain torch format. `all_ranks=True` is collective, and gathers to every rank."""
        if all_ranks:
            self.consolidate_state_dict(recipient_rank=-1)
        return super().state_dict()

    def partition_parameters(self) -> list[list[dict[str, Any]]]:
        """For each rank, the groups with only the parameters that it holds a piece of."""
        return [
            [
                {**each, "params": [p for p in each["params"] if p in held]}
                for each in self.param_groups
            ]
            for held in Controls(self).partition()
        ]

    def refresh_trainable(self) -> None:
        """Never needed: every step follows freezing and unfreezing."""


class ShardedDataParallel(DataParallel):
    """Makes the optimizers average and shard their gradients during backward. Collective.

    Args:
        module: The model. Attributes that the wrapper lacks are read from it.
        sharded_optimizer: One `OSS`, or a list of them.
        process_group: If given, it must have the optimizers' ranks.
        broadcast_buffers: Take rank 0's buffers before each forward pass outside `no_sync`.
        sync_models_at_startup: Take rank 0's parameters and buffers now.
        reduce_buffer_size: Only 0 has a meaning, for `reduce_fp16`. The optimizer's
            `bucket_cap_mb` sizes the messages.
        auto_refresh_trainable: Freezing and unfreezing are followed either way.
        reduce_fp16: Send gradients in float16. As in fairscale, it needs `reduce_buffer_size=0`.
        warn_on_trainable_params_changed: Such a change costs nothing here, so nothing warns.
    """

    def __init__(
        self,
        module: nn.Module,
        sharded_optimizer: shardwise.ShardedOptimizer | Sequence[shardwise.ShardedOptimizer],
        process_group: dist.ProcessGroup | None = None,
        broadcast_buffers: bool = True,
        sync_models_at_startup: bool = True,
        reduce_buffer_size: int = 2**23,
        auto_refresh_trainable: bool = True,
        reduce_fp16: bool = False,
        warn_on_trainable_params_changed: bool = True,
    ) -> None:
        given = sharded_optimizer
        optimizers = list(given) if isinstance(given, Sequence) else [given]
        group = _common_group(optimizers, process_group)
        super().__init__(module, optimizers, group, "forward" if broadcast_buffers else None)
        self._process_group = group
        devices = [param.device for param in module.parameters()]
        self.is_multi_device_module = len(set(devices)) > 1
        self.device_type = devices[0].type if devices else "cpu"
        if reduce_fp16 and reduce_buffer_size > 0:
            warnings.warn(
                "reduce_fp16 is off: as in fairscale, it needs reduce_buffer_size=0.", stacklevel=2
            )
            reduce_fp16 = False
        for optimizer in optimizers:
            Controls(optimizer).take_over_averaging(torch.float16 if reduce_fp16 else None)
        if sync_models_at_startup:
            sync_module(module, self._process_group)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self.buffers_are_due = self.is_syncing  # fairscale's rule: evaluation broadcasts too
        return super().forward(*inputs, **kwargs)

    def reduce(self) -> None:
        """Collective. Average what has accumulated inside `no_sync`."""
        for optimizer in self.sharded_optimizers():
            Controls(optimizer).reduce()

    def sync_buffers(self, blocking: bool = False) -> None:
        """Collective. Take rank 0's buffers. They are ready on return, `blocking` or not."""
        shardwise.sync_buffers(self.module, self._process_group)

    def refresh_trainable(self) -> None:
        """Never needed: every backward pass follows freezing and unfreezing."""

    def zero_grad(
        self, set_to_none: bool | None = None, *, set_grads_to_None: bool | None = None
    ) -> None:
        """Make the gradients zero, or with `set_to_none=True` drop them."""
        super().zero_grad(resolve_set_to_none(set_to_none, set_grads_to_None, default=False))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
            return getattr(self.module, name)


def _global_ranks(group: dist.ProcessGroup | None) -> tuple[int, ...]:
    if not dist.is_initialized():
        return (0,)
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))


def _common_group(
    optimizers: Sequence[Any], given: dist.ProcessGroup | None
) -> dist.ProcessGroup | None:
    if not optimizers:
        raise ValueError("ShardedDataParallel needs at least one optimizer.")
    for optimizer in optimizers:
        if not isinstance(optimizer, shardwise.ShardedOptimizer):
            raise TypeError(
                f"ShardedDataParallel needs the OSS of shardwise.adapters.fairscale, not "
                f"{type(optimizer)}. Import both from there."
            )
        if getattr(optimizer, "_wants_stage_1", False):
            raise ValueError(
                "ShardedDataParallel shards the gradients, which OSS(stage=1) forbids. For full "
                "gradients, wrap the model in DistributedDataParallel."
            )
    groups = [optimizer.process_group for optimizer in optimizers]
    given = given and Ranks("ShardedDataParallel", given).process_group  # it may be a mesh
    ranks = {_global_ranks(group) for group in [*groups, given or groups[0]]}
    if len(ranks) > 1:
        raise ValueError(
            f"ShardedDataParallel and its optimizers must share their ranks, but have "
            f"{sorted(ranks)}. Give them all the same group."
        )
    return given or groups[0]


class ShardedGradScaler(torch.amp.GradScaler):
    """A `GradScaler` that takes float16 gradients, and skips a step on all ranks or on none.

    Collective over `process_group`, by default all ranks. It also works on a CPU.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        super().__init__(
            device, init_scale, growth_factor, backoff_factor, growth_interval, enabled
        )
        self.group = process_group

    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool = True
    ) -> dict[torch.device, Tensor]:
        found = super()._unscale_grads_(optimizer, inv_scale, found_inf, True)
        if _has_the_same_gradients(optimizer, self.group):
            return found
        here = sum(
            (flag.to(found_inf.device) for flag in found.values()), torch.zeros_like(found_inf)
        )
        return {found_inf.device: combine_norms(here, math.inf, self.group)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the empty state that fairscale's scaler saves where there is no CUDA."""
        if state_dict:
            super().load_state_dict(state_dict)


def _has_the_same_gradients(optimizer: Optimizer, group: dist.ProcessGroup | None) -> bool:
    return (
        isinstance(optimizer, shardwise.ShardedOptimizer)
        and optimizer.stage in (2, 3)
        and not Controls(optimizer).options.reduce_in_step
        and _global_ranks(optimizer.process_group) == _global_ranks(group)
    )
