"""Resolving `${...}`, after a check that the result stays small."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .._limits import MAX_DEPTH, check_size

MAX_VALUES = 50_000  # OmegaConf sets no limit on `${...}`, and builds this many in seconds
MAX_ALL_NODES = 2 * MAX_VALUES  # of a whole config: its values, and a key for each
MAX_CHARACTERS = 50_000  # of the values with a `${` in them, which OmegaConf parses slowly
_CHARACTERS_A_VALUE = 100  # so that a long text cannot be repeated for free

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+):\s*['\"]?)?([\w.\-\[\]]*)")

_Place = tuple[Any, ...]


def resolve(config: dict[Any, Any]) -> dict[Any, Any]:
    try:
        check_references(config)
        return cast(dict[Any, Any], OmegaConf.to_container(_create(config), resolve=True))
    except RecursionError:
        raise ValueError(
            "The config's ${...} references form a cycle, or a chain too long to follow. "
            "Write one of the values out."
        ) from None
    except OmegaConfBaseException as error:
        raise unresolved(error) from None


def unresolved(error: OmegaConfBaseException) -> ValueError:
    cause = str(error).splitlines()[0].rstrip(".")
    return ValueError(
        f"The config's value for {error.full_key} cannot be resolved: {cause}. "
        "Write the value out, or define what it refers to."
    )


def check_references(config: dict[Any, Any]) -> None:
    texts: list[Any] = []
    _map_strings(config, texts.append)
    check_length(sum(reference_length(text, "The config") for text in texts), "The config")
    _Expansion(config).measure(config, (), 0)


def reference_length(text: str, source: str) -> int:
    """How much of the text OmegaConf has to parse, which it does by recursion."""
    if "${" not in text:
        return 0
    check_length(len(text), source)
    depth, what = 0, f"{source}: the value {text!r:.40}"
    for bracket in re.findall(r"[][{}]", text):
        depth = depth + 1 if bracket in "[{" else max(depth - 1, 0)
        check_size(what, depth=depth)
    return len(text)


def check_length(length: int, source: str) -> None:
    if length > MAX_CHARACTERS:
        raise ValueError(
            f"{source} is past the limit of {MAX_CHARACTERS:,} characters in the values that have "
            "a ${...}. Use fewer references."
        )


def escape(node: Any) -> Any:
    """Keep a `${` that resolving left as text from being resolved a second time."""
    return _map_strings(node, lambda text: re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text))


def _create(config: dict[Any, Any], flags: dict[str, bool] | None = None) -> Any:
    return OmegaConf.create(_map_strings(config, _use_env_resolver), flags=flags)


def _use_env_resolver(text: str) -> str:
    """MMF's `${env:NAME,default}` is OmegaConf's `oc.env`; renaming it registers nothing."""
    return re.sub(r"(\$\{env:\w+,)\s*\}", r"\1''}", text).replace("${env:", "${oc.env:")


def _map_strings(node: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(node, dict):
        return {key: _map_strings(value, change) for key, value in node.items()}
    if isinstance(node, list):
        return [_map_strings(item, change) for item in node]
    return change(node) if isinstance(node, str) else node


class _Expansion:
    """Upper bounds on what resolving gives, found without the exponential time that it can take."""

    def __init__(self, root: dict[Any, Any]) -> None:
        self._root = root
        self._known: dict[_Place, tuple[int, int]] = {}

    def measure(self, node: Any, place: _Place, above: int, origin: str = "") -> tuple[int, int]:
        """The number of values, and of levels. To follow a reference is to go down a level."""
        name = ".".join(map(str, place)) or "The config"
        origin = origin or (name if isinstance(node, str) else "")  # where the chain begins
        is_new = place not in self._known
        # (1, 0) is what a cycle sees; OmegaConf reports it later.
        size, levels = self._known.setdefault(place, (1, 0))
        check_size(f"{origin or name:.200}, with every ${{...}} followed,", depth=above + levels)
        if not is_new:
            return size, levels
        size += len(node) // _CHARACTERS_A_VALUE if isinstance(node, str) else 0
        for part, its_place in self._parts(node, place):
            more, deeper = self.measure(part, its_place, above + 1, origin)
            size, levels = size + more, max(levels, deeper + 1)
            if size > MAX_VALUES:
                raise ValueError(
                    f"{name} is past the size limit of {MAX_VALUES:,} values, with every "
                    "${...} expanded. Use fewer references."
                )
        self._known[place] = size, levels
        return size, levels

    def _parts(self, node: Any, place: _Place) -> Iterator[tuple[Any, _Place]]:
        """Yield a node's children, or the targets of its references.

        This is lazy, so that a reference is measured before it is resolved to spell another's name.
        """
        if isinstance(node, dict | list):
            children = node.items() if isinstance(node, dict) else enumerate(node)
            yield from ((child, (*place, key)) for key, child in children)
        elif isinstance(node, str) and "${" in node:
            opened = [""]
            for token in re.split(r"(\$?\{|\})", node):
                if token.endswith("{"):
                    opened.append("")
                opened[-1] += token
                if token == "}" and len(opened) > 1:
                    closed = opened.pop()
                    if (reference := _REFERENCE.match(closed)) and reference[1]:
                        yield _target(self._root, place, reference[1])
                    is_in_name = reference and _REFERENCE.fullmatch(opened[-1])
                    opened[-1] += self._value(closed, place) if is_in_name else closed

    def _value(self, reference: str, place: _Place) -> str:
        parent = self._created
        for key in place[:-1]:
            parent = parent[key]
        # It sits one level below the value that it came from.
        text = _use_env_resolver(reference).replace("${.", "${..")
        try:
            return str(OmegaConf.create([text], parent=parent)[0])
        except OmegaConfBaseException:
            return ""  # reported when the value itself is resolved

    @cached_property
    def _created(self) -> Any:
        return _create(self._root, {"allow_objects": True})


def _target(root: Any, origin: _Place, reference: str, hops: int = 0) -> tuple[Any, _Place]:
    """The deepest node on the reference's path; it holds whatever the reference gives."""
    levels_up = len(reference) - len(reference.lstrip("."))
    start = origin[:-levels_up] if levels_up else ()
    node = root
    place: _Place = ()
    words = [*start, *re.findall(r"[^.\[\]]+", reference)]
    for index, word in enumerate(words):
        other = _REFERENCE.fullmatch(node.removesuffix("}")) if isinstance(node, str) else None
        if other and hops < MAX_DEPTH:  # the path goes on through another reference
            return _target(root, place, ".".join([other[1], *map(str, words[index:])]), hops + 1)
        key = int(word) if isinstance(node, list) and str(word).isdigit() else word
        if not isinstance(node, dict | list):
            break
        if key not in (node if isinstance(node, dict) else range(len(node))):
            break
        node, place = node[key], (*place, key)
    return node, place
