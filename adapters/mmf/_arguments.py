"""A `params` section, checked against the signature of the optimizer or scheduler it is for."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ._values import as_bool, as_number, check_keys, literal


def arguments_for(
    constructor: Callable[..., Any], given: Mapping[str, Any], name: str
) -> dict[str, Any]:
    """`given`, checked against the keywords that follow the constructor's first argument."""
    declared = list(inspect.signature(constructor).parameters.values())[1:]
    keywords = {p.name: p for p in declared if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if not any(p.kind is p.VAR_KEYWORD for p in declared):
        check_keys(given, keywords, name)
    for key, parameter in keywords.items():
        if parameter.default is parameter.empty and key not in given:
            raise ValueError(f"{name}.{key} is required. Add it to the config.")
    # A user's class may take more kinds of value than its defaults show, so it is the judge.
    strict = getattr(constructor, "__module__", "").startswith(("torch.", "shardwise."))
    return {
        key: _argument(value, keywords.get(key), f"{name}.{key}", strict)
        for key, value in given.items()
    }


def _argument(value: Any, parameter: inspect.Parameter | None, name: str, strict: bool) -> Any:
    if parameter is None:
        return literal(value)
    default = parameter.default
    if default is None and "bool" in str(parameter.annotation) and literal(value) is not None:
        default = False
    try:
        return _like(default, value, name)
    except ValueError:
        if strict:
            raise
        return literal(value)


def _like(default: Any, value: Any, name: str) -> Any:
    """Convert `value` to the type of the argument's default."""
    if isinstance(default, str):
        return value
    if isinstance(default, bool):
        return as_bool(value, name)
    if isinstance(default, int | float) and isinstance(value, str | bool | list | dict | None):
        return as_number(value, name)
    read = literal(value)
    if isinstance(default, tuple) and default:
        if not isinstance(read, list) or len(read) != len(default):
            raise ValueError(f"{name} must be a list like {list(default)}, not {value!r}.")
        items = [_like(ours, theirs, name) for ours, theirs in zip(default, read, strict=True)]
        # Adam refuses betas of mixed types, such as [0, 0.9].
        return tuple(
            float(item) if isinstance(ours, float) and isinstance(item, int) else item
            for ours, item in zip(default, items, strict=True)
        )
    return read
