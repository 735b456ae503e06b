"""Optimizers and schedules from a config in MMF's format. One flag in it turns sharding on."""

from shardwise.integration import require

require("omegaconf", purpose="shardwise.adapters.mmf")

from ._build_optimizer import build_optimizer  # noqa: E402
from ._build_scheduler import build_scheduler  # noqa: E402
from ._clip import clip_gradients  # noqa: E402
from ._load import load_config  # noqa: E402
from ._registry import registry  # noqa: E402

__all__ = ["build_optimizer", "build_scheduler", "clip_gradients", "load_config", "registry"]
