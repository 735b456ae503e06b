"""The strategies for the `pytorch_lightning` distribution."""

from lightning_fabric.strategies import STRATEGY_REGISTRY, ddp
from lightning_fabric.strategies.strategy import _Sharded
from pytorch_lightning import strategies

from .._lightning._fabric import FabricSharding
from .._lightning._loading import let_modules_load_folders
from .._lightning._strategy import register_names
from .._lightning._trainer import TrainerSharding

__all__ = ["FabricShardedStrategy", "ShardedStrategy"]


# The mixins are type-checked against `lightning`'s copies of these classes.
class ShardedStrategy(TrainerSharding, strategies.DDPStrategy):  # type: ignore[misc]
    """`DDPStrategy` with sharded optimizers, for `pytorch_lightning.Trainer`."""


class FabricShardedStrategy(FabricSharding, ddp.DDPStrategy, _Sharded):  # type: ignore[misc]
    """`DDPStrategy` with sharded optimizers, for `lightning_fabric.Fabric`."""


register_names(strategies.StrategyRegistry, ShardedStrategy)
register_names(STRATEGY_REGISTRY, FabricShardedStrategy)
let_modules_load_folders("pytorch_lightning")
