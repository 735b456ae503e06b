"""The logger that scripts borrow from DeepSpeed."""

import logging
from collections.abc import Collection

import torch.distributed as dist

logger = logging.getLogger("shardwise")


def log_dist(message: str, ranks: Collection[int] | None = None, level: int = logging.INFO) -> None:
    """Log on the listed ranks; `[-1]` is all of them."""
    if not dist.is_initialized():
        logger.log(level, "%s", message)
    elif {-1, dist.get_rank()} & set(ranks or ()):
        logger.log(level, "[Rank %d] %s", dist.get_rank(), message)
