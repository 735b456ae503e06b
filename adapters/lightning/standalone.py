"""The strategies for the `pytorch_lightning` distribution."""

from lightning_fabric.strategies import STRATEGY_REGISTRY, ddp
from lightning_fabric.strategies.strategy import _Sharded
from pytorch_lightning import strategies

from ._fabric import FabricSharding
from ._strategy import register_names
from ._trainer import TrainerSharding

__all__ = ["FabricShardedStrategy", "ShardedStrategy"]


# The mixins are type-checked against `lightning`'s copies of these classes.
class ShardedStrategy(TrainerSharding, strategies.DDPStrategy):  # type: ignore[misc]
    """`DDPStrategy` with sharded optimizers, for `pytorch_lightning.Trainer`."""


class FabricShardedStrategy(FabricSharding, ddp.DDPStrategy, _Sharded):  # type: ignore[misc]
    """`DDPStrategy` with sharded optimizers, for `lightning_fabric.Fabric`."""


register_names(strategies.StrategyRegistry, ShardedStrategy)
register_names(STRATEGY_REGISTRY, FabricShardedStrategy)
