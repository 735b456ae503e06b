"""Command-line overrides, as `a.b=c` or `a.b c`."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from shardwise.integration import suggestion

from .._limits import check_size, check_tree
from . import _yaml
from ._schema import OPTIONAL_KEYS
from ._values import literal

_PATH = re.compile(r"[^.\[\]\s]+(\.[^.\[\]\s]+|\[-?\d+\])*")


class UnknownKeyError(ValueError, AttributeError):
    """An override of a key that does not exist, for which MMF raises AttributeError."""


def apply_overrides(config: dict[Any, Any], overrides: Iterable[Any] | str) -> None:
    words = [overrides] if isinstance(overrides, str) else list(overrides)
    check_tree(words, "The list of overrides")
    for path, value in _pairs(words):
        if not _PATH.fullmatch(path):
            raise ValueError(f"The override {path!r} must name a key, as in a.b=c or a.b[0].c=d.")
        keys = re.findall(r"[^.\[\]]+", "datasets" if path == "dataset" else path)
        check_size(f"The override of {path:.60}", depth=len(keys))
        _assign(config, keys, _decode(value, path), path)


def _pairs(overrides: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    words = iter(overrides)
    for word in words:
        if joined := re.fullmatch(r"\s*([^=\s]+)(?:\s*=\s*|\s+(?=\S))(.*)", str(word), re.DOTALL):
            yield joined[1], joined[2]
            continue
        try:
            yield str(word), next(words)
        except StopIteration:
            raise ValueError(
                f"The override {word!r} has no value. Write `{word}=VALUE` or `{word} VALUE`."
            ) from None


def _decode(value: Any, path: str) -> Any:
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.startswith(("[", "{", "'", '"')):
        decoded = _yaml.parse(text, source=f"The override of {path}")
        return "" if decoded is None else decoded
    return {"yes": True, "on": True, "no": False, "off": False}.get(text.lower(), literal(text))


def _assign(config: dict[Any, Any], keys: list[str], value: Any, path: str) -> None:
    node: Any = config
    for depth, word in enumerate(keys):
        key = _existing_or_optional(node, keys[:depth], word, path)
        current = node.get(key) if isinstance(node, dict) else node[key]
        if depth < len(keys) - 1:
            if current is None:
                node[key] = {}
            node = node[key]
        elif not isinstance(current, dict):
            node[key] = value
        elif isinstance(value, dict):
            for inner, item in value.items():
                _assign(config, [*keys, str(inner)], item, f"{path}.{inner}")
        else:
            raise ValueError(
                f"Cannot override {path} with {value!r}: it is a whole section. "
                f"Name a key inside it, as in {path}.{next(iter(current), 'KEY')}=VALUE."
            )


def _existing_or_optional(node: Any, parents: list[str], word: str, path: str) -> Any:
    parent = ".".join(parents)
    if isinstance(node, list):
        if re.fullmatch(r"-?\d+", word) and -len(node) <= int(word) < len(node):
            return int(word)
        raise ValueError(f"Cannot override {path}: {parent} is a list of {len(node)} items.")
    if not isinstance(node, dict):
        raise UnknownKeyError(f"Cannot override {path}: {parent} is {node!r}, not a section.")
    if word in node:
        return word
    existing = {str(key): key for key in node}
    if word in existing:
        return existing[word]
    prefix = f"{parent}." if parent else ""
    if any(f"{prefix}{word}.".startswith(f"{key}.") for key in OPTIONAL_KEYS):
        return word
    optional = [key.removeprefix(prefix) for key in OPTIONAL_KEYS if key.startswith(prefix)]
    raise UnknownKeyError(
        f"Cannot override {path}: {parent or 'the config'} has no key {word!r}."
        f"{suggestion(word, [*existing, *optional])} A new key must be added to the file first."
    )
