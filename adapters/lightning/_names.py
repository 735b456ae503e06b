"""The names that `strategy=` accepts."""

from typing import Any

_STAGE_AND_START_METHOD = {
    "shardwise": (2, "popen"),
    "shardwise_stage_1": (1, "popen"),
    "shardwise_stage_2": (2, "popen"),
    "shardwise_spawn": (2, "spawn"),
    "shardwise_notebook": (2, "fork"),
    "ddp_sharded": (2, "popen"),
    "ddp_sharded_spawn": (2, "spawn"),
}


def register_names(registry: Any, strategy: type) -> None:
    """A name that Lightning or another package has taken stays theirs."""
    for name, (stage, start_method) in _STAGE_AND_START_METHOD.items():
        if name not in registry:
            description = f"Sharded optimizers at stage {stage}, with start_method={start_method!r}"
            registry.register(name, strategy, description, stage=stage, start_method=start_method)
