"""Resolving `${...}`, after a check that the result stays small."""

import re
from collections.abc import Callable
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ._values import unresolved

MAX_VALUES = 50_000  # OmegaConf sets no limit on `${...}`, and builds this many in seconds
_CHARACTERS_A_VALUE = 100  # so that a long text cannot be repeated for free

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+):\s*['\"]?)?([\w.\-\[\]]+)")

_Place = tuple[Any, ...]


def resolve(config: dict[Any, Any]) -> dict[Any, Any]:
    try:
        _expanded_size(config, config, (), {})
        created = OmegaConf.create(_map_strings(config, _use_env_resolver))
        return cast(dict[Any, Any], OmegaConf.to_container(created, resolve=True))
    except RecursionError:
        raise ValueError(
            "The config's ${...} references form a cycle, or a chain too long to follow. "
            "Write one of the values out."
        ) from None
    except OmegaConfBaseException as error:
        raise unresolved(error) from None


def escape(node: Any) -> Any:
    """Keep a `${` that resolving left as text from being resolved a second time."""
    return _map_strings(node, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def _use_env_resolver(text: str) -> str:
    """MMF's `${env:NAME,default}` is OmegaConf's `oc.env`; renaming it registers nothing."""
    return re.sub(r"(\$\{env:\w+,)\s*\}", r"\1''}", text).replace("${env:", "${oc.env:")


def _map_strings(node: Any, change: Callable[[str], str]) -> Any:
    if isinstance(node, dict):
        return {key: _map_strings(value, change) for key, value in node.items()}
    if isinstance(node, list):
        return [_map_strings(item, change) for item in node]
    return change(node) if isinstance(node, str) else node


def _expanded_size(root: Any, node: Any, place: _Place, sizes: dict[_Place, int]) -> int:
    """An upper bound, found in linear time where resolving could take exponential time."""
    if place in sizes:
        return sizes[place]
    sizes[place] = size = 1  # what a cycle sees; OmegaConf reports it later
    if isinstance(node, dict | list):
        children = node.items() if isinstance(node, dict) else enumerate(node)
        size += sum(_expanded_size(root, child, (*place, key), sizes) for key, child in children)
    elif isinstance(node, str):
        size += len(node) // _CHARACTERS_A_VALUE
        for reference in _REFERENCE.findall(node):
            size += _expanded_size(root, *_target(root, place, reference), sizes)
    if size > MAX_VALUES:
        raise ValueError(
            f"{'.'.join(map(str, place)) or 'The config'} is past the size limit of "
            f"{MAX_VALUES:,} values, with every ${{...}} expanded. Use fewer references."
        )
    sizes[place] = size
    return size


def _target(root: Any, origin: _Place, reference: str) -> tuple[Any, _Place]:
    """The deepest node on the reference's path; it holds whatever the reference gives."""
    levels_up = len(reference) - len(reference.lstrip("."))
    start = origin[:-levels_up] if levels_up else ()
    node = root
    place: _Place = ()
    for word in [*start, *re.findall(r"[^.\[\]]+", reference)]:
        key = int(word) if isinstance(node, list) and str(word).isdigit() else word
        if not isinstance(node, dict | list):
            break
        if key not in (node if isinstance(node, dict) else range(len(node))):
            break
        node, place = node[key], (*place, key)
    return node, place
