"""The strategies for the `lightning` distribution."""

from lightning.fabric import strategies as fabric_strategies
from lightning.pytorch import strategies as trainer_strategies

from ._fabric import FabricSharding
from ._names import register_names
from ._trainer import TrainerSharding

__all__ = ["FabricShardedStrategy", "ShardedStrategy"]


class ShardedStrategy(TrainerSharding, trainer_strategies.DDPStrategy):
    """`DDPStrategy` with sharded optimizers, for `lightning.pytorch.Trainer`."""


class FabricShardedStrategy(FabricSharding, fabric_strategies.DDPStrategy):
    """`DDPStrategy` with sharded optimizers, for `lightning.fabric.Fabric`."""


register_names(trainer_strategies.StrategyRegistry, ShardedStrategy)
register_names(fabric_strategies.STRATEGY_REGISTRY, FabricShardedStrategy)
