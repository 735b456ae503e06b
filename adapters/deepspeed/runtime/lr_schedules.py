"""DeepSpeed's schedulers, rate for rate.

Each is a function of `last_batch_iteration`, which starts at -1. The constructor sets the rate of
the first update, so update k runs at the rate of iteration k - 2.
"""

import math
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch.optim import Optimizer

from .._arguments import check, check_flags, number

__all__ = ["LRRangeTest", "OneCycle", "WarmupCosineLR", "WarmupDecayLR", "WarmupLR"]
VALID_LR_SCHEDULES = list(__all__)

PerGroup = float | Sequence[float]


class _Schedule:
    """A scheduler whose rates are a function of the iteration."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        if not isinstance(optimizer, Optimizer):  # DeepSpeed takes a wrapper of one too
            optimizer = getattr(optimizer, "optimizer", optimizer)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"A scheduler needs an optimizer, but got {type(optimizer).__name__}.")
        self.optimizer = optimizer
        self.last_batch_iteration = number("last_batch_iteration", last_batch_iteration)

    def get_lr(self) -> list[float]:
        """Each group's rate at the current iteration."""
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        """The rates that the next update will use."""
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def step(self, last_batch_iteration: float | None = None) -> None:
        """Go on by one iteration, or to the given one."""
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration = number("The iteration given to step()", last_batch_iteration)
        self._apply()

    def state_dict(self) -> dict[str, float]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: Mapping[str, float]) -> None:
        """Restore the iteration. As in DeepSpeed, the rate comes with the optimizer's state."""
        key = "last_batch_iteration"
        check(isinstance(sd, Mapping) and key in sd, "sd", sd, f"a state dict with {key!r}")
        self.last_batch_iteration = number(key, sd[key])

    def _set_first_rate(self) -> None:
        if self.last_batch_iteration == -1:
            self._apply()

    def _apply(self) -> None:
        # A group that was added later keeps its own rate.
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def _per_group(self, name: str, value: PerGroup) -> list[float]:
        groups = self.optimizer.param_groups
        if not isinstance(value, Sequence) or isinstance(value, str | bytes):
            return [float(number(name, value))] * len(groups)
        value = [number(f"{name}[{index}]", each) for index, each in enumerate(value)]
        if len(value) == len(groups):
            return value
        # DeepSpeed drops empty groups, so a list written for it leaves them out.
        if len(value) == sum(bool(group["params"]) for group in groups):
            remaining = iter(value)
            return [next(remaining) if group["params"] else 0.0 for group in groups]
        raise ValueError(
            f"{name} has {len(value)} values, but the optimizer has {len(groups)} groups."
        )


