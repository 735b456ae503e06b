"""One YAML file or value, read as people save it and within stated limits."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_NODES = 10_000

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_ENCODING_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]

# Pasted from a web page, such a space in an indent or after a key would change the structure.
_ODD_SPACE = re.compile(r"^[ -]*(\w+: *)?[\u00a0\u2000-\u200b\u202f\u3000\ufeff]", re.MULTILINE)
_HINTS = {"\t": " Indent with spaces, not tabs.", "`": " Remove the Markdown fence (```)."}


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
        if root is None:
            return None
        if isinstance(root, yaml.ScalarEvent):
            # OmegaConf would read a lone word as a key.
            return root.value or None
        return OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"{source}, line {mark.line + 1}" if mark else source
        hint = "".join(_HINTS[found] for found in _HINTS if repr(found) in str(error.problem))
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise ValueError(f"{where} is not valid YAML: {cause}.{hint}") from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise ValueError(f"{source} is not a valid config: {error}") from None


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} is past the size limit of {MAX_FILE_BYTES:,} bytes for a config file. "
            "Keep data in a file of its own and give its path in the config."
        )
    encoding = next((name for mark, name in _ENCODING_MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line} is not UTF-8 text. Save it as UTF-8.") from None
    if odd := _ODD_SPACE.search(text):
        line = text.count("\n", 0, odd.start()) + 1
        raise ValueError(
            f"{path}, line {line} has the character U+{ord(odd[0][-1]):04X}, which YAML does not "
            "read as a space. Replace it with an ordinary space."
        )
    return text


def _check_limits(text: str, source: str) -> yaml.Event | None:
    """Measure the document as it would be with aliases expanded. Returns its first event."""
    root = None
    nodes = 0
    anchored: dict[str | None, tuple[int, int]] = {}  # nodes and height under each anchor
    anchors: list[str | None] = []  # of the open collections, as are the next two
    starts: list[int] = []
    heights: list[int] = []
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.append(event.anchor)
            starts.append(nodes)
            heights.append(0)
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            height = heights.pop() + 1
            anchored[anchors.pop()] = (nodes - starts.pop(), height)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor in anchors:
                raise ValueError(f"{source}: the alias *{event.anchor} is inside its own anchor.")
            size, height = anchored.get(event.anchor, (1, 0))
            nodes += size
        elif isinstance(event, yaml.ScalarEvent):
            nodes += 1
        else:
            continue
        root = root or event
        if heights:
            heights[-1] = max(heights[-1], height)
        if len(heights) + height > MAX_DEPTH:
            raise ValueError(
                f"{source} is past the nesting limit of {MAX_DEPTH} levels. Flatten it."
            )
        if nodes > MAX_NODES:
            raise ValueError(
                f"{source} is past the size limit of {MAX_NODES:,} keys and values, with every "
                "alias (*name) expanded. Use fewer aliases, or keep data in a file of its own."
            )
    return root
