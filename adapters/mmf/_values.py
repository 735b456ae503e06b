"""Single settings: finding one in a config, and reading it however it was typed."""

import ast
import math
import re
from collections.abc import Collection, Mapping, MutableSequence
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardwise.integration import suggestion

from .._limits import check_tree
from ._resolve import MAX_ALL_NODES, is_reference, resolve, unresolved

Config = DictConfig | Mapping[str, Any]

_BOOLEANS = {
    **dict.fromkeys(["true", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "no", "off", "0"], False),
}
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def as_omegaconf(config: Config) -> DictConfig:
    if isinstance(config, DictConfig):
        return config
    check_tree(config, "The config", max_nodes=MAX_ALL_NODES, opaque=(DictConfig,))
    # A dict may hold a process group, a dtype or a tensor.
    return OmegaConf.create(resolve(dict(config)), flags={"allow_objects": True})


def lookup(config: Config, path: str, default: Any = None) -> Any:
    """The value at a dotted path, as plain data with `${...}` resolved."""
    value: Any = config
    where = "The config"
    try:
        for key in path.split("."):
            if value is None and config is not None:
                return default
            if is_reference(value):
                break
            if not isinstance(value, Mapping):
                raise _not_a_mapping(value, where)
            # OmegaConf's own `in` hides a key whose value is ???.
            if key not in list(value):
                return default
            value, where = value[key], key
        check_tree(value, path, max_nodes=MAX_ALL_NODES, opaque=(DictConfig,))
        value = plain(value)
        if not isinstance(config, DictConfig) and _has_reference(value):
            return lookup(as_omegaconf(config), path, default)
    except OmegaConfBaseException as error:
        raise unresolved(error) from None
    return value


def plain(value: Any) -> Any:
    """`value` with no OmegaConf container in it, which `weights_only=True` could not load."""
    # Indexing raises at a ???, which `to_container` cannot be made to do in OmegaConf 2.1.0.
    if isinstance(value, Mapping):
        return {key: plain(value[key]) for key in value}
    if isinstance(value, list) or OmegaConf.is_config(value):
        items = [plain(value[index]) for index in range(len(value))]
        return items if isinstance(value, MutableSequence) else tuple(items)
    return value


def _has_reference(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_reference, value.values() if isinstance(value, dict) else value))
    return is_reference(value)


def _not_a_mapping(value: Any, name: str) -> ValueError:
    return ValueError(f"{name} must be a mapping of keys to values, not {value!r:.60}.")


def as_mapping(value: Any, name: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise _not_a_mapping(value, name)
    return dict(value)


def check_keys(given: Mapping[str, Any], known: Collection[str], name: str) -> None:
    for key in given:
        if key not in known:
            raise ValueError(
                f"Unknown option {name}.{key}.{suggestion(str(key), known)} "
                f"{name} takes: {', '.join(known) or 'nothing'}."
            )


def as_bool(value: Any, name: str) -> bool:
    word = str(value).strip().lower()
    if word not in _BOOLEANS:
        raise ValueError(f"{name} must be true or false, not {value!r}.")
    return _BOOLEANS[word]


def as_number(value: Any, name: str) -> int | float:
    number = math.inf if isinstance(value, str) and value.lower() == "inf" else literal(value)
    if isinstance(number, bool) or not isinstance(number, int | float) or number != number:
        raise ValueError(f"{name} must be a number, such as 1000, 0.5 or 1e-8, not {value!r}.")
    return number


def as_count(value: Any, name: str) -> int:
    number = as_number(value, name)
    if number < 0 or not float(number).is_integer():
        raise ValueError(f"{name} must be a whole number, 0 or more, not {value!r}.")
    return int(number)


def literal(value: Any) -> Any:
    """What text that spells a number, a boolean, None or a tuple stands for."""
    if isinstance(value, list | tuple):
        return [literal(item) for item in value]
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if _INTEGER.fullmatch(word):
        return int(word)
    if _FLOAT.fullmatch(word):
        return float(word)
    if word in ("true", "false"):
        return word == "true"
    if value.strip() in ("None", "null"):
        return None
    if word.startswith(("(", "[")):
        try:
            return literal(ast.literal_eval(value.strip()))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return value
    return value
