"""Having OmegaConf resolve `${...}`, within limits that it does not set itself."""

import re
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .._limits import MAX_DEPTH, check_size

MAX_VALUES = 50_000  # OmegaConf builds this many in seconds
MAX_ALL_NODES = 2 * MAX_VALUES  # of a whole config: its values, and a key for each
MAX_CHARACTERS = 50_000  # of the values with a `${` in them, which OmegaConf parses slowly
_CHARACTERS_A_VALUE = 100  # so that a long text cannot be repeated for free

# OmegaConf has no class of error for a cycle.
_CYCLE = re.compile(r"Recursive interpolation|Interpolation to parent node|RecursionError")


def resolve(config: dict[Any, Any]) -> dict[Any, Any]:
    """`config` with its references resolved, and escaped for `OmegaConf.create`.

    A value that needs something undefined stays as it is written, and so fails only if it is read.
    MMF's configs refer to many keys that only its own defaults define.
    """
    texts: list[str] = []
    _map_strings(config, texts.append)
    check_length(sum(reference_length(text, "The config") for text in texts), "The config")
    try:
        return _Resolution().run(_map_strings(config, _use_env_resolver))
    except _Refusal as refusal:
        raise ValueError(*refusal.args) from None
    except OmegaConfBaseException as error:
        raise unresolved(error) from None


def unresolved(error: OmegaConfBaseException) -> ValueError:
    cause = str(error).splitlines()[0].rstrip(".")
    return ValueError(
        f"The config's value for {error.full_key} cannot be resolved: {cause}. "
        "Write the value out, or define what it refers to."
    )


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


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def _use_env_resolver(text: str) -> str:
    """MMF's `${env:NAME,default}` is OmegaConf's `oc.env`; renaming it registers nothing."""
    return re.sub(r"(\$\{env:\w+,)\s*\}", r"\1''}", text).replace("${env:", "${oc.env:")


def _items(node: Any) -> Iterable[tuple[Any, Any]]:
    return node.items() if isinstance(node, dict) else enumerate(node)


def _is_nested(node: Any) -> bool:
    return isinstance(node, dict | list) or type(node) is tuple


def _map_items(node: Any, change: Callable[[Any, Any], Any]) -> Any:
    changed = {key: change(key, value) for key, value in _items(node)}
    if isinstance(node, dict):
        return changed
    return (list if isinstance(node, list) else tuple)(changed.values())


def _map_strings(node: Any, change: Callable[[str], Any]) -> Any:
    if _is_nested(node):
        return _map_items(node, lambda key, value: _map_strings(value, change))
    return change(node) if isinstance(node, str) else node


class _Refusal(BaseException):
    """A cycle or an exceeded limit. OmegaConf would take an Exception for a failed reference."""


class _Resolution:
    """One pass over a config, which counts what OmegaConf fetches and stops it at a limit."""

    def __init__(self) -> None:
        self._name = "The config"  # of the value being resolved
        self._nesting = 0  # of that value
        self._fetched = 0  # characters, for that value
        self._values = 0  # in the result
        self._open: dict[Hashable, int] = {}  # the steps under way, and the levels found below each
        self._done: dict[Hashable, tuple[Any, int]] = {}  # each step's outcome and levels

    def run(self, config: dict[Any, Any]) -> dict[Any, Any]:
        # A dict may hold a process group, a dtype or a tensor.
        root = OmegaConf.create(config, flags={"allow_objects": True})
        self._watch(config, root)
        resolved: dict[Any, Any] = self._section(config, root, ())
        return resolved

    def _watch(self, written: Any, container: Any) -> None:
        # Every reference, `oc.select` included, is looked up by this method. There is no public
        # hook, and `root` is ours alone.
        vars(container)["_select_impl"] = partial(self._select, container, container._select_impl)
        for key, value in _items(written):
            if _is_nested(value):
                self._watch(value, container[key])

    def _section(self, written: Any, container: Any, path: tuple[Any, ...]) -> Any:
        def resolved(key: Any, value: Any) -> Any:
            if _is_nested(value):
                return self._section(value, container[key], (*path, key))
            self._name = f"{'.'.join(map(str, (*path, key))):.200}"
            self._nesting, self._fetched = len(path) + 1, 0
            try:
                return self._expand(container, key, value)
            except (OmegaConfBaseException, RecursionError) as error:
                if _CYCLE.search(repr(error)):
                    raise self._cycle() from None
                return value

        self._count(written)
        return _map_items(written, resolved)

    def _expand(self, container: Any, key: Any, written: Any) -> Any:
        """The value under `key`, as plain data."""
        if not (is_reference(written) or _is_nested(written)):
            self._count(written)
            return written
        place = (id(container), key)
        value = self._once(("read", *place), lambda: container[key])
        self._count(value)
        if not OmegaConf.is_config(value):
            return escape(value)
        self._enter(("copy", id(value)))
        try:
            return _map_items(OmegaConf.to_container(value), partial(self._expand, value))
        finally:
            self._open.popitem()

    def _select(self, container: Any, select: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        before = self._fetched

        def find() -> tuple[Any, int]:
            found = select(key, *args, **kwargs)
            return found, self._fetched - before + _CHARACTERS_A_VALUE + len(str(found[-1]))

        step = ("select", id(container), key, kwargs.get("throw_on_missing"))
        found, cost = self._once(step, find)
        # Counted now, before OmegaConf joins it with the rest of a text, and each time in full.
        self._fetched = before + cost
        self._check_size(self._fetched // _CHARACTERS_A_VALUE)
        return found

    def _once(self, step: Hashable, take: Callable[[], Any]) -> Any:
        """Take a step one level down. Repeating it would let a few lines take exponential time."""
        if step not in self._done:
            self._enter(step)
            try:
                outcome = take()
            except Exception as error:
                outcome = error
            self._done[step] = outcome, self._open.pop(step) + 1
        outcome, levels = self._done[step]
        self._check_depth(levels)
        if (outer := next(reversed(self._open), None)) is not None:
            self._open[outer] = max(self._open[outer], levels)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _enter(self, step: Hashable) -> None:
        if step in self._open:
            raise self._cycle()
        self._open[step] = 0
        self._check_depth(0)

    def _count(self, value: Any) -> None:
        self._values += 1 + (len(value) // _CHARACTERS_A_VALUE if isinstance(value, str) else 0)
        self._check_size(self._values)

    def _check_size(self, values: int) -> None:
        if values > MAX_VALUES:
            raise _Refusal(
                f"{self._name} takes the config past the size limit of {MAX_VALUES:,} values, "
                "with every ${...} expanded. Use fewer references."
            )

    def _check_depth(self, below: int) -> None:
        # The first step reads the value itself, at its own level.
        if self._nesting + len(self._open) + below - 1 > MAX_DEPTH:
            raise _Refusal(
                f"{self._name}, with every ${{...}} followed, is past the nesting limit of "
                f"{MAX_DEPTH} levels."
            )

    def _cycle(self) -> _Refusal:
        return _Refusal(
            f"The config's value for {self._name} cannot be resolved: its ${{...}} references "
            "are recursive, or too deep to follow. Write one of the values out."
        )
