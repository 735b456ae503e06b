"""What a command hands back, and the pieces that its text is made of."""

import contextlib
import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

_BAR_DELAY_SECONDS = 0.5  # on quicker work, a bar would only flicker


class Report(NamedTuple):
    """A command's result.

    `data` is for --json and `text` for people. With a `failure` the exit status is 1.
    """

    data: dict[str, Any]
    text: str
    failure: str | None = None


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """`right` lists the columns to align on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if index in right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def in_bytes(count: float) -> str:
    """In decimal units, as the ZeRO paper counts."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_json(value: Any) -> Any:
    """A value that strict JSON can hold. Tensors and other objects are only described."""
    if isinstance(value, torch.Tensor):
        if value.numel() == 1:
            return as_json(value.item())
        return f"<{dtype_name(value.dtype)} tensor of shape {list(value.shape)}>"
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if value is None or isinstance(value, str | int):
        return value
    return value if isinstance(value, float) and math.isfinite(value) else str(value)


@contextlib.contextmanager
def progress(label: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """A bar on a terminal's standard error, once the work has proved long."""
    try:
        from tqdm import tqdm
    except ImportError:
        if sys.stderr.isatty():
            print(f"{label} (for a progress bar: pip install 'shardwise[cli]')", file=sys.stderr)
        yield lambda done: None
        return
    with tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=True,
        delay=_BAR_DELAY_SECONDS,
        leave=False,
        disable=None,
    ) as bar:
        yield bar.update
