"""Stands in for the parts of `deepspeed.zero` that scripts keep around for stage 3."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

__all__ = ["GatheredParameters", "Init"]


def GatheredParameters(
    params: Any, modifier_rank: int | None = None, fwd_module: Any = None, enabled: bool = True
) -> AbstractContextManager[None]:
    """Does nothing, as in DeepSpeed below stage 3: every rank has the whole parameters."""
    return nullcontext()


def Init(*args: Any, enabled: bool = True, **kwargs: Any) -> AbstractContextManager[None]:
    if enabled:
        raise NotImplementedError(
            "zero.Init shards the parameters (stage 3), which is not supported. Pass "
            "enabled=False if the model's weights fit on each rank, or else use torch's FSDP."
        )
    return nullcontext()
