"""Tables in Markdown, and the README's chart."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

# By title, each system's value. All panels have the same systems.
Panels = Mapping[str, Mapping[str, float]]


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n## {title}\n")
    for row in cells:
        print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)


def chart(rows: Mapping[str, Panels], path: Path) -> None:
    """A row of panels of bars under each heading."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    heights = [len(next(iter(panels.values()))) for panels in rows.values()]
    columns = max(map(len, rows.values()))
    figure = Figure(figsize=(11, 0.33 * sum(heights) + 0.55 * len(rows)), layout="constrained")
    grid = figure.add_gridspec(len(rows), columns, height_ratios=heights, hspace=0.1)
    for row, (heading, panels) in enumerate(rows.items()):
        for column, (title, values) in enumerate(panels.items()):
            axes = figure.add_subplot(grid[row, column])
            colours = ["#1f6feb" if name.startswith("shardwise") else "#afb8c1" for name in values]
            bars = axes.barh(list(values), list(values.values()), color=colours)
            axes.bar_label(bars, fmt="%.1f" if max(values.values()) > 9 else "%.2f", padding=3)
            axes.set_title(title, size=11)
            axes.set(xticks=[], ylim=(len(values) - 0.5, -0.5), xmargin=0.18)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
            if column:
                axes.set_yticks([])
            else:
                axes.annotate(
                    heading,
                    xy=(0, 1),
                    xycoords="axes fraction",
                    xytext=(-7, 6),
                    textcoords="offset points",
                    ha="right",
                    size=11,
                    weight="bold",
                )
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardwise"}):
        figure.savefig(path, metadata={"Date": None})
