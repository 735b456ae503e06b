"""The optimizer that `initialize` returns."""

import math
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardwise import ShardedOptimizer
from shardwise.integration import Controls, parameters_of

from ._backward import BackwardScaling
from ._loss_scale import LossScaler
from ._stage_3_names import NoHooks, forget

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
    parameter_offload = property(lambda _: NoHooks())

    @classmethod
    def around(
        cls,
        built: Optimizer,
        scaling: BackwardScaling,
        clip_grad: float,
        check_grad_overflow: bool,
        **options: Any,
    ) -> "EngineOptimizer":
        self = cls.from_optimizer(built, **options)
        self.optimizer, self.scaling = built, scaling
        self.clip_grad, self.check_grad_overflow = clip_grad, check_grad_overflow
        _newest_first[:] = [weakref.ref(self), *(ref for ref in _newest_first if ref())]
        scaling.watch(parameters_of(self))
        weakref.finalize(self, scaling.close)
        return self

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise AttributeError(f"shardwise's stand-in for DeepSpeed's optimizer has no {name!r}.")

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

    def _update_parameters(self, **kwargs: Any) -> None:
        scale = self.loss_scale
        norm = self.clip_grad_norm(None) / scale
        # This waits for the device, as DeepSpeed does: a skipped step must hold the scheduler back.
        self.overflow = self.check_grad_overflow and not math.isfinite(norm)
        self.global_grad_norm = torch.full_like(norm, math.inf) if self.overflow else norm
        self.loss_scaler.update_scale(self.overflow)
        if not self.overflow:
            clipped = (self.clip_grad / (norm + 1e-6)).clamp(max=1.0) if self.clip_grad else 1.0
            self._update_with(clipped / scale, kwargs)
        self.zero_grad()

    def _update_with(self, factor: float | Tensor, kwargs: dict[str, Any]) -> None:
        """Update with the gradients times `factor`, applied in fp32 since fp16 would underflow."""
        if isinstance(factor, Tensor) or factor != 1:
            Controls(self).scale(factor, in_update=True)
        super()._update_parameters(**kwargs)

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


def owner_of(param: Tensor) -> EngineOptimizer | None:
    """The newest live engine's optimizer that holds `param`."""
    for ref in _newest_first:
        optimizer = ref()
        if optimizer is not None and any(param is held for held in parameters_of(optimizer)):
            return optimizer
    return None
