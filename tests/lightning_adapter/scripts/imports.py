"""Runs under `shardwise run`, and imports the distributions one after the other."""

import sys

from pytorch_lightning.strategies import DeepSpeedStrategy, StrategyRegistry

assert DeepSpeedStrategy(stage=3).stage == StrategyRegistry.get("fsdp").stage == 3
assert sys.modules["lightning_fabric.strategies"].FSDPStrategy().stage == 3
assert not {"lightning", "deepspeed"} & sys.modules.keys()

# This imports `lightning`, so the hook runs while the adapter is half imported.
import shardwise.adapters.lightning  # noqa: E402, F401

unified = sys.modules["lightning.pytorch.strategies"].StrategyRegistry
assert unified.get("deepspeed_stage_3").stage == unified.get("shardwise_stage_3").stage == 3
assert "shardwise" in StrategyRegistry
print("all taken over")
