"""Tables in Markdown, and the README's chart."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n## {title}\n")
    for row in cells:
        print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)


def chart(panels: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """One panel of bars for each title; all panels have the same systems."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for axes, (title, values) in zip(
        figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True
    ):
        colours = ["#1f6feb" if name.startswith("shardwise") else "#afb8c1" for name in values]
        bars = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(bars, fmt="%.1f" if max(values.values()) > 9 else "%.2f", padding=3)
        axes.set(title=title, xticks=[], ylim=(len(values) - 0.5, -0.5), xmargin=0.18)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardwise"}):
        figure.savefig(path, metadata={"Date": None})
