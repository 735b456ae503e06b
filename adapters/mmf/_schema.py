"""The keys that the adapter knows, their defaults, and the check that none is misspelt."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from shardwise.integration import OPTION_NAMES, nearest, suggestion

from ._values import Config, as_bool, as_count, as_mapping, as_number, check_keys, literal, lookup

FLAG = "enable_state_sharding"
BACKENDS = ("shardwise", "torch", "fairscale")
# On one process the gradients stay ordinary tensors.
OFFLOADS_OF_ONE_PROCESS = ("offload_optimizer", "offload_parameters")
OFFLOADS = (*OFFLOADS_OF_ONE_PROCESS, "offload_gradients")
_SWITCHES = (
    "master_weights",
    "reduce_in_step",
    "overlap_gather",
    "broadcast_buffers",
    "reshard_after_forward",
)
# `build_optimizer` is given the module.
_SHARDING_KEYS = ("backend", *(name for name in OPTION_NAMES if name != "module"))

SCHEDULE_DEFAULTS: dict[str, Any] = {
    "use_warmup": False,
    "warmup_iterations": 1000,
    "warmup_factor": 0.2,
    "lr_steps": [],
    "lr_ratio": 0.1,
}

DEFAULTS: dict[str, Any] = {
    "optimizer": {FLAG: False, "allow_unused_parameters": False},
    "scheduler": {},
    "training": {
        "lr_scheduler": False,
        "clip_gradients": False,
        "clip_norm_mode": "all",
        **SCHEDULE_DEFAULTS,
        # The rest is for the user's loop.
        "batch_size": 512,
        "checkpoint_interval": 1000,
        "evaluation_interval": 1000,
        "find_unused_parameters": False,
        "fp16": False,
        "log_interval": 100,
        "max_epochs": None,
        "max_updates": 22000,
        "num_workers": 4,
        "seed": -1,
        "update_frequency": 1,
    },
    "model": None,
    "model_config": {},
    "datasets": None,
    "dataset_config": {},
    "env": {"save_dir": "./save", "user_dir": ""},
}

# Keys without a default. An override may add them, and anything beneath them.
OPTIONAL_KEYS = (
    "env.data_dir",
    "learning_rate",
    "optimizer.type",
    "optimizer.params",
    "optimizer.sharding",
    "scheduler.type",
    "scheduler.params",
    "training.max_grad_l2_norm",
)

_TRAINING_KEYS_READ = (
    *SCHEDULE_DEFAULTS,
    "lr_scheduler",
    "clip_gradients",
    "clip_norm_mode",
    "max_grad_l2_norm",
)
_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}


def optimizer_section(config: Config) -> dict[str, Any]:
    """`config.optimizer`, checked and with its values in their proper types."""
    section = {**DEFAULTS["optimizer"], **as_mapping(lookup(config, "optimizer"), "optimizer")}
    if misplaced := [key for key in section if key in _SHARDING_KEYS]:
        key = misplaced[0]
        raise ValueError(f"optimizer.{key} belongs one level down, as optimizer.sharding.{key}.")
    check_keys(section, ["type", "params", "sharding", *DEFAULTS["optimizer"]], "optimizer")
    for key in DEFAULTS["optimizer"]:
        section[key] = as_bool(section[key], f"optimizer.{key}")
    _refuse_stray_flag(config, section[FLAG])
    _read_params(section, "optimizer")
    if "sharding" in section:
        section["sharding"] = _sharding(as_mapping(section["sharding"], "optimizer.sharding"))
    return section


def scheduler_section(config: Config) -> dict[str, Any]:
    section = as_mapping(lookup(config, "scheduler"), "scheduler")
    check_keys(section, ["type", "params"], "scheduler")
    _read_params(section, "scheduler")
    return section


def training_settings(config: DictConfig) -> dict[str, Any]:
    """The keys of `config.training` that the adapter knows, in their proper types."""
    settings: dict[str, Any] = {}
    for key in _training_keys(config):
        if key not in (*DEFAULTS["training"], *_TRAINING_KEYS_READ):
            continue
        value, default = lookup(config, f"training.{key}"), DEFAULTS["training"].get(key)
        if isinstance(default, bool):
            settings[key] = as_bool(value, f"training.{key}")
        elif not isinstance(default, str):
            settings[key] = value = literal(value)
            if isinstance(default, int) and isinstance(value, float) and value.is_integer():
                settings[key] = int(value)
    return settings


def _training_keys(config: DictConfig) -> list[Any]:
    """The section's keys. The user's own may hold references that cannot be resolved."""
    section = OmegaConf.select(config, "training", throw_on_resolution_failure=False)
    if not isinstance(section, Mapping):
        section = as_mapping(lookup(config, "training"), "training")
    return list(section)


def warn_of_near_misses(config: DictConfig) -> None:
    """Warn of a likely typo under `training`. It is no error: users keep their own keys there."""
    for key in _training_keys(config):
        # About one wrong letter in ten: a looser match would flag the user's own keys.
        meant = nearest(str(key), _TRAINING_KEYS_READ, cutoff=0.88)
        if meant and meant != key:
            warnings.warn(
                f"shardwise does not read training.{key}. Did you mean {meant!r}?", stacklevel=3
            )


def as_dtype(value: Any, name: str) -> torch.dtype:
    word = str(value).lower().removeprefix("torch.")
    dtype = getattr(torch, _DTYPES.get(word, word), None)
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"{name} must be float16, bfloat16 or float32, not {value!r}.")
    return dtype


def _read_params(section: dict[str, Any], name: str) -> None:
    if "params" in section:
        params = as_mapping(section["params"], f"{name}.params")
        section["params"] = {key: literal(value) for key, value in params.items()}


def _sharding(given: dict[str, Any]) -> dict[str, Any]:
    check_keys(given, _SHARDING_KEYS, "optimizer.sharding")
    options = {
        key: _sharding_option(key, value, f"optimizer.sharding.{key}")
        for key, value in given.items()
        if literal(value) is not None
    }
    if options.get("offload_parameters") and options.get("stage") != 3:
        raise ValueError(
            "optimizer.sharding.offload_parameters needs optimizer.sharding.stage to be 3, since "
            "the other stages keep the weights whole. Set it to 3, or remove the offload."
        )
    if options.get("offload_gradients") and (
        options.get("stage") == 1 or options.get("reduce_in_step")
    ):
        raise ValueError(
            "optimizer.sharding.offload_gradients needs optimizer.sharding.stage to be 2 or 3, "
            "without reduce_in_step, since otherwise the gradients are whole. Change that, or "
            "remove the offload."
        )
    return options


def _sharding_option(key: str, value: Any, name: str) -> Any:
    if key == "backend":
        return _choice(value, BACKENDS, name)
    if key == "stage":
        value = re.sub(r"\.0$", "", str(value))
        return literal(_choice(value, ("auto", "1", "2", "3"), name))
    if key in OFFLOADS:
        return _offload(value, name)
    if key == "shard_group_size":
        size = literal(value)
        if type(size) not in (int, float) or size < 1 or not float(size).is_integer():
            raise ValueError(
                f"{name} must be a number of ranks, such as 8, not {value!r}. Leave it out to "
                "shard over all ranks."
            )
        return int(size)
    if key == "transport":
        return str(value).lower()
    if key in _SWITCHES:
        return as_bool(value, name)
    if key in ("max_grad_norm", "bucket_cap_mb"):
        if (number := as_number(value, name)) < 0:
            raise ValueError(f"{name} cannot be negative, but is {number}.")
        return number
    if key in ("reduce_dtype", "gather_dtype"):
        return str(as_dtype(value, name)).removeprefix("torch.")
    if key == "sharding_scheme":
        if not isinstance(value, list | tuple):
            raise ValueError(f"{name} must be a list of levels, not {value!r}.")
        return [_level(as_mapping(level, f"Each level of {name}"), name) for level in value]
    return value


def _offload(value: Any, name: str) -> bool:
    """Read an offload option: a boolean, or a device's name as in DeepSpeed."""
    word = str(value).strip().lower()
    if "nvme" in word:
        raise ValueError(f"{name} cannot offload to NVMe. Set it to true, for the host's memory.")
    return as_bool({"cpu": True, "none": False}.get(word, value), name)


