"""The command line and the config, as both of the demo's scripts read them."""

import argparse
from pathlib import Path

from shardwise.adapters.mmf import load_config

DEFAULT_CONFIG = Path(__file__).resolve().parents[2] / "configs" / "demo.yaml"
MODEL_KEYS = ("layers", "width", "heads", "context")


def argument_parser(description):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("overrides", nargs="*", help="config overrides, as a.b=c")
    parser.add_argument("--config", type=Path, default=DEFAULT_CONFIG, help="a YAML file")
    parser.add_argument("--text", type=Path, help="default: Python's own help topics")
    parser.add_argument("--checkpoint", type=Path, help="folder to save to and to resume from")
    return parser


def read_config(arguments, ranks):
    config = load_config(arguments.config, arguments.overrides)
    training, gpt = config.training, config.model_config.get("gpt") or {}
    if set(gpt) != set(MODEL_KEYS):
        raise ValueError(
            f"model_config.gpt needs exactly {', '.join(MODEL_KEYS)}, as in {DEFAULT_CONFIG}."
        )
    for key in MODEL_KEYS:
        if isinstance(gpt[key], str) and gpt[key].strip().isdecimal():
            gpt[key] = int(gpt[key])
    counts = {f"model_config.gpt.{key}": gpt[key] for key in MODEL_KEYS}
    counts |= {f"training.{key}": training[key] for key in ("batch_size", "max_updates")}
    for name, count in counts.items():
        if type(count) is not int or count < 1:
            raise ValueError(f"{name} must be a whole number, 1 or more, not {count!r}.")
    if training.batch_size % ranks:
        raise ValueError(
            f"training.batch_size ({training.batch_size}) must be a multiple of the number of "
            f"ranks ({ranks})."
        )
    if training.fp16 or training.update_frequency != 1 or training.max_epochs:
        raise ValueError("The demo's loop has no training.fp16, update_frequency or max_epochs.")
    if arguments.checkpoint and _sharding(config).get("backend", "shardwise") != "shardwise":
        raise ValueError("--checkpoint needs optimizer.sharding.backend to be shardwise.")
    return config


def needs_ddp(config):
    """shardwise averages gradients by itself. The other optimizers, and its stage 1, do not."""
    return (
        not config.optimizer.enable_state_sharding
        or _sharding(config).get("backend", "shardwise") != "shardwise"
        or _sharding(config).get("stage") == 1
    )


def _sharding(config):
    return config.optimizer.get("sharding", {})
