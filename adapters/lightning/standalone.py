"""The strategies for the `pytorch_lightning` distribution."""

from lightning_fabric import strategies as fabric_strategies
from pytorch_lightning import strategies as trainer_strategies

from ._fabric import FabricSharding
from ._names import register_names
from ._trainer import TrainerSharding

__all__ = ["FabricShardedStrategy", "ShardedStrategy"]


class ShardedStrategy(TrainerSharding, trainer_strategies.DDPStrategy):
    """`DDPStrategy` with sharded optimizers, for `pytorch_lightning.Trainer`."""


class FabricShardedStrategy(FabricSharding, fabric_strategies.DDPStrategy):
    """`DDPStrategy` with sharded optimizers, for `lightning_fabric.Fabric`."""


register_names(trainer_strategies.StrategyRegistry, ShardedStrategy)
register_names(fabric_strategies.STRATEGY_REGISTRY, FabricShardedStrategy)
