"""What is known about optimizer classes: which may be sliced, and which cannot be sharded."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import optim
from torch.optim import Optimizer

_Class = TypeVar("_Class", bound=type[Optimizer])

# By exact type: a subclass may add a per-tensor statistic, as LARS does to SGD.
_elementwise: set[type] = {
    optim.ASGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
}
_ACROSS_PARAMETERS = "keeps a statistic across all parameters, which no rank would see whole"
_WRITES_OUTSIDE_STEP = "changes the weights outside step(), where no rank would pass them on"
_REFUSED = {
    r"LBFGS|Prodigy.*|DAdapt.*|[AL]?DoG|DoWG|Ranger21|MoMo(Adam)?|Adahessian": _ACROSS_PARAMETERS,
    r"[AGW]?SAM|Lookahead|.*ScheduleFree.*": _WRITES_OUTSIDE_STEP,
    r"SparseAdam": "needs sparse gradients",
}


def register_elementwise(optimizer_class: _Class) -> _Class:
    """Declare that this exact class updates each element from that element's own values alone.

    Its tensors may then be cut into equal flat slices, which balances better than whole tensors.
    Slicing an optimizer that uses a tensor's norm or shape changes its algorithm. Works as a
    class decorator.
    """
    check_is_optimizer_class(optimizer_class)
    _elementwise.add(optimizer_class)
    return optimizer_class


def is_elementwise(optimizer_class: type) -> bool:
    """Whether this exact class gets flat slices; any other gets whole tensors."""
    return optimizer_class in _elementwise


def check_is_optimizer_class(optimizer_class: Any) -> None:
    if isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer):
        return
    hint = ""
    if isinstance(optimizer_class, Optimizer):
        hint = " For an optimizer that is already built, use shardwise.shard_optimizer."
    raise TypeError(
        f"optimizer_class must be a torch.optim.Optimizer class, not {optimizer_class!r}.{hint}"
    )


def check_class_can_be_sharded(optimizer_class: type) -> None:
    for base in optimizer_class.__mro__:
        for pattern, reason in _REFUSED.items():
            if re.fullmatch(pattern, base.__name__, re.IGNORECASE):
                raise _refusal(optimizer_class, reason)


def check_can_be_sharded(built: Optimizer) -> None:
    kind = type(built)
    check_class_can_be_sharded(kind)
    if hasattr(built, "consolidate_state_dict"):
        raise ValueError(f"This {kind.__name__} is sharded already. Pass a plain optimizer.")
    if any(isinstance(member, Optimizer) for member in vars(built).values()):
        raise ValueError(
            f"{kind.__name__} wraps another optimizer, which would keep its full parameters. "
            "Shard the inner optimizer, and wrap the result."
        )
    check_groups_can_be_sharded(kind, built.param_groups)


def check_groups_can_be_sharded(kind: type, groups: Sequence[Mapping[str, Any]]) -> None:
    for group in groups:
        if group.get("differentiable"):
            raise ValueError(
                "differentiable=True cannot be sharded: autograd does not follow the exchange "
                "between ranks. Use the plain optimizer."
            )
        # As in timm's and apex's LAMB, and Adan: each rank would clip by its own part's norm.
        if (group.get("max_grad_norm") or 0) > 0:
            raise ValueError(
                f"{kind.__name__} clips by the norm of all gradients (its own max_grad_norm), "
                "which no rank would see whole. Build it with that option off, and give the limit "
                "to shard_optimizer(optimizer, max_grad_norm=...)."
            )


def _refusal(kind: type, reason: str) -> ValueError:
    return ValueError(
        f"{kind.__name__} cannot be sharded: it {reason}. Use it unsharded, with DDP."
    )
