"""The optimizer that `initialize` returns."""

import math
import warnings
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise import ShardedOptimizer
from shardwise.integration import Controls, parameters_of

from . import _precision
from ._backward import BackwardScaling
from ._config import Settings
from ._loss_scale import LossScaler
from ._stage_3_names import NoHooks, forget
from .runtime.zero.offload_config import OffloadDeviceEnum
from .runtime.zero.offload_config import OffloadStateTypeEnum as Kind

_newest_first: list["weakref.ref[EngineOptimizer]"] = []


class EngineOptimizer(ShardedOptimizer):
    """A sharded optimizer whose `step` unscales, clips, skips an overflow and clears gradients."""

    # The plain optimizer that this was built from. The two share `param_groups`.
    optimizer: Optimizer
    scaling: BackwardScaling
    clip_grad: float
    check_grad_overflow: bool
    _has_local_state = True
    overflow = False
    global_grad_norm: Tensor | None = None
    # Set by a loop that has finished its backward passes, and has yet to step.
    is_update_due = False
    # What the script has done to the gradients ahead of the step.
    _is_unscaled = _is_clipped = False
    _norm_before_clip: Tensor | None = None
    # The config's `offload_optimizer` and `offload_parameters`, which `reload_states` goes back to.
    _configured_offload: tuple[bool, bool]
    parameter_offload = property(lambda _: NoHooks())

    @classmethod
    def around(
        cls,
        built: Optimizer,
        settings: Settings,
        device: torch.device,
        ranks: int,
        accumulation_steps: int,
        **options: Any,
    ) -> "EngineOptimizer":
        """Shard `built`, to scale and clip as the config says. Collective."""
        scaling = BackwardScaling(
            LossScaler.configured(settings, _precision.autocast_dtype(settings, device)),
            ranks if settings["gradient_allreduce_op"] == "sum" else 1,
            accumulation_steps,
        )
        self = cls.from_optimizer(built, **options)
        self.optimizer, self.scaling, self.clip_grad = built, scaling, settings["gradient_clipping"]
        self.check_grad_overflow = (
            settings["bf16.check_grad_overflow"] or not settings["bf16.enabled"]
        )
        configured = Controls(self).options
        self._configured_offload = configured.offload_optimizer, configured.offload_parameters
        _newest_first[:] = [weakref.ref(self), *(ref for ref in _newest_first if ref())]
        scaling.watch(parameters_of(self))
        weakref.finalize(self, scaling.close)
        return self

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise AttributeError(
                f"shardwise's stand-in for DeepSpeed's optimizer has no {name!r}. It is a "
                "torch.optim.Optimizer; for masters, gradients and state, use utils.safe_get_*."
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if hasattr(self, "scaling"):  # Optimizer.__init__ calls this too
            self.scaling.watch(self.param_groups[-1]["params"])

    @property
    def loss_scaler(self) -> LossScaler:
        return self.scaling.scaler

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.cur_scale

    cur_scale = loss_scale

    @property
    def dynamic_loss_scale(self) -> bool:
        return self.loss_scaler.dynamic

    def has_overflow(self, partition_gradients: bool = True) -> bool:
        """Collective. Whether the gradients so far are not finite, on any rank."""
        return not math.isfinite(Controls(self).norm())

    def check_overflow(self, partition_gradients: bool = True) -> None:
        """Collective. Set `overflow` ahead of the step. The loss scale stays as it is."""
        self.overflow = self.has_overflow(partition_gradients)

    def unscale_gradients(self) -> float:
        """Collective. Divide the gradients by the loss scale now, and return the scale left.

        Ordinary fp16 gradients keep it, since they would underflow. Sharded ones are fp32.
        """
        grads = self._gradients()
        if grads and self.loss_scaler.is_needed and self._norm_before_clip is None:
            # It records an overflow, which a clip by value would hide from the step.
            self._norm_before_clip = Controls(self).norm() / self._scale_left
        is_narrow = any(type(grad) is Tensor and grad.dtype == torch.float16 for grad in grads)
        if self._scale_left != 1 and grads and not is_narrow:
            Controls(self).scale(1 / self._scale_left)
            self._is_unscaled = True
        return self._scale_left

    def before_backward(self) -> None:
        """Undo `unscale_gradients`, and forget any clip, since more is about to be added."""
        if self._is_unscaled and self._gradients():
            Controls(self).scale(self.loss_scale)
        self._is_unscaled = self._is_clipped = False
        self._norm_before_clip = None

    def clip_before_step(self, params: list[Tensor], limit: float, order: float) -> Tensor | None:
        """Collective. Clip as torch's function does, in place of the config's clip in this step.

        Returns the norm before, unscaled. With no gradients it is that of the last step.
        """
        if not self._gradients():
            return self.global_grad_norm
        scale = self.unscale_gradients()
        given, own = (
            {p for p in each if p.grad is not None} for each in (params, parameters_of(self))
        )
        if given == own and limit:
            norm = self.clip_grad_norm(limit * scale, order) / scale
            if order == 2 and self._norm_before_clip is None:
                self._norm_before_clip = norm
        else:
            norm = _total_norm([p.grad for p in params if p.grad is not None], order) / scale
            torch.nn.utils.clip_grads_with_norm_(params, limit, norm)
        if limit != math.inf:
            self._is_clipped = True
            if self.clip_grad and not math.isclose(self.clip_grad, limit):
                warnings.warn(
                    f"The script clips to {limit:g}, which takes the place of the config's "
                    f'"gradient_clipping", or its default: {self.clip_grad:g}.',
                    stacklevel=4,
                )
        return norm

    def latest_grad_norm(self) -> Tensor | None:
        """The norm for the update that is due, or else the last one's; before any clip."""
        if not self.is_update_due:
            return self.global_grad_norm
        if self._norm_before_clip is not None:
            return self._norm_before_clip
        return _total_norm(self._gradients(), 2.0) / self._scale_left

    def _gradients(self) -> list[Tensor]:
        return [param.grad for param in parameters_of(self) if param.grad is not None]

    @property
    def _scale_left(self) -> float:
        return 1.0 if self._is_unscaled else self.loss_scale

    def zero_grad(
        self, set_to_none: bool | None = None, *, set_grads_to_None: bool | None = None
    ) -> None:
        self._is_unscaled = False
        super().zero_grad(set_to_none, set_grads_to_None=set_grads_to_None)
        self.is_update_due = False
        self.before_backward()

    def _update_parameters(self, **kwargs: Any) -> None:
        scale, limit = self._scale_left, 0.0 if self._is_clipped else self.clip_grad
        norm = reported = self._norm_before_clip
        if norm is None or limit or self.check_grad_overflow:  # the script may have edited since
            norm = self.clip_grad_norm(None) / scale
        reported = norm if reported is None else reported
        # This waits for the device, as DeepSpeed does: a skipped step must hold the scheduler back.
        self.overflow = self.check_grad_overflow and not math.isfinite(norm + reported)
        self.global_grad_norm = torch.full_like(norm, math.inf) if self.overflow else reported
        self.loss_scaler.update_scale(self.overflow)
        if not self.overflow:
            clipped = (limit / (norm + 1e-6)).clamp(max=1.0) if limit else 1.0
            self._update_with(clipped / scale, kwargs)
        self.zero_grad()

    def _update_with(self, factor: float | Tensor, kwargs: dict[str, Any]) -> None:
        """Update with the gradients times `factor`, applied in fp32 since fp16 would underflow."""
        if isinstance(factor, Tensor) or factor != 1:
            Controls(self).scale(factor, in_update=True)
        super()._update_parameters(**kwargs)

    def offload_states(
        self,
        include: Iterable[Kind] | None = None,
        device: OffloadDeviceEnum = OffloadDeviceEnum.cpu,
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Move this rank's shards to pinned host memory, until `reload_states`. The host waits.

        The state and the masters move together. Meanwhile the engine works as under offload.
        """
        controls, options = Controls(self), Controls(self).options
        if OffloadDeviceEnum(device) is OffloadDeviceEnum.nvme:
            raise ValueError("Offload to NVMe is not supported. Use OffloadDeviceEnum.cpu.")
        kinds = set(Kind if include is None else map(Kind, include))
        if include is not None and Kind.lp_params in kinds and options.stage != 3:
            raise ValueError(
                "Below stage 3 the weights stay on the device. Leave out lp_params, or use stage 3."
            )
        if OffloadDeviceEnum(device) is OffloadDeviceEnum.none:
            return
        controls.set_offload(
            options.offload_optimizer or bool(kinds & {Kind.optim_states, Kind.hp_params}),
            options.offload_parameters or (Kind.lp_params in kinds and options.stage == 3),
        )
        if kinds & {Kind.lp_grads, Kind.contiguous_grad_buffer}:
            controls.offload_gradients()

    def reload_states(self, non_blocking: bool = False) -> None:
        """Move back what `offload_states` has moved. Gradients return at their next use."""
        Controls(self).set_offload(*self._configured_offload)

    def close(self) -> None:
        self.release()
        super().close()
        if (model := Controls(self).options.module) is not None:
            forget(model)

    def release(self) -> None:
        """Close the optimizer, but leave stage 3's weights sharded."""
        _newest_first[:] = [ref for ref in _newest_first if ref() is not self]
        self.scaling.close()
        Controls(self).close()


def _total_norm(grads: list[Tensor], order: float) -> Tensor:
    """The norm of ordinary or sharded gradients. One rank may ask alone."""
    widened = [
        grad.float() if type(grad) is Tensor and grad.itemsize < 4 else grad for grad in grads
    ]
    return torch.nn.utils.get_total_norm(widened, order)


def owner_of(param: Tensor) -> EngineOptimizer | None:
    """The newest live engine's optimizer that holds `param`."""
    for ref in _newest_first:
        optimizer = ref()
        if optimizer is not None and any(param is held for held in parameters_of(optimizer)):
            return optimizer
    return None
