"""What a section finds: its tables in Markdown, its record on disk, and the README's chart."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

_RECORDS = Path(__file__).resolve().parents[1] / "build" / "bench"
# In inches.
_WIDTH, _BAR, _TITLE, _HEADING = 11, 0.27, 0.42, 0.42


@dataclass
class Table:
    title: str
    header: Sequence[str]
    rows: Iterable[Sequence[object]]

    def __post_init__(self) -> None:
        self.rows = [[str(cell) for cell in row] for row in self.rows]

    def __str__(self) -> str:
        cells: list[Any] = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells]
        return "\n".join([f"\n## {self.title}\n", *lines])


@dataclass
class Panel:
    """Bars by system. Panels with the same `row` stand side by side."""

    row: str
    title: str
    values: Mapping[str, float]


@dataclass
class Record:
    """One run of a section. `setting` says when, and with what."""

    setting: str
    seconds: float = 0
    tables: list[Table] = field(default_factory=list)
    panels: list[Panel] = field(default_factory=list)

    def save(self, section: str) -> None:
        _RECORDS.mkdir(parents=True, exist_ok=True)
        (_RECORDS / f"{section}.json").write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def load(cls, section: str) -> "Record | None":
        path = _RECORDS / f"{section}.json"
        if not path.exists():
            return None
        saved = json.loads(path.read_text())
        tables = [Table(**each) for each in saved["tables"]]
        panels = [Panel(**each) for each in saved["panels"]]
        return cls(saved["setting"], saved["seconds"], tables, panels)


def chart(parts: Mapping[str, Sequence[Panel]], path: Path) -> None:
    """Rows of panels under each heading."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # From top to bottom: a heading, or a row's panels.
    lines: list[str | list[Panel]] = []
    for heading, panels in parts.items():
        rows = dict.fromkeys(panel.row for panel in panels)
        lines += [heading, *([panel for panel in panels if panel.row == row] for row in rows)]
    heights = [_HEADING if isinstance(each, str) else _BAR * len(_names(each)) for each in lines]
    columns = max(len(each) for each in lines if not isinstance(each, str))
    titles = _TITLE * (len(lines) - len(parts))
    figure = Figure(figsize=(_WIDTH, sum(heights) + titles), layout="constrained")
    grid = figure.add_gridspec(len(lines), columns, height_ratios=heights)
    for number, line in enumerate(lines):
        if isinstance(line, str):
            axes = figure.add_subplot(grid[number, :])
            axes.set_axis_off()
            where = {"xycoords": ("figure fraction", "axes fraction"), "in_layout": False}
            axes.annotate(line, (0.01, 0.15), size=13, weight="bold", **where)
        else:
            for column, panel in enumerate(line):
                _draw(figure.add_subplot(grid[number, column]), panel, _names(line), column == 0)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardwise"}):
        figure.savefig(path, metadata={"Date": None})


def _names(row: Sequence[Panel]) -> list[str]:
    return list(dict.fromkeys(name for panel in row for name in panel.values))


def _draw(axes: Any, panel: Panel, names: list[str], is_first: bool) -> None:
    values = panel.values
    colours = ["#1f6feb" if name.startswith("shardwise") else "#afb8c1" for name in values]
    bars = axes.barh([names.index(name) for name in values], list(values.values()), color=colours)
    axes.bar_label(bars, fmt="%.1f" if max(values.values()) > 9 else "%.2f", padding=3)
    axes.set_title(panel.title, size=11)
    axes.set(xticks=[], yticks=[], ylim=(len(names) - 0.5, -0.5), xmargin=0.18)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    if is_first:
        axes.set_yticks(range(len(names)), names)
        axes.annotate(
            panel.row,
            xy=(0, 1),
            xycoords="axes fraction",
            xytext=(-7, 6),
            textcoords="offset points",
            ha="right",
            size=11,
            weight="bold",
        )
