"""Strategies for Lightning's Trainer and Fabric. Importing this registers their names.

Both distributions get the names. Each has classes of its own: `unified` holds those for `lightning`
and `standalone` those for `pytorch_lightning`. The classes here are `unified`'s, unless
`pytorch_lightning` is the only one installed, or the only one imported so far.
"""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING

from shardwise.integration import require

__all__ = ["FabricShardedStrategy", "ShardedStrategy"]

_MODULE_FOR = {"lightning": "unified", "pytorch_lightning": "standalone"}


def _register_everywhere() -> str:
    """Register the strategy names in each distribution, and name the module of the one in use."""
    installed = [name for name in _MODULE_FOR if importlib.util.find_spec(name)]
    candidates = [name for name in installed if name in sys.modules] or installed or ["lightning"]
    require(candidates[0], purpose="The Lightning adapter")
    for name in installed:
        importlib.import_module(f"{__name__}.{_MODULE_FOR[name]}")
    return _MODULE_FOR[candidates[0]]


if TYPE_CHECKING:
    from .unified import FabricShardedStrategy, ShardedStrategy
else:
    _chosen = sys.modules[f"{__name__}.{_register_everywhere()}"]
    FabricShardedStrategy, ShardedStrategy = _chosen.FabricShardedStrategy, _chosen.ShardedStrategy
