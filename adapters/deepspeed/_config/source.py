"""From a dict, a file or base64 text to a plain dict."""

import base64
import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwise.integration import require

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]

# hjson runs off the end of an open comment or string, and neither parser limits depth.
_CAUSES: dict[type, str] = {IndexError: "it ends too early.", RecursionError: "it nests too deep."}


class DeepSpeedConfigError(ValueError):
    """A config that cannot be read, or that asks for something that cannot be honoured."""


def read_config(source: ConfigSource) -> dict[str, Any]:
    if isinstance(source, Mapping):
        return dict(source)
    if not isinstance(source, str | os.PathLike):
        raise DeepSpeedConfigError(
            f"A DeepSpeed config is a dict or a file's path, but got a {type(source).__name__}."
        )
    name = os.fspath(source)
    try:
        content = Path(name).read_bytes()
    except OSError as error:
        # DeepSpeed's launchers pass a config on the command line as base64.
        content = _from_base64(name)
        if not content.lstrip().startswith(b"{"):
            raise DeepSpeedConfigError(
                f"Cannot read the DeepSpeed config {name!r}: {error.strerror}."
            ) from None
        name = "given as base64"
    # Bytes that do not decode can only matter inside a key, which is then refused as unknown.
    text = content.decode(json.detect_encoding(content), errors="replace")
    try:
        config = _parse(text.replace("\r\n", "\n").replace("\r", "\n"))
    except (ValueError, IndexError, RecursionError) as error:
        cause = _CAUSES.get(type(error), error)
        raise DeepSpeedConfigError(f"Cannot parse the DeepSpeed config {name}: {cause}") from None
    if not isinstance(config, dict) or not config:
        raise DeepSpeedConfigError(
            f'The DeepSpeed config {name} must hold keys, as in {{"train_batch_size": 8}}.'
        )
    return config


def _from_base64(text: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(text)
    except ValueError:
        return b""


def _parse(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError:
        pass
    hjson = require("hjson", purpose="A DeepSpeed config that is not strict JSON")
    return hjson.loads(text, object_pairs_hook=_without_duplicates)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]
    if repeated:
        raise ValueError(f"it gives {', '.join(map(repr, repeated))} twice in one block. Keep one.")
    return dict(pairs)
