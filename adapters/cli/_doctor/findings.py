"""The doctor's table, and the wording of values that differ between ranks."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from shardwise.integration import Ranks

from .._shared import Report, in_bytes, table

# The table must stay short enough to paste, on any number of ranks.
_MOST_LISTED = 6


class Row(NamedTuple):
    """One line of the table. A row with no result only informs."""

    check: str
    result: Literal["", "ok", "skipped", "FAILED"]
    detail: str
    step_seconds: float | None = None
    peak_bytes: int | None = None


class Findings:
    """The rows so far. Every rank keeps them, so that another can print them if rank 0 dies."""

    def __init__(self) -> None:
        self._rows: dict[str, Row] = {}

    def add(self, row: Row) -> None:
        """Append a row, or replace the one of the same check."""
        self._rows[row.check] = row

    def merge(self, ranks: Ranks) -> None:
        """Take over the failures that only other ranks have seen. Collective."""
        failures = [row for row in self._rows.values() if row.result == "FAILED"]
        for rows in reversed(ranks.gather(failures)):
            for row in rows:
                self.add(row)

    def report(self, last_rows: Sequence[Row] = ()) -> Report:
        """Return the table, with `last_rows` at its end. The failure names each failed check."""
        rows = [*self._rows.values(), *last_rows]
        cells = [("check", "result", "step", "peak memory", "detail")]
        cells += [
            (
                row.check,
                row.result,
                "" if row.step_seconds is None else in_ms(row.step_seconds),
                "" if row.peak_bytes is None else in_bytes(row.peak_bytes),
                row.detail,
            )
            for row in rows
        ]
        failures = [f"{row.check}: {row.detail}" for row in rows if row.result == "FAILED"]
        return Report(
            {"passed": not failures, "checks": [row._asdict() for row in rows]},
            table(cells, right=(2, 3)),
            " | ".join(failures) or None,
        )


def in_ms(seconds: float) -> str:
    return f"{1000 * seconds:,.{3 if seconds < 0.001 else 1}f} ms"


def listed(items: Sequence[str], separator: str = ", ") -> str:
    """Join the first few items, and count the rest."""
    rest = [f"and {len(items) - _MOST_LISTED:,} more"] if len(items) > _MOST_LISTED else []
    return separator.join([*items[:_MOST_LISTED], *rest])


def name_ranks(ranks: Iterable[int]) -> str:
    """Return `rank 3`, or `ranks 0-2, 5`."""
    ordered, spans = sorted(ranks), []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *others = (rank for _, rank in pairs)
        spans.append(f"{first}-{others[-1]}" if others else str(first))
    return f"rank{'s' if len(ordered) > 1 else ''} {listed(spans)}"


def group_ranks(values: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    """Return the ranks that have each value. The rarest comes first, as the likeliest fault."""
    groups: dict[str, list[int]] = {}
    for rank, value in sorted(values):
        groups.setdefault(value, []).append(rank)
    return dict(sorted(groups.items(), key=lambda group: len(group[1])))


def by_rank(values: Sequence[str]) -> str:
    """Return the value that all ranks have, or else each value with its ranks."""
    groups = group_ranks(enumerate(values))
    if len(groups) == 1:
        return values[0]
    return listed([f"{value} on {name_ranks(ranks)}" for value, ranks in groups.items()], " / ")