class _Warmup(_Schedule):
    """A schedule that begins with a linear or logarithmic ramp."""

    def __init__(
        self, optimizer: Optimizer, num_steps: int, warmup_type: str, last_batch_iteration: int
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        length = number("warmup_num_steps", num_steps)
        check(length >= 0 and length % 1 == 0, "warmup_num_steps", length, "a whole number")
        check(warmup_type in ("log", "linear"), "warmup_type", warmup_type, "'log' or 'linear'")
        self.warmup_num_steps = max(2, int(length))  # the ramp divides by its logarithm
        self.warmup_type = warmup_type

    def _ramp(self) -> float:
        """Rises from 0 to 1 over the warm-up."""
        iteration = max(0, self.last_batch_iteration)
        if iteration >= self.warmup_num_steps:
            return 1.0
        if self.warmup_type == "linear":
            return iteration / self.warmup_num_steps
        return math.log(iteration + 1) / math.log(self.warmup_num_steps)

    def _check_total(self, total_num_steps: float) -> None:
        if total_num_steps < self.warmup_num_steps:
            warnings.warn(
                f"total_num_steps ({total_num_steps}) is below warmup_num_steps "
                f"({self.warmup_num_steps}), so the rate never reaches its peak.",
                stacklevel=3,
            )


class WarmupLR(_Warmup):
    """Rises from the least rate to the greatest, by default the optimizer's, and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)
        if warmup_max_lr is None:
            warmup_max_lr = self.get_last_lr()
        self.min_lrs = self._per_group("warmup_min_lr", warmup_min_lr)
        self.max_lrs = self._per_group("warmup_max_lr", warmup_max_lr)
        self._set_first_rate()

    def get_lr(self) -> list[float]:
        return _between(self.min_lrs, self.max_lrs, self._ramp())


class WarmupDecayLR(WarmupLR):
    """Warms up, then falls in a straight line to the least rate at `total_num_steps`."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = number("total_num_steps", total_num_steps)
        super().__init__(
            optimizer,
            warmup_min_lr,
            warmup_max_lr,
            warmup_num_steps,
            warmup_type,
            last_batch_iteration,
        )
        self._check_total(self.total_num_steps)

    def get_lr(self) -> list[float]:
        if self.last_batch_iteration < self.warmup_num_steps:
            return super().get_lr()
        left = max(0, self.total_num_steps - self.last_batch_iteration)
        length = max(1, self.total_num_steps - self.warmup_num_steps)
        return _between(self.min_lrs, self.max_lrs, left / length)


class WarmupCosineLR(_Warmup):
    """Warms up to the optimizer's rate, then follows half a cosine to `cos_min_ratio` of it."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)
        self.total_num_steps = number("total_num_steps", total_num_steps)
        self.warmup_min_ratio = number("warmup_min_ratio", warmup_min_ratio)
        self.cos_min_ratio = number("cos_min_ratio", cos_min_ratio)
        self._check_total(self.total_num_steps)
        self.org_lrs = self.get_last_lr()
        self._set_first_rate()

    def get_lr_ratio(self) -> float:
        """The share of the optimizer's own rate at the current iteration."""
        if self.last_batch_iteration < 0:
            return 0.0
        if self.last_batch_iteration < self.warmup_num_steps:
            return self.warmup_min_ratio + (1 - self.warmup_min_ratio) * self._ramp()
        done = self.last_batch_iteration - self.warmup_num_steps + 1
        length = max(1, self.total_num_steps - self.warmup_num_steps)
        height = (1 + math.cos(math.pi * min(1.0, done / length))) / 2
        return max(0.0, self.cos_min_ratio + (1 - self.cos_min_ratio) * height)

    def get_lr(self) -> list[float]:
        return [rate * self.get_lr_ratio() for rate in self.org_lrs]


class OneCycle(_Schedule):
    """One rise and fall of the rate, with beta1 moving the other way, and then a decay.

    As in DeepSpeed, cycling the momentum also sets beta2 to 0.99, and the first update has the
    least beta1, although `get_mom` starts from the greatest.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        if cycle_second_step_size is None:
            cycle_second_step_size = cycle_first_step_size
        if cycle_second_stair_count is None:
            cycle_second_stair_count = cycle_first_stair_count
        rise = self.first_step_size = number("cycle_first_step_size", cycle_first_step_size)
        fall = self.second_step_size = number("cycle_second_step_size", cycle_second_step_size)
        check(rise > 0, "cycle_first_step_size", rise, "above 0")
        check(fall >= 0, "cycle_second_step_size", fall, "at least 0")
        self.total_size = rise + fall
        self.first_stair_count = number("cycle_first_stair_count", cycle_first_stair_count)
        self.second_stair_count = number("cycle_second_stair_count", cycle_second_stair_count)
        self.min_lrs = self._per_group("cycle_min_lr", cycle_min_lr)
        self.max_lrs = self._per_group("cycle_max_lr", cycle_max_lr)
        self.decay_step_size = number("decay_step_size", decay_step_size)
        self.decay_lr_rate = number("decay_lr_rate", decay_lr_rate)
        check_flags(cycle_momentum=cycle_momentum)
        self.cycle_momentum = bool(cycle_momentum) and "betas" in self.optimizer.defaults
        if self.cycle_momentum:
            self._min_beta1s = self._per_group("cycle_min_mom", cycle_min_mom)
            self._max_beta1s = self._per_group("cycle_max_mom", cycle_max_mom)
            self.decay_mom_rate = number("decay_mom_rate", decay_mom_rate)
            if self.last_batch_iteration == -1:
                self._set_betas(_betas(self._min_beta1s))
        self._set_first_rate()

    def get_lr(self) -> list[float]:
        if self.last_batch_iteration < self.total_size:
            return _between(self.min_lrs, self.max_lrs, self._height())
        return [rate / (1 + self.decay_lr_rate * self._decay()) for rate in self.min_lrs]

    def get_mom(self) -> list[tuple[float, float]] | None:
        """Each group's betas, or None if the momentum does not cycle."""
        if not self.cycle_momentum:
            return None
        if self.last_batch_iteration < self.total_size:
            beta1s = _between(self._max_beta1s, self._min_beta1s, self._height())
        else:
            beta1s = [beta * (1 + self.decay_mom_rate * self._decay()) for beta in self._max_beta1s]
        return _betas(beta1s)

    def step(self, batch_iteration: float | None = None) -> None:
        super().step(batch_iteration)
        self._set_betas(self.get_mom() or [])

    def _set_betas(self, momenta: list[tuple[float, float]]) -> None:
        for group, betas in zip(self.optimizer.param_groups, momenta, strict=False):
            group["betas"] = betas

    def _height(self) -> float:
        position = (self.last_batch_iteration + 1) % self.total_size
        length, stairs = self.first_step_size, self.first_stair_count
        if position > length:
            position = self.total_size - position
            length, stairs = self.second_step_size, self.second_stair_count
        return math.floor(position * stairs / length) / stairs if stairs > 0 else position / length

    def _decay(self) -> float:
        if not self.decay_step_size:
            return 0.0
        return (self.last_batch_iteration - self.total_size + 1) / self.decay_step_size


class LRRangeTest(_Schedule):
    """Raises the rate without end, to find where training diverges."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = 0.001,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        self.min_lr = self._per_group("lr_range_test_min_lr", lr_range_test_min_lr)
        self.step_size = number("lr_range_test_step_size", lr_range_test_step_size)
        check(self.step_size > 0, "lr_range_test_step_size", self.step_size, "above 0")
        self.step_rate = number("lr_range_test_step_rate", lr_range_test_step_rate)
        check_flags(lr_range_test_staircase=lr_range_test_staircase)
        self.staircase = lr_range_test_staircase
        self._set_first_rate()

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self.step_size
        if self.staircase:
            intervals = math.floor(intervals)
        return [rate * (1 + self.step_rate * intervals) for rate in self.min_lr]

    def step(self, batch_iteration: float | None = None) -> None:
        super().step(batch_iteration)


def _betas(beta1s: list[float]) -> list[tuple[float, float]]:
    return [(beta1, 0.99) for beta1 in beta1s]


def _between(starts: list[float], ends: list[float], share: float) -> list[float]:
    return [start + (end - start) * share for start, end in zip(starts, ends, strict=True)]
