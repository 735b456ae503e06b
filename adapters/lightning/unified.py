"""The strategies for the `lightning` distribution."""

from lightning.fabric.strategies import STRATEGY_REGISTRY, ddp
from lightning.fabric.strategies.strategy import _Sharded
from lightning.pytorch import strategies

from .._lightning._fabric import FabricSharding
from .._lightning._loading import let_modules_load_folders
from .._lightning._strategy import register_names
from .._lightning._trainer import TrainerSharding

__all__ = ["FabricShardedStrategy", "ShardedStrategy"]


class ShardedStrategy(TrainerSharding, strategies.DDPStrategy):
    """`DDPStrategy` with sharded optimizers, for `lightning.pytorch.Trainer`."""


class FabricShardedStrategy(FabricSharding, ddp.DDPStrategy, _Sharded):
    """`DDPStrategy` with sharded optimizers, for `lightning.fabric.Fabric`."""


register_names(strategies.StrategyRegistry, ShardedStrategy)
register_names(STRATEGY_REGISTRY, FabricShardedStrategy)
let_modules_load_folders("lightning.pytorch")
