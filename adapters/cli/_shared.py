"""What the commands share: some arguments, their report, and the pieces of its text."""

import argparse
import contextlib
import json
import math
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple

import torch

FAILED, MISUSED, INTERRUPTED = 1, 2, 130
_BAR_DELAY_SECONDS = 0.5  # on quicker work, a bar would only flicker
# A comma counts only between thousands: "7,5B" may mean 7.5 billion.
_COUNT = re.compile(
    r"(\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*(?:\.\d*)?(?:e[+-]?\d{1,2})?|\.\d+) ?([kmbt]?)", re.IGNORECASE
)
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "t": 12}
_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+) ?([kmgt])(i?)b?", re.IGNORECASE)


class Report(NamedTuple):
    """A command's result.

    `data` is for --json and `text` for people. With a `failure` the exit status is 1.
    """

    data: dict[str, Any]
    text: str
    failure: str | None = None


def show(report: Report, is_json: bool) -> int:
    """Print a report and any failure, and return the exit status."""
    print(json.dumps(report.data, indent=2) if is_json else report.text, flush=True)
    return fail(report.failure) if report.failure else 0


def fail(message: str, status: int = FAILED) -> int:
    """Print an error as one line, and return `status`."""
    print(f"shardwise: error: {' '.join(message.split())}", file=sys.stderr, flush=True)
    return status


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Format rows as aligned columns. `right` lists the columns to align on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if index in right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def in_bytes(count: float) -> str:
    """Format a byte count in decimal units, as the ZeRO paper does."""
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
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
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
            print(f"{label} (for a progress bar: pip install tqdm)", file=sys.stderr)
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


def positive_count(text: str) -> int:
    if match := _COUNT.fullmatch(text.strip()):
        number = Decimal(match[1].replace(",", "")).scaleb(_POWERS[match[2].lower()])
        if number >= 1 and number == int(number):
            return int(number)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a positive whole number, such as 64, 7.5e9, 125M or 7B"
    )


def byte_size(text: str) -> int:
    """Parse a size such as 80GB. A unit is required, since `--gpu 8` may mean eight GPUs."""
    if match := _SIZE.fullmatch(text.strip()):
        base = 1024 if match[3] else 1000
        return int(Decimal(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))
    raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 80GB, 24G or 40960MiB")


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="PATH",
        help="the folder or URL of a checkpoint",
    )
    parser.add_argument(
        "--tag", help="the sub-folder of a DeepSpeed save folder (default: the one `latest` names)"
    )
