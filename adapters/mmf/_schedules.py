"""MMF's four learning-rate schedules."""

import math
from bisect import bisect_right
from collections.abc import Sequence

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ._values import as_count


def multi_step(
    optimizer: Optimizer,
    lr_steps: Sequence[int],
    use_warmup: bool = False,
    warmup_iterations: int = 1000,
    warmup_factor: float = 0.2,
    lr_ratio: float = 0.1,
    last_epoch: int = -1,
) -> LambdaLR:
    first = min(_milestones(lr_steps), default=math.inf)
    if use_warmup and warmup_iterations >= first:
        raise ValueError(
            f"warmup_iterations ({warmup_iterations}) must be below all of lr_steps ({lr_steps})."
        )
    return pythia(
        optimizer, use_warmup, warmup_iterations, warmup_factor, lr_steps, lr_ratio, last_epoch
    )


def pythia(
    optimizer: Optimizer,
    use_warmup: bool = False,
    warmup_iterations: int = 1000,
    warmup_factor: float = 0.2,
    lr_steps: Sequence[int] = (),
    lr_ratio: float = 0.1,
    last_epoch: int = -1,
) -> LambdaLR:
    milestones = _milestones(lr_steps)
    warmup = as_count(warmup_iterations, "warmup_iterations") if use_warmup else 0

    def multiplier(update: int) -> float:
        if warmup and update <= warmup:
            progress = update / warmup
            return warmup_factor * (1 - progress) + progress
        return lr_ratio ** bisect_right(milestones, update)

    return LambdaLR(optimizer, multiplier, last_epoch)


def warmup_linear(
    optimizer: Optimizer, num_warmup_steps: int, num_training_steps: int, last_epoch: int = -1
) -> LambdaLR:
    warmup, total = _lengths(num_warmup_steps, num_training_steps)

    def multiplier(update: int) -> float:
        if update < warmup:
            return update / warmup
        return max(0.0, (total - update) / max(1, total - warmup))

    return LambdaLR(optimizer, multiplier, last_epoch)


def warmup_cosine(
    optimizer: Optimizer,
    num_warmup_steps: int,
    num_training_steps: int,
    num_cycles: float = 0.5,
    last_epoch: int = -1,
) -> LambdaLR:
    warmup, total = _lengths(num_warmup_steps, num_training_steps)

    def multiplier(update: int) -> float:
        if update < warmup:
            return update / warmup
        progress = (update - warmup) / max(1, total - warmup)
        return (1 + math.cos(2 * math.pi * num_cycles * progress)) / 2

    return LambdaLR(optimizer, multiplier, last_epoch)


def _lengths(warmup: int, total: int) -> tuple[int, int]:
    return as_count(warmup, "num_warmup_steps"), as_count(total, "num_training_steps")


def _milestones(lr_steps: Sequence[int]) -> list[int]:
    if not isinstance(lr_steps, list | tuple):
        raise ValueError(f"lr_steps must be a list, such as [1000, 2000], not {lr_steps!r}.")
    return sorted(as_count(step, "Each of lr_steps") for step in lr_steps)