def _level(level: dict[str, Any], name: str) -> dict[str, Any]:
    readers: dict[str, Any] = {
        "scale_factor": as_number,
        "sharding_group": lambda value, name: literal(value),
        "group_size": as_count,
    }
    check_keys(level, readers, name)
    return {key: readers[key](value, f"{name}.{key}") for key, value in level.items()}


def _choice(value: Any, choices: tuple[str, ...], name: str) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(choices)}, not {value!r}.{suggestion(word, choices)}"
        )
    return word


def _refuse_stray_flag(config: Config, enabled: bool) -> None:
    """Raise if the flag is in the wrong section, where it would silently leave sharding off."""
    written = OmegaConf.to_container(config) if isinstance(config, DictConfig) else config
    for path, value in _leaves(written, "", set()):
        letters = re.sub(r"[^a-z]", "", path.rpartition(".")[2].lower())
        # 0.85 allows two wrong letters, since every key of the config is compared.
        if path == f"optimizer.{FLAG}" or not nearest(letters, [FLAG.replace("_", "")], 0.85):
            continue
        # One that agrees with the real flag may be at either end of a `${...}` to or from it.
        if as_bool(lookup(config, path, value), path) != enabled:
            raise ValueError(
                f"The config sets {path}, which nothing reads. The flag is {FLAG}, indented "
                f"directly under optimizer (optimizer.{FLAG})."
            )


def _leaves(node: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        # Quotes tell a key that holds a dot from a nested one.
        path = f"{prefix}{key!r}" if "." in str(key) else f"{prefix}{key}"
        if isinstance(value, DictConfig):
            yield from _leaves(OmegaConf.to_container(value), f"{path}.", set())
        elif not isinstance(value, Mapping):
            yield path, value
        elif id(value) not in seen:
            seen.add(id(value))
            yield from _leaves(value, f"{path}.", seen)
