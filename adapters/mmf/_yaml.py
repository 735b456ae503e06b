"""One YAML file or value, read within stated limits."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .._limits import check_size, read_bytes
from ._resolve import check_length, reference_length

# Pasted from a web page, such a space in an indent or after a key would change the structure.
_ODD_SPACE = re.compile(r"^[ -]*(\w+: *)?[\u00a0\u2000-\u200b\u202f\u3000\ufeff]", re.MULTILINE)
_HINTS = {"\t": " Indent with spaces, not tabs.", "`": " Remove the Markdown fence (```)."}
# Aliases may multiply a file by this much, once it has more than _FEW_NODES. OmegaConf 2.4's rule.
_MAX_GROWTH = 100
_FEW_NODES = 1_000


def read_mapping(path: Path) -> dict[Any, Any]:
    """The file's keys and values, with `${...}` left as it is written."""
    content = parse(_read_text(path), source=str(path))
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise ValueError(
            f"{path} must hold `key: value` lines, with a space after each colon, "
            f"but it holds {content!r:.60}."
        )
    return content


def parse(text: str, source: str) -> Any:
    try:
        root = _check_limits(text, source)
        if isinstance(root, yaml.ScalarEvent):
            # OmegaConf would read a lone word as a key.
            return root.value or None
        return OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"{source}, line {mark.line + 1}" if mark else source
        cause = ", ".join(filter(None, [error.context, error.problem]))
        hint = "".join(_HINTS[found] for found in _HINTS if repr(found) in cause)
        raise ValueError(f"{where} is not valid YAML: {cause}.{hint}") from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise ValueError(f"{source} is not a valid config: {error}") from None


def _read_text(path: Path) -> str:
    data = read_bytes(path, str(path))
    try:
        text = data.decode(yaml.SafeLoader(data).encoding).removeprefix("\ufeff")
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not UTF-8 or UTF-16 text: {error}") from None
    if odd := _ODD_SPACE.search(text):
        line = text.count("\n", 0, odd.start()) + 1
        raise ValueError(
            f"{path}, line {line} has the character U+{ord(odd[0][-1]):04X}, which YAML does not "
            "read as a space. Replace it with an ordinary space."
        )
    return text


def _check_limits(text: str, source: str) -> yaml.Event | None:
    """Stop at the first node past a limit. Returns the document's root.

    OmegaConf has no limit on depth, and before 2.4 none on what aliases repeat.
    """
    nodes: list[yaml.NodeEvent] = []
    around: list[str | None] = []  # the anchors of the open collections
    heights: dict[str | None, int] = {}  # the levels that an alias of each anchor adds
    sizes: Counter[str | None] = Counter()  # the nodes under each anchor; None is the file
    lengths: Counter[str | None] = Counter()  # likewise, the text with ${...}
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            around.pop()
        if not isinstance(event, yaml.NodeEvent):
            continue
        if isinstance(event, yaml.AliasEvent):
            if event.anchor in around:
                raise ValueError(
                    f"{source}: *{event.anchor} is inside &{event.anchor}, and a config cannot "
                    "have recursive aliases."
                )
            holders = [None, *around]
            # An undefined alias counts too: the loader reports it only after this check.
            size, length = sizes[event.anchor] or 1, lengths[event.anchor]
            depth = len(around) + heights.get(event.anchor, 0)
        else:
            nodes.append(event)
            holders = [None, *around, event.anchor]
            size, length = 1, reference_length(getattr(event, "value", ""), source)
            if isinstance(event, yaml.CollectionStartEvent):
                around.append(event.anchor)
            depth = len(around)
        for level, anchor in enumerate(around):
            heights[anchor] = max(heights.get(anchor, 0), depth - level)
        sizes.update(dict.fromkeys(holders, size))
        lengths.update(dict.fromkeys(holders, length))
        check_size(source, depth=depth)
        check_size(f"{source}, with any aliases expanded,", nodes=sizes[None])
        check_length(lengths[None], source)
    if sizes[None] > max(_FEW_NODES, _MAX_GROWTH * len(nodes)):
        raise ValueError(
            f"{source} is past a limit: its aliases make it over {_MAX_GROWTH} times as large."
        )
    return nodes[0] if nodes else None
