"""Putting sharded optimizers in the place of the user's."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import ConstantLR
from torch.utils.weak import WeakIdKeyDictionary

from shardwise import ShardedOptimizer
from shardwise.integration import Controls, is_sharded, parameters_of

from ._deepspeed import ConfiguredOptimizer, DeepSpeedConfig
from ._dtensors import dtensors_of

Group = ProcessGroup | DeviceMesh | None
_MODULE_FIRST = (
    "At stage 3, or with overlap_gather, a model must be set up before its optimizer, or with it. "
    "Call fabric.setup(model, optimizer), or setup_module before setup_optimizers."
)
_PARALLEL_FIRST = (
    "A model must be parallelized and set up before its optimizer is built, since that replaces "
    "its parameters. Call model = fabric.setup(model), then build the optimizer, and pass that to "
    "fabric.setup_optimizers."
)


class Optimizers:
    """One strategy's sharded optimizers. They are held weakly, and left out of copies."""

    def __init__(self, options: Mapping[str, Any], config: DeepSpeedConfig | None = None) -> None:
        self._options, self._config = options, config
        self._live: weakref.WeakSet[ShardedOptimizer] = weakref.WeakSet()
        # The number of optimizers ever added, which is the same on all ranks.
        self.generation = 0
        # The models that have been set up, oldest first.
        self._modules: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        # Under tensor parallelism, the ranks with different batches.
        self.data_parallel: DeviceMesh | None = None
        self._retired = WeakIdKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Optimizers, (self._options, self._config)

    def configure(self, options: Mapping[str, Any]) -> None:
        """Set the options of the optimizers to come."""
        self._options = options

    def expect(self, module: nn.Module) -> None:
        """Record a model that is being set up. At stage 3, raise if its optimizer came first."""
        too_early = (each for each in self._live if self._options["stage"] == 3 and each.stage != 3)
        if not set(held_by(too_early)).isdisjoint(module.parameters()):
            raise RuntimeError(_MODULE_FIRST)
        self._modules[module] = None

    def retire(self, params: Iterable[Tensor]) -> None:
        """Record parameters that have left their model. An optimizer would step them in vain."""
        self._retired.update((param, None) for param in params)
        self._require_in_use(self._live)

    def _require_in_use(self, optimizers: Iterable[Optimizer]) -> None:
        if self._retired and any(param in self._retired for param in held_by(optimizers)):
            raise RuntimeError(_PARALLEL_FIRST)

    def shard(self, optimizer: Optimizer) -> ShardedOptimizer:
        """Collective. Shard an optimizer. One that is sharded already keeps its own options."""
        self._require_in_use([optimizer])
        if not isinstance(optimizer, ShardedOptimizer):
            name, options = type(optimizer).__name__, self._options_for(parameters_of(optimizer))
            if self._config is None:
                optimizer = _class_named(name, ShardedOptimizer).from_optimizer(
                    optimizer, **options
                )
            else:
                kind = _class_named(name, ConfiguredOptimizer)
                optimizer = self._config.shard(kind, optimizer, options)
        elif self._config is not None and not isinstance(optimizer, ConfiguredOptimizer):
            raise TypeError(
                f"This {type(optimizer).__name__} is sharded already, so it would not clip and "
                "scale as the DeepSpeed config says. Give Lightning a plain optimizer."
            )
        assert isinstance(optimizer, ShardedOptimizer)
        taken = set(parameters_of(optimizer))
        # The core closes an optimizer whose parameters a newer one takes.
        self._live -= {older for older in self._live if taken.intersection(parameters_of(older))}
        self._live.add(optimizer)
        self.generation += 1
        return optimizer

    def close(self, optimizer: ShardedOptimizer) -> None:
        """Close an optimizer. A stage-3 model stays sharded, since it may not fit otherwise."""
        self._live.discard(optimizer)
        if isinstance(optimizer, ConfiguredOptimizer):
            optimizer.release()
        else:
            Controls(optimizer).close()

    def shard_again(self, earlier: ShardedOptimizer) -> ShardedOptimizer:
        """Collective. A new optimizer that goes on where a closed one stopped."""
        earlier.consolidate_state_dict(to=-1)
        state = earlier.state_dict()
        sharded = self.shard(Controls(earlier).unshard())
        sharded.load_state_dict(state)
        return sharded

    def holding_any(self, module: nn.Module) -> list[ShardedOptimizer]:
        own = set(module.parameters())
        return [each for each in self._live if not own.isdisjoint(parameters_of(each))]

    def averager(self, module: nn.Module) -> ShardedOptimizer:
        """Collective. An optimizer with no parameters: it only averages that model's gradients."""
        for name in (name for name, each in dtensors_of(module).items() if each.requires_grad):
            raise RuntimeError(
                f"{name} is a trainable DTensor, but Lightning has no optimizer for its model, so "
                "nothing would average its gradient. Pass the optimizer to fabric.setup_optimizers "
                "or return it from configure_optimizers; or freeze the model, or run it under "
                "torch.no_grad()."
            )
        group = self._options["process_group"]
        return ShardedOptimizer(
            [{"params": []}],
            SGD,
            stage=2,
            process_group=group,
            module=module,
            broadcast_buffers=False,
        )

    def _options_for(self, params: Sequence[Tensor]) -> dict[str, Any]:
        held = set(params)
        for module in reversed(list(self._modules)):
            if not held.isdisjoint(module.parameters()):
                options = {**self._options, "module": module}
                # A model with no DTensor is the same on all ranks, and is sharded over all.
                if self.data_parallel is not None and dtensors_of(module):
                    options["process_group"] = self.data_parallel
                return options
        if any(isinstance(param, DTensor) for param in params):
            raise RuntimeError(_PARALLEL_FIRST)
        stage, is_early = self._options["stage"], not self._modules
        if (stage == 3 and any(map(is_sharded, params))) or (
            is_early and self._options["overlap_gather"]
        ):
            raise RuntimeError(_MODULE_FIRST)
        # Tensors outside any model, such as a learned temperature, stay unsharded.
        plain = {"stage": min(stage, 2), "offload_parameters": False, "overlap_gather": False}
        return {**self._options, **plain}


