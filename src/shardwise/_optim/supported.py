"""Which optimizer classes can be sharded, and which of them may be given flat slices.

Some are known by name or by their options. Any other is judged by trials on small tensors.
"""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, optim
from torch.optim import Optimizer

from shardwise._optim.sequences import PerParameterKeys, select
from shardwise._optim.trial import (
    CommunicationError,
    Edit,
    ParamGroup,
    Trial,
    TrialError,
    is_stock,
    lease_collective_guard,
)
from shardwise._params.options import OPTION_NAMES
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU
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
_GROUPS, _TRAINED_A_GROUP = 4, 3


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


def build_optimizer(
    factory: Callable[..., Optimizer], params: Any, arguments: Mapping[str, Any]
) -> Optimizer:
    """Build a plain optimizer from a class or a function, and explain a wrong keyword."""
    if isinstance(factory, type) or not callable(factory):
        check_is_optimizer_class(factory)
        accepted = inspect.signature(factory.__init__).parameters  # type: ignore[misc]
        takes_any = any(each.kind is each.VAR_KEYWORD for each in accepted.values())
        unknown = arguments.keys() - accepted.keys()
        if unknown and not takes_any:
            name = unknown.pop()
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


def needs_neighbours(built: Optimizer) -> bool:
    """Tell whether a rank must list the other parameters too, without gradients.

    It raises if the class cannot be sharded even so.
    """
    kind = type(built)
    if is_stock(kind) or kind.__module__.startswith("shardwise."):
        return False
    lease_collective_guard(built)  # now, or its error would pass for a trial that failed
    # The count also shows a collective that a thread makes, or that bypasses torch's dispatcher.
    collectives = torch_private.collective_count(dist.group.WORLD)
    groups, keys = _sample(built)
    if not groups:
        return False
    try:
        trial, together = Trial.first_that_runs(built, groups)
    except TrialError as error:
        _not_judged(built, f"it failed on small tensors ({error})", error)
        return False
    finally:
        if torch_private.collective_count(dist.group.WORLD) != collectives:
            raise CommunicationError(kind)

    places = range(len(together.own))
    is_seeded = trial.run().agrees(together, places)
    if not is_seeded:  # a device's kernels need not repeat themselves
        with suppress(TrialError):
            trial = replace(trial, device=CPU)
            is_seeded = (together := trial.run()).agrees(trial.run(), places)
    if not is_seeded:
        _not_judged(built, "two runs from one seed gave different results")
        return False

    def agrees(place: int, edit: Edit | None = None) -> bool:
        with suppress(TrialError):
            result = trial.run(edit, only=place)
            # An entry that it makes for a neighbour would be saved as if it were up to date.
            return result.agrees(together, [place], () if edit else result.shared)
        return False

    def agrees_alone(place: int) -> bool:
        """Try one tensor alone.

        A class that fails on an empty group does so loudly, so it passes.
        """
        edits = (partial(_list_one, place, keys, keeps_empty) for keeps_empty in (True, False))
        return any(agrees(place, edit) for edit in edits)

    if trial.run(seed=1).agrees(together, places):
        if all(map(agrees_alone, places)):
            return False
        if not is_elementwise(kind) and all(map(agrees, places)):
            return True
    # It draws random numbers, and would draw others for a tensor alone.
    elif all(trial.run(unvaried=place).agrees(together, [place]) for place in places):
        return False
    raise ValueError(
        f"{kind.__name__} cannot be sharded: in a trial, its update of one tensor depended on "
        f"the other tensors. So it {ACROSS_PARAMETERS}. Use it unsharded, with DDP."
    )


def _not_judged(built: Optimizer, reason: str, cause: Exception | None = None) -> None:
    kind = type(built)
    if is_elementwise(kind):  # the user has vouched for it
        return
    problem = (
        f"A trial could not show that {kind.__name__} updates each tensor without the others, "
        f"since {reason}."
    )
    if list(inspect.signature(kind.step).parameters)[1:] not in ([], ["closure"]):
        # Only the script knows what to give its `step`.
        warnings.warn(f"{problem} If it does not, sharding changes its result.", stacklevel=2)
        return
    raise ValueError(
        f"{problem} Use it unsharded, with DDP; or, if it updates each element from that "
        "element's own values, declare that with shardwise.register_elementwise."
    ) from cause


def _sample(built: Optimizer) -> tuple[list[ParamGroup], list[list[str]]]:
    """Return the first few groups and one of each other kind, with the keys to cut in each."""
    groups: list[ParamGroup] = []
    cut, seen, keys = [], set(), PerParameterKeys()
    for number, group in enumerate(built.param_groups):
        places, kind = _first_trained(group["params"]), _kind_of(group)
        if places and (len(groups) < _GROUPS or kind not in seen):
            seen.add(kind)
            cut.append(["params", *keys.of(built, number, group)])
            groups.append(select(group, cut[-1], places))
    return groups, cut


def _kind_of(group: Mapping[str, Any]) -> frozenset[tuple[str, Any]]:
    """Return a group's keys and switches, by which a class chooses an algorithm."""
    return frozenset(
        (key, value if isinstance(value, bool | str) and "name" not in key else None)
        for key, value in group.items()
    )


def _first_trained(params: list[Tensor]) -> list[int]:
    """Return the first trained places, each with the one before, as a frozen partner."""
    trained = [place for place, param in enumerate(params) if param.requires_grad]
    return sorted({max(at - back, 0) for at in trained[:_TRAINED_A_GROUP] for back in (0, 1)})


def _list_one(
    place: int,
    keys: list[list[str]],
    keeps_empty: bool,
    groups: list[ParamGroup],
    params: Sequence[Tensor],
) -> None:
    """Leave only that tensor in the groups, as on a rank that holds no other."""
    for group, cut in zip(groups, chain(keys, repeat(["params"])), strict=False):
        own = [at for at, param in enumerate(group["params"]) if param is params[place]]
        group.update(select(group, cut, own))
    groups[:] = [group for group in groups if keeps_empty or group["params"]]
