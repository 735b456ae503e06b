"""What is known about optimizer classes: which may be sliced, and which cannot be sharded."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from shardwise._params.options import OPTION_NAMES
from shardwise._utils import overrides
from shardwise._utils.messages import suggestion

_Class = TypeVar("_Class", bound=type[Optimizer])

# By exact type: a subclass may add a per-tensor statistic, as LARS does to SGD.
STOCK_ELEMENTWISE: frozenset[type] = frozenset(
    {optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adadelta, optim.Adagrad}
    | {optim.SGD, optim.ASGD, optim.RMSprop, optim.Rprop}
)
_elementwise = set(STOCK_ELEMENTWISE)
# Where torch has a fused kernel that gives the class's ordinary result.
FUSED_ON: dict[type, tuple[str, ...]] = {
    optim.Adam: ("cpu", "cuda"),
    optim.AdamW: ("cpu", "cuda"),
    optim.SGD: ("cpu", "cuda"),
    optim.Adagrad: ("cpu",),
}
ACROSS_PARAMETERS = "keeps a statistic across all parameters, which no rank would see whole"
_WRITES_OUTSIDE_STEP = "changes the weights outside step(), where no rank would pass them on"
_REFUSED = {
    r"LBFGS|Prodigy.*|DAdapt.*|[AL]?DoG|DoWG|Ranger21|MoMo(Adam)?|Adahessian": ACROSS_PARAMETERS,
    r"[AGW]?SAM|Lookahead|.*ScheduleFree.*": _WRITES_OUTSIDE_STEP,
    r"SparseAdam": "needs sparse gradients",
}


class CommunicationError(ValueError):
    """A class has made a collective of its own."""

    def __init__(self, kind: type) -> None:
        super().__init__(
            f"{kind.__name__} cannot be sharded: it communicates between the ranks itself, and "
            "expects all of them to list the same tensors. Use its single-device form, such as "
            "torch.optim.Muon or SingleDeviceMuon for a distributed Muon: sharding divides the "
            "work among the ranks."
        )


def lease_collective_guard(optimizer: Optimizer) -> overrides.Lease:
    """Keep the kernels for `refusing_collectives` installed, or raise if they do not work."""
    return overrides.COLLECTIVES.lease() or overrides.refuse(
        f"see whether {type(optimizer).__name__} communicates between the ranks itself",
        "Use one of torch's own optimizer classes.",
    )


@contextmanager
def refusing_collectives(optimizer: Optimizer) -> Iterator[None]:
    """Refuse any collective in a class's `step`.

    Ranks list different tensors, so it would mix them up, or hang.
    """
    lease = lease_collective_guard(optimizer)
    with overrides.without_collectives(partial(CommunicationError, type(optimizer))):
        yield
    del lease


def is_stock(optimizer_class: type) -> bool:
    return optimizer_class.__module__.startswith("torch.optim.")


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


def may_choose_fused(group: Mapping[str, Any]) -> bool:
    """Whether the user left the kernel open, and the fused one takes these hyperparameters."""
    rate = group["lr"]
    return (
        group.get("fused") is group.get("foreach") is None
        and not any(isinstance(beta, Tensor) for beta in group.get("betas", ()))
        and not (isinstance(rate, Tensor) and not rate.is_cpu and rate.dtype != torch.float32)
    )


def shared_entries(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """State that belongs to no parameter."""
    # By type first: `isinstance(key, Tensor)` for each of many keys would show in the step time.
    if all(issubclass(kind, Tensor) for kind in set(map(type, state))):
        return {}
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}


def build_optimizer(
    factory: Callable[..., Optimizer], params: Any, arguments: Mapping[str, Any]
) -> Optimizer:
    """A plain optimizer from a class or a function, with a clear error for a wrong keyword."""
    if isinstance(factory, type) or not callable(factory):
        check_is_optimizer_class(factory)
        accepted = inspect.signature(factory.__init__).parameters  # type: ignore[misc]
        takes_any = any(each.kind is each.VAR_KEYWORD for each in accepted.values())
        for name in () if takes_any else arguments.keys() - accepted.keys():
            raise TypeError(
                f"{name!r} is an option of neither ShardedOptimizer nor {factory.__name__}."
                + suggestion(name, [*OPTION_NAMES, *list(accepted)[2:]])
            )
    built = factory(params, **arguments)
    if not isinstance(built, Optimizer):
        raise TypeError(f"{factory!r} returned {built!r}, which is not a torch optimizer.")
    return built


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
                raise ValueError(
                    f"{optimizer_class.__name__} cannot be sharded: it {reason}. Use it "
                    "unsharded, with DDP."
                )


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
    for group in built.param_groups:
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