@cache
def _class_named(name: str, base: type) -> Any:
    """A subclass with that name, from which `LearningRateMonitor` makes keys like "lr-AdamW"."""
    return type(name, (base,), {"__module__": __package__})


def for_clipping(optimizer: Optimizer) -> Optimizer:
    """Make the scaler unscale before `step`, since Lightning otherwise refuses to clip."""
    if isinstance(optimizer, ShardedOptimizer):
        Controls(optimizer).decline_loss_scale()
    return optimizer


def held_by(optimizers: Iterable[Optimizer]) -> Iterable[Tensor]:
    return (param for optimizer in optimizers for param in parameters_of(optimizer))


def require_disjoint(optimizers: Sequence[Optimizer]) -> None:
    owners: dict[Tensor, int] = {}
    for number, optimizer in enumerate(optimizers):
        for param in parameters_of(optimizer):
            if owners.setdefault(param, number) != number:
                raise ValueError(
                    f"Optimizers {owners[param]} and {number} share a parameter, but a sharded "
                    "parameter has one optimizer. Give the shared parameters an optimizer of "
                    "their own, or use strategy='ddp'."
                )


def repoint(scheduler: Any, old: Optimizer, new: Optimizer) -> None:
    """Move a scheduler, and those that it chains, from one optimizer to another."""
    if getattr(scheduler, "optimizer", None) is old:
        scheduler.optimizer = new
    for inner in getattr(scheduler, "_schedulers", ()):
        repoint(inner, old, new)


def let_schedulers_watch(optimizer: Optimizer) -> None:
    """Let a throwaway scheduler wrap `step`, since schedulers warn unless one has.

    The groups are hidden meanwhile, so that no learning rate changes.
    """
    groups, optimizer.param_groups = optimizer.param_groups, []
    ConstantLR(optimizer)
    optimizer.param_groups = groups
