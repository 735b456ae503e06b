"""What the stand-ins for other libraries' sharded optimizers have in common."""

import inspect
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from torch import Tensor
from torch.optim import Optimizer

from shardwise import ShardedOptimizer, _optimizer_kinds
from shardwise._local_optimizer import build_plain
from shardwise._options import OPTION_NAMES
from shardwise._transport.group import Group, named


def split_keywords(
    optimizer_class: Any, keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The core's options, and the optimizer's own. It keeps a name that both know."""
    own = inspect.signature(optimizer_class).parameters if callable(optimizer_class) else {}
    options = {name: keywords[name] for name in keywords.keys() - own if name in OPTION_NAMES}
    return options, {name: value for name, value in keywords.items() if name not in options}


def build(optimizer_class: Any, params: Any, arguments: dict[str, Any]) -> Optimizer:
    """The mirrored libraries only call `optimizer_class`, so a `functools.partial` will do."""
    if isinstance(optimizer_class, type) or not callable(optimizer_class):
        _optimizer_kinds.check_is_optimizer_class(optimizer_class)
        return build_plain(optimizer_class, params, arguments)
    built = optimizer_class(params, **arguments)
    if not isinstance(built, Optimizer):
        raise TypeError(f"{optimizer_class!r} returned {built!r}, which is not a torch optimizer.")
    return built


def combined_norm(norm: Tensor, order: float, group: Group, replicas: int = 1) -> Tensor:
    """Collective. The norm over the ranks' parts of a model; `replicas` ranks hold each part."""
    if group.size == 1:
        return norm
    own = float(norm)
    with named("Combining the gradient norms"):
        if order == math.inf:
            # Backends differ on the maximum of a NaN.
            largest, is_nan = group.all_reduce([max(0.0, own), math.isnan(own)], "max")
            return norm.new_tensor(math.nan if is_nan else largest)
        (total,) = group.all_reduce([own**order / replicas], "sum")
    return norm.new_tensor(total ** (1 / order))


class DropIn(ShardedOptimizer):
    """Scripts reach into the inner optimizer of these, and save and load its state per rank."""

    @classmethod
    def from_optimizer(cls, optimizer: Optimizer, **options: Any) -> NoReturn:
        raise TypeError(
            f"{cls.__name__} is built from parameters and a class. For an optimizer that is "
            "already built, use shardwise.shard_optimizer."
        )

    def _start(self, build: Callable[[], Optimizer], settings: Mapping[str, Any]) -> None:
        super()._start(build, settings)
        engine, inner = weakref.proxy(self._engine), self.local_optimizer

        def keep_loaded_state(_: Optimizer) -> None:
            parameters = engine.parameters
            parameters.state.clear()
            parameters.local.take_back(parameters.groups, parameters.state)
            engine.state.mark_stepped()

        def check_pieces(inner: Optimizer, saved: dict[str, Any]) -> None:
            if engine.parameters.is_elementwise:
                _require_own_pieces(inner, saved)

        inner.register_load_state_dict_pre_hook(check_pieces)
        inner.register_load_state_dict_post_hook(keep_loaded_state)


class WithRanks(DropIn):
    """The attributes that torch's class and fairscale's share."""

    @property
    def optim(self) -> Optimizer:
        """The optimizer that steps this rank's pieces."""
        return self.local_optimizer

    @property
    def rank(self) -> int:
        return self._engine.group.rank

    @property
    def global_rank(self) -> int:
        return self._engine.group.global_ranks[self.rank]

    @property
    def world_size(self) -> int:
        return self._engine.group.size


def _require_own_pieces(inner: Optimizer, saved: Mapping[str, Any]) -> None:
    for theirs, ours in zip(saved["param_groups"], inner.param_groups, strict=False):
        fits = len(theirs["params"]) == len(ours["params"]) and all(
            value.shape == piece.shape
            for key, piece in zip(theirs["params"], ours["params"], strict=True)
            for value in (saved["state"].get(key) or {}).values()
            if isinstance(value, Tensor) and value.dim()
        )
        if not fits:
            raise ValueError(
                "This state does not fit this rank's pieces: another rank saved it, or another "
                "library, or a job with other ranks or buckets. Consolidate the state where it was "
                "saved, and give the result to the outer optimizer's load_state_dict."
            )
