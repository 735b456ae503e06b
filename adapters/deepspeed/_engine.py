"""The engine: DeepSpeed's order of calls, over a sharded optimizer."""

import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DistributedSampler, IterableDataset

from shardwise import MemoryReport
from shardwise.integration import Controls, Ranks, resolve_set_to_none

from . import _precision, comm
from ._checkpoints import Checkpoints
from ._config import Settings
from ._config.review import MICRO, STEPS, TOTAL
from ._optimizer import EngineOptimizer, owner_of
from ._stage_3_names import NoHooks
from ._throughput import ThroughputTimer
from .runtime.dataloader import DeepSpeedDataLoader

_log = logging.getLogger("shardwise")


class DeepSpeedEngine(Checkpoints, nn.Module):
    """The model wrapper that `initialize` returns. Run forward, `backward`, `step` on each batch.

    An attribute that the engine lacks is looked up on `module`.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: EngineOptimizer | None,
        lr_scheduler: Any,
        settings: Settings,
        group: Ranks,
        device: torch.device,
        collate_fn: Callable[..., Any] | None,
    ) -> None:
        super().__init__()
        self.module, self._optimizer, self.lr_scheduler = module, optimizer, lr_scheduler
        self.optimizer = optimizer or (NoHooks() if settings.stage == 3 else None)
        self.basic_optimizer = optimizer.optimizer if optimizer else None
        self.training = module.training
        self.config = settings.written
        self.device, self.collate_fn = device, collate_fn
        self.training_dataloader: DeepSpeedDataLoader | None = None
        self.local_rank, self.global_rank = comm.get_local_rank(), dist.get_rank()
        self.world_size = dist.get_world_size()
        self.data_parallel_group = group.process_group
        self.dp_world_size, self.mp_world_size = group.size, 1
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self.mpu: Any = None
        self.enable_backward_allreduce = True
        self.tput_timer = ThroughputTimer(settings[TOTAL])

        self._settings, self._group = settings, group
        self._autocast_dtype = _precision.autocast_dtype(settings, device)
        self._forced_boundary: bool | None = None
        self._step_applied = self._inside_no_sync = False
        self._backward_calls = 0

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            module = vars(self).get("_modules", {}).get("module")
            if module is not None and hasattr(module, name):
                return getattr(module, name)
            raise AttributeError(
                f"Neither shardwise's DeepSpeedEngine nor its model has {name!r}."
            ) from None

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():  # reading the clock would break the graph
            self.tput_timer.start()
        if self.fp16_enabled() and self._settings["fp16.auto_cast"]:
            inputs = _precision.to_half(inputs)
        with _precision.autocast(self._autocast_dtype, self.device):
            return self.module(*inputs, **kwargs)

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Run the backward pass, and return the loss divided by the accumulation steps."""
        optimizer = self._trained("backward")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"backward needs a loss with one element, but got {found}.")
        optimizer.before_backward()
        if scale_wrt_gas:
            loss = loss / self.gradient_accumulation_steps()
        is_due = self.is_gradient_accumulation_boundary() and self.enable_backward_allreduce
        is_held = self._settings.accumulates_locally and not is_due
        with optimizer.scaling.running(), optimizer.no_sync() if is_held else nullcontext():
            _times(loss, optimizer.scaling.gain).backward(retain_graph=retain_graph)
        if is_due and not self._inside_no_sync and Controls(optimizer).options.reduce_in_step:
            self.allreduce_gradients()
        self._backward_calls += 1
        return loss

    def allreduce_gradients(self, bucket_size: int = 500_000_000) -> None:
        """Collective. Average what `backward` has not; below stage 2, only at a boundary.

        `bucket_size` only tunes DeepSpeed. The optimizer's buckets are used.
        """
        controls = Controls(self._trained("allreduce_gradients"))
        is_due = self._settings.stage >= 2 or self.is_gradient_accumulation_boundary()
        if is_due and self.dp_world_size > 1:
            (controls.average_in_place if controls.options.reduce_in_step else controls.reduce)()

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the loss scale, for a script that calls `.backward()` itself."""
        optimizer = self._trained("scale")
        optimizer.scaling.loss_was_scaled = True
        return _times(loss, optimizer.loss_scale)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside accumulate on this rank alone."""
        was_inside, self._inside_no_sync = self._inside_no_sync, True
        try:
            with self._trained("no_sync").no_sync():
                yield
        finally:
            self._inside_no_sync = was_inside

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """At an accumulation boundary: clip, update, clear the gradients, step the scheduler."""
        optimizer = self._trained("step")
        if self._inside_no_sync:
            raise RuntimeError(
                "engine.step() cannot run inside no_sync(). Call it after the block."
            )
        self._step_applied = False
        is_managed = self.managed_gradient_accumulation()
        if updates := self.is_gradient_accumulation_boundary() or not is_managed:
            self._update(optimizer, self._scheduler_arguments(lr_kwargs))
        self.tput_timer.stop(global_step=updates)
        optimizer.scaling.loss_was_scaled = False
        self.micro_steps += 1

    def _update(self, optimizer: EngineOptimizer, lr_kwargs: Mapping[str, Any]) -> None:
        scale = optimizer.loss_scale
        optimizer.step()
        if not self.zero_optimization():
            self._clear_stray_gradients()
        self._step_applied = not optimizer.overflow
        if self._step_applied and self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs)
        self.skipped_steps += optimizer.overflow
        self.global_steps += 1
        total, _, steps = self.get_batch_info()
        is_managed = self.managed_gradient_accumulation()
        self.global_samples += total if is_managed else total // steps * self._backward_calls
        self._backward_calls = 0
        if self._group.rank == 0:
            self._report(optimizer, scale)

    def _scheduler_arguments(self, lr_kwargs: Mapping[str, Any] | None) -> Mapping[str, Any]:
        if lr_kwargs or self.lr_scheduler is None:
            return lr_kwargs or {}
        first = next(iter(inspect.signature(self.lr_scheduler.step).parameters.values()), None)
        is_named = first and first.kind in (first.POSITIONAL_OR_KEYWORD, first.KEYWORD_ONLY)
        if first is None or not is_named or first.default is not first.empty:
            return {}
        if first.name == "metrics":
            raise TypeError(
                f"{type(self.lr_scheduler).__name__} needs a metric. Call "
                "engine.step(lr_kwargs={'metrics': value}), or keep it out of initialize() and "
                "step it yourself."
            )
        return {first.name: self.train_batch_size()}  # Megatron's schedulers count samples

    def _clear_stray_gradients(self) -> None:
        for name, param in self.module.named_parameters():
            if param.grad is not None and owner_of(param) is None:
                param.grad = None
                warnings.warn(
                    f"{name} is trainable, but in no engine's optimizer. Unlike at DeepSpeed's "
                    "stage 0, its gradient is not counted in the norm. Freeze it, or "
                    "give it to the optimizer.",
                    stacklevel=4,
                )

    def _report(self, optimizer: EngineOptimizer, scale: float) -> None:
        if optimizer.overflow:
            scales = f" The loss scale was {scale:g}, and is now {optimizer.loss_scale:g}."
            _log.warning(
                "Step %d was skipped, as its gradients are not finite (%d skipped so far).%s",
                self.global_steps,
                self.skipped_steps,
                scales if optimizer.loss_scaler.is_needed else "",
            )
        if (interval := self.steps_per_print()) and self.global_steps % interval == 0:
            facts = (self.global_steps, self.skipped_steps, self.get_lr(), self.get_mom())
            _log.info("step=%d, skipped=%d, lr=%s, mom=%s", *facts)

    def _trained(self, method: str) -> EngineOptimizer:
        if self._optimizer is None:
            raise RuntimeError(
                f'engine.{method}() needs an optimizer. Add an "optimizer" block to the config, '
                "or pass optimizer= to initialize()."
            )
        return self._optimizer

    def zero_grad(
        self, set_to_none: bool | None = None, *, set_grads_to_None: bool | None = None
    ) -> None:
        self.module.zero_grad(resolve_set_to_none(set_to_none, set_grads_to_None))

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` will update the weights."""
        if self._forced_boundary is not None:
            return self._forced_boundary
        is_last = (self.micro_steps + 1) % self.gradient_accumulation_steps() == 0
        return is_last and self.managed_gradient_accumulation()

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Force whether `step` updates, until the next call. None goes back to counting."""
        if not self.managed_gradient_accumulation():
            raise RuntimeError('With "managed_gradient_accumulation" off, every step() updates.')
        self._forced_boundary = is_boundary

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Set the global batch size, by changing the number of accumulation steps."""
        at_once = self.train_micro_batch_size_per_gpu() * self.dp_world_size
        if train_batch_size <= 0 or train_batch_size % at_once:
            raise ValueError(
                f"train_batch_size must be a positive multiple of {at_once} (the micro-batch size "
                f"times the ranks), but is {train_batch_size}."
            )
        if self._optimizer is not None:
            self._optimizer.scaling.accumulation_steps = train_batch_size // at_once
        self.tput_timer.batch_size = train_batch_size
        self._settings.values.update({TOTAL: train_batch_size, STEPS: train_batch_size // at_once})

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        total = micro_batch_size * self.gradient_accumulation_steps() * self.dp_world_size
        self.tput_timer.batch_size = total
        self._settings.values.update({TOTAL: total, MICRO: micro_batch_size})

    def was_step_applied(self) -> bool:
        return self._step_applied

    def get_global_grad_norm(self) -> Tensor | None:
        """The last update's norm, unscaled and before clipping; infinite if it was skipped."""
        return self._optimizer.latest_grad_norm() if self._optimizer else None

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self._filled_groups()]

    def get_mom(self) -> list[Any]:
        return [group.get("betas", group.get("momentum", 0.0)) for group in self._filled_groups()]

    def _filled_groups(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups if self._optimizer else []
        return [group for group in groups if group["params"]]

    def get_data_parallel_rank(self) -> int:
        return self._group.rank

    def memory_report(self) -> MemoryReport:
        return self._trained("memory_report").memory_report()

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[..., Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DeepSpeedDataLoader:
        """A loader of this rank's share, shuffled unless `route` is "eval" or "predict"."""
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(
                f"A {type(dataset).__name__} cannot be split between ranks by index. Pass a "
                "map-style dataset, or build the DataLoader yourself."
            )
        if data_sampler is None:
            shuffle = route not in ("eval", "predict")
            data_sampler = DistributedSampler(dataset, self._group.size, self._group.rank, shuffle)
        return DeepSpeedDataLoader(
            dataset,
            batch_size or self.train_micro_batch_size_per_gpu(),
            sampler=data_sampler,
            num_workers=2 if num_local_io_workers is None else num_local_io_workers,
            collate_fn=collate_fn or self.collate_fn,
            pin_memory=pin_memory and self.device.type == "cuda",
            drop_last=self.dataloader_drop_last(),
        )

    def compile(
        self, backend: Any = "inductor", compile_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Compile the module in place with `torch.compile`."""
        self.module.compile(**{**(compile_kwargs or {}), "backend": backend})

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        """Free the device for other work. It takes the arguments of the optimizer's method."""
        self._trained("offload_states").offload_states(*args, **kwargs)

    def reload_states(self, non_blocking: bool = False) -> None:
        self._trained("reload_states").reload_states(non_blocking)

    def empty_partition_cache(self) -> None:
        """Does nothing: stage 3 reshards each block as soon as it has run."""

    def destroy(self) -> None:
        """Take the hooks off the model, which can then be trained in any other way.

        Stage 3's weights stay sharded, since scripts call this to free memory.
        """
        if self._optimizer is not None:
            self._optimizer.release()


def _times(loss: Tensor, factor: float) -> Tensor:
    """Multiply the loss in at least fp32, since a scaled loss soon outgrows fp16."""
    return loss if factor == 1 else loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor
