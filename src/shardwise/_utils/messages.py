"""Wording that errors all over the library share."""

import difflib
import importlib
import logging
from collections.abc import Iterable
from types import ModuleType

from shardwise._utils import timeouts

log = logging.getLogger("shardwise")


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that `word` most likely misspells, whatever its case."""
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing if no name is near."""
    match = nearest(word, known)
    return f" Did you mean {match!r}?" if match else ""


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def warn_of_wait(rank: int, whom: str, call: str, limit: float) -> None:
    """Log a long wait. A Python warning would not do, as a filter may turn it into an error."""
    log.warning(
        "Rank %d has waited %g s for %s, in %s. It goes on waiting, for up to %g s.",
        *(rank, timeouts.WARNING, whom, call, limit),
    )


def require(module: str, *, purpose: str) -> ModuleType:
    """Import an optional package, or raise an ImportError that says what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs the {module} package, which could not be imported ({error}). "
            f"Install it with: pip install {module.partition('.')[0]}"
        ) from error
