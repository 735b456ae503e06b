"""The limits on a config of any format, checked before anything slow or recursive sees it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

MAX_BYTES = 2**20  # far above a config, so that a data file passed by mistake is not read
MAX_DEPTH = 32  # OmegaConf takes about ten of Python's 1,000 stack frames for each level
MAX_NODES = 10_000  # the same as OmegaConf's own limit, which also counts what aliases repeat


def read_bytes(path: Path, source: str, max_bytes: int = MAX_BYTES) -> bytes:
    """Read a config file, but stop at the limit, since a pipe or a device need not end."""
    with path.open("rb") as file:
        data = file.read(max_bytes + 1)
    check_size(source, length=len(data), max_bytes=max_bytes)
    return data


def check_size(
    source: str,
    *,
    depth: int = 0,
    nodes: int = 0,
    length: int = 0,
    max_bytes: int = MAX_BYTES,
    max_nodes: int = MAX_NODES,
) -> None:
    """Raise a ValueError that names the limit which `source` is past."""
    if depth > MAX_DEPTH:
        raise ValueError(f"{source} is past the nesting limit of {MAX_DEPTH} levels.")
    if nodes > max_nodes:
        raise ValueError(f"{source} is past the size limit of {max_nodes:,} keys and values.")
    if length > max_bytes:
        raise ValueError(
            f"{source} is past the size limit of {max_bytes:,} bytes for a config. "
            "Keep data in a file of its own and give its path in the config."
        )


def check_tree(
    root: Any,
    source: str,
    max_bytes: int = MAX_BYTES,
    max_nodes: int = MAX_NODES,
    opaque: tuple[type, ...] = (),
) -> int:
    """Check nested dicts and lists against the limits, and return their number of nodes.

    A node is a key or a value, and counts as often as it appears. Containers of an `opaque` type
    are not looked into.
    """
    nodes = length = 0

    def visit(node: Any, around: list[Any]) -> None:
        nonlocal nodes, length
        nodes += 1
        length += len(node) if isinstance(node, str | bytes) else 0
        is_nested = isinstance(node, Mapping | list | tuple) and not isinstance(node, opaque)
        depth = len(around) + is_nested
        check_size(
            source,
            depth=depth,
            nodes=nodes,
            length=length,
            max_bytes=max_bytes,
            max_nodes=max_nodes,
        )
        if is_nested:
            if any(node is outer for outer in around):
                raise ValueError(f"{source} contains itself.")
            for item_or_key in node:
                visit(item_or_key, [*around, node])
            if isinstance(node, Mapping):
                for value in node.values():
                    visit(value, [*around, node])

    visit(root, [])
    return nodes
