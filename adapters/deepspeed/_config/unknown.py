"""Telling a mistyped key, which is refused, from one that is meant for another program."""

import re
from collections.abc import Mapping
from typing import Any

from shardwise.integration import nearest, suggestion

from .keys import KEYS, Block, Key, Kind, walk

MAX_UNKNOWN = 100  # each costs a search through every real name

_DOTTED = "DeepSpeed does not read a dotted name."
# These go to a constructor, or are our own, so nobody else reads them.
_STRICT = ("optimizer.params.", "scheduler.params.", "shardwise.")


def judge(name: str, value: Any, prefix: str, keys: Block, others: Block) -> tuple[Kind, str]:
    """The verdict on a name that `keys` lacks. `others` has the optimizer and the scheduler."""
    keys = keys if prefix else {**keys, **others}
    if prefix in _STRICT:
        return "refused", f"Unknown key.{suggestion(name, keys) or ' Remove it.'}"
    name, _, rest = name.partition(".")
    while rest and isinstance(inner := keys.get(name), Mapping):
        keys, prefix = inner, f"{prefix}{name}."
        name, _, rest = rest.partition(".")
    key = keys.get(name)
    if isinstance(key, Key) and key.only_tunes:
        return "hint", _DOTTED
    if key is not None or prefix in _STRICT:
        return "refused", f"{_DOTTED} Nest it in blocks."
    if places := [path for path, _ in walk({**KEYS, **others}) if path.split(".")[-1] == name]:
        return "refused", f"Unknown key here. Did you mean {' or '.join(map(repr, places))}?"
    meant = _misspelt(name, keys) or _reworded(name, prefix, keys) or _renamed(value, keys)
    if meant := meant or _misspelt_and_misplaced(name):
        return "refused", f"Unknown key. Did you mean {meant!r}?"
    return "unknown", "It has no effect."


def _misspelt(name: str, keys: Block) -> str | None:
    # One wrong letter in four, or about one in seven of a longer name.
    name = "_".join(_words(name))
    return nearest(name, keys, cutoff=0.75 if len(name) < 7 else 0.85)


def _misspelt_and_misplaced(name: str) -> str | None:
    """Find the key in any block that `name` misspells.

    Only blocks and honoured keys are tried, since a chance likeness is common among all names.
    """
    paths = {path.rpartition(".")[2]: path for path, key in walk(KEYS) if _matters(key)}
    return paths.get(nearest("_".join(_words(name)), paths, cutoff=0.9) or "")


def _reworded(name: str, prefix: str, keys: Block) -> str | None:
    """Find the key that `name` shortens or reorders, as clip_grad or micro_batch_size do."""
    words = _words(name)
    if len(words) < 2:
        return None
    scores = {}
    for path, key in walk(keys):
        own = _words(path.split(".")[-1])
        kept = _shared(own, words)
        has_no_other = _shared(words, _words(prefix + path)) == len(words)
        is_near = "." not in path or _shared(_words(path)[:1], words)
        if _matters(key) and (
            kept == len(own) > 1 or (has_no_other and is_near and 2 * kept >= len(own))
        ):
            scores[path] = has_no_other, kept / len(own)
    return max(scores, key=scores.__getitem__, default=None)


def _shared(words: list[str], others: list[str]) -> int:
    return sum(any(a.startswith(b[:4]) or b.startswith(a[:4]) for b in others) for a in words)


def _renamed(value: Any, keys: Block) -> str | None:
    """Find the real block whose keys `value` has, as in "zero": {"stage": 2}."""
    inner = set(value) if isinstance(value, Mapping) else set()
    if inner <= {"enabled", "type", "params"}:  # anybody's block may have these
        return None
    blocks = {name: key for name, key in keys.items() if not isinstance(key, Key)}
    return next((name for name, block in blocks.items() if inner <= set(block)), None)


def _matters(key: Key | Block) -> bool:
    return not isinstance(key, Key) or key.kind == "honoured"


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower())
