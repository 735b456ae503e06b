"""From the `scheduler` section of a config to a learning-rate scheduler."""

import warnings
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from . import _schedules, _schema
from ._arguments import arguments_for
from ._registry import find, import_user_dir
from ._values import Config, as_bool, lookup


def build_scheduler(optimizer: Optimizer, config: Config) -> Any:
    """The schedule that `scheduler.type` and `scheduler.params` describe; step it every update.

    If `training.lr_scheduler` is false, the scheduler leaves the rate as it is.
    """
    section = _schema.scheduler_section(config)
    import_user_dir(config)
    constructor = find("scheduler", section.get("type") or "pythia")
    if not as_bool(lookup(config, "training.lr_scheduler", True), "training.lr_scheduler"):
        if section or lookup(config, "training.lr_steps") or lookup(config, "training.use_warmup"):
            warnings.warn(
                "The config describes a schedule, but training.lr_scheduler is false, so the "
                "learning rate stays constant. Set it to true to use the schedule.",
                stacklevel=2,
            )
        return LambdaLR(optimizer, lambda update: 1.0)
    params = section.get("params", {})
    if constructor is _schedules.pythia:
        return constructor(optimizer, **_pythia_arguments(config, params))
    return constructor(optimizer, **arguments_for(constructor, params, "scheduler.params"))


def _pythia_arguments(config: Config, params: dict[str, Any]) -> dict[str, Any]:
    if params.keys() - {"last_epoch"}:
        raise ValueError(
            f"The default scheduler, pythia, reads its settings from the training section and "
            f"would ignore scheduler.params ({', '.join(map(str, params))}). Set scheduler.type "
            "to multi_step, warmup_linear or warmup_cosine."
        )
    settings = {
        key: lookup(config, f"training.{key}", default)
        for key, default in _schema.SCHEDULE_DEFAULTS.items()
    }
    return {**arguments_for(_schedules.pythia, settings, "training"), **params}
