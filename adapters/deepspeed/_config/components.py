"""What the names under "optimizer" and "scheduler" stand for, and which params each takes."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from shardwise.integration import suggestion

from .._muon import Muon
from ..ops.adam import FusedAdam
from ..ops.lamb import FusedLamb
from ..ops.lion import FusedLion
from ..runtime import lr_schedules
from . import values
from .keys import Key, feature, hint, honoured

REQUIRED = inspect.Parameter.empty

OWN_OPTIMIZERS: dict[str, type[Optimizer]] = {
    "Adam": FusedAdam,
    "AdamW": FusedAdam,
    "Adagrad": torch.optim.Adagrad,
    "Lamb": FusedLamb,
    "Lion": FusedLion,
    "Muon": Muon,
}
_REFUSED_OPTIMIZERS = {
    **dict.fromkeys(
        ["onebitadam", "zerooneadam", "onebitlamb"],
        '1-bit optimizers compress gradients, which is not supported. Use "Adam" or "Lamb".',
    ),
    **dict.fromkeys(
        ["muadam", "muadamw", "musgd"],
        "Build it with the mup package, and pass it to initialize() as optimizer=.",
    ),
    "lbfgs": 'LBFGS needs all gradients on one rank. Use another, such as "AdamW".',
    "sparseadam": 'Sparse gradients are not supported. Use "Adam" with dense embeddings.',
}
_STATE_IN_FP32 = Key(
    "hint",
    values.flag,
    reason="State is in fp32 already.",
    refusal=lambda is_on: None if is_on else "State follows the master weights. Remove it.",
)
_CLIPPING = Key("hint", refusal=lambda _: 'Clipping is set by the top-level "gradient_clipping".')


@dataclass(frozen=True)
class Component:
    """A configured optimizer or scheduler, which `build` makes from parameters or an optimizer."""

    name: str
    factory: Callable[..., Any]
    params: dict[str, Any] = field(default_factory=dict)

    def build(self, subject: Any) -> Any:
        return self.factory(subject, **self.params)


def optimizer_named(name: Any, params: Mapping[str, Any]) -> tuple[Component, dict[str, Key]]:
    """Look up an optimizer's name, and return its component and the params that it takes.

    The component has no params yet. Raises a ValueError for a name that is refused or unknown.
    """
    if str(name).lower() in _REFUSED_OPTIMIZERS:
        raise ValueError(_REFUSED_OPTIMIZERS[str(name).lower()])
    name, kind = _look_up(name, {**_subclasses(torch.optim, Optimizer), **OWN_OPTIMIZERS})
    factory: Callable[..., Optimizer] = kind
    keys = _arguments(kind)
    if kind is FusedAdam:
        factory = _adam
        if str(params.get("torch_adam")).lower() in ("true", "1"):
            keys = _arguments(torch.optim.AdamW)
            if name == "Adam" and str(params.get("adam_w_mode")).lower() in ("false", "0"):
                keys = _arguments(torch.optim.Adam)
        keys["adam_w_mode"] = honoured(values.flag, True)
        if name == "AdamW":
            keys["adam_w_mode"] = hint("AdamW always decouples its decay.", values.flag)
        keys["torch_adam"] = honoured(values.flag, False)
    if kind is Muon:
        keys["torch_adam"] = keys["foreach"] = hint("It only picks a kernel.")
        keys["per_head_muon"] = feature("Muon for each head", "Remove it.")
    if kind in (FusedAdam, Muon):
        keys["fp32_optimizer_states"] = _STATE_IN_FP32
    keys["max_grad_norm"] = _CLIPPING
    return Component(name, factory), keys


def scheduler_named(name: Any, params: Mapping[str, Any]) -> tuple[Component, dict[str, Key]]:
    own = {name: getattr(lr_schedules, name) for name in lr_schedules.__all__}
    name, kind = _look_up(name, {**_subclasses(lr_scheduler, lr_scheduler.LRScheduler), **own})
    return Component(name, kind), _arguments(kind)


def _adam(
    params: Any, *, torch_adam: bool = False, adam_w_mode: bool = True, **options: Any
) -> Optimizer:
    params = list(params)
    if not torch_adam:
        groups = [options, *(group for group in params if isinstance(group, dict))]
        if options.get("amsgrad") or not all(g.get("bias_correction", True) for g in groups):
            return FusedAdam(params, adam_w_mode=adam_w_mode, **options)
        # Otherwise it is torch's algorithm, and the core has a faster path for torch's classes.
        options.pop("bias_correction", None)
        options.pop("set_grad_none", None)
        options.setdefault("weight_decay", 0.0)
    return (torch.optim.AdamW if adam_w_mode else torch.optim.Adam)(params, **options)


def _subclasses(module: Any, base: type) -> dict[str, Any]:
    return {
        name: kind
        for name, kind in vars(module).items()
        if isinstance(kind, type) and issubclass(kind, base) and kind is not base
        if not name.startswith("_")
    }


def _look_up(name: Any, known: Mapping[str, Any]) -> tuple[str, Any]:
    for candidate, kind in known.items():
        if candidate.lower() == str(name).strip().lower():
            return candidate, kind
    listed = f" The names are {', '.join(sorted(known))}."
    raise ValueError(f"Unknown name.{suggestion(str(name), known) or listed}")


def _arguments(kind: type) -> dict[str, Key]:
    _, *arguments = inspect.signature(kind).parameters.values()
    return {each.name: honoured(values.like(each.default), each.default) for each in arguments}
