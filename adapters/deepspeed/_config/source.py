"""From a dict, a file or base64 text to a plain dict."""

import base64
import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwise.integration import require

from ... import _limits

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]

MAX_BYTES = 2**17  # less than for other configs, since hjson is slow

# JSON has no comments, so people write them as keys.
_NOTE = re.compile(
    r"^\s*(_|#|/[/*]|\$)|(^|[\W_])(comments?|notes?|description)([\W_\d]|$)", re.IGNORECASE
)


class DeepSpeedConfigError(ValueError):
    """A config that cannot be read, or that asks for something that cannot be honoured."""


def read_config(source: ConfigSource) -> dict[str, Any]:
    try:
        if isinstance(source, Mapping):
            _limits.check_tree(source, "The DeepSpeed config", MAX_BYTES)
            return dict(source)
        if isinstance(source, str | os.PathLike):
            return _parse(*_content(os.fspath(source)))
    except ValueError as error:
        raise DeepSpeedConfigError(str(error)) from None
    raise DeepSpeedConfigError(
        f"A DeepSpeed config is a dict or a file's path, but got a {type(source).__name__}."
    )


def without_notes(block: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: without_notes(value) if isinstance(value, Mapping) else value
        for name, value in block.items()
        if not _NOTE.search(str(name))
    }


def _content(name: str) -> tuple[bytes, str]:
    """The config's bytes, and what to call it."""
    try:
        return _limits.read_bytes(Path(name), f"The DeepSpeed config {name}", MAX_BYTES), name
    except OSError as error:
        cause = error.strerror
    # DeepSpeed's launchers pass a config on the command line as base64: 4 characters for 3 bytes.
    length = len(name.rstrip("=")) * 3 // 4
    _limits.check_size("The DeepSpeed config's text", length=length, max_bytes=MAX_BYTES)
    try:
        content = base64.urlsafe_b64decode(name)
    except ValueError:
        content = b""
    if not content.lstrip().startswith(b"{"):
        raise ValueError(f"Cannot read the DeepSpeed config {name!r:.500}: {cause}.")
    return content, "given as base64"


def _parse(content: bytes, name: str) -> dict[str, Any]:
    # Bytes that do not decode can only matter inside a key, which is then reported as unknown.
    text = content.decode(json.detect_encoding(content), errors="replace")
    failed = f"Cannot parse the DeepSpeed config {name}:"
    try:
        config = _json_or_hjson(text.replace("\r\n", "\n").replace("\r", "\n"))
    except RecursionError:  # neither parser limits depth
        limit = f"past the limit of {_limits.MAX_DEPTH} levels"
        raise ValueError(f"{failed} it nests too deep, {limit}.") from None
    except IndexError:  # hjson runs off the end of an open comment or string
        raise ValueError(f"{failed} it ends too early.") from None
    except (ValueError, OverflowError) as error:
        fix = ". Remove the Markdown fence (```)." if text.lstrip().startswith("```") else ""
        raise ValueError(f"{failed} {error}{fix}") from None
    if not isinstance(config, dict) or not config:
        raise ValueError(
            f'The DeepSpeed config {name} must hold keys, as in {{"train_batch_size": 8}}.'
        )
    _limits.check_tree(config, f"The DeepSpeed config {name}", MAX_BYTES)
    return config


def _json_or_hjson(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError:
        pass
    hjson = require("hjson", purpose="A DeepSpeed config that is not strict JSON")
    return hjson.loads(text, object_pairs_hook=_without_duplicates)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    counts = Counter(key for key, _ in pairs)
    repeated = [key for key, count in counts.items() if count > 1 and not _NOTE.search(key)]
    if repeated:
        raise ValueError(f"it gives {', '.join(map(repr, repeated))} twice in one block. Keep one.")
    return dict(pairs)
