"""Results as Markdown, and as a plot of ratios."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure


def markdown(rows: Sequence[Mapping[str, object]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [[str(row.get(column, "")) for column in columns] for row in rows]
    return markdown_of_lines([columns, *cells])


def markdown_of_lines(lines: Sequence[Sequence[str]]) -> str:
    """The first line is the header."""
    header, *body = lines
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *body])


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def plot_ratios(
    ratios: Mapping[str, Mapping[str, float]], label: str, title: str, path: Path
) -> None:
    """A group of bars for each key of `ratios`, on a logarithmic axis."""
    series = list(dict.fromkeys(name for group in ratios.values() for name in group))
    figure = Figure(figsize=(8, 1.5 + 0.2 * len(ratios) * len(series)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(series)
    for index, name in enumerate(series):
        bars = {i: group[name] for i, group in enumerate(ratios.values()) if name in group}
        places = [i - 0.4 + height * (index + 0.5) for i in bars]
        drawn = axes.barh(places, list(bars.values()), height, label=name)
        axes.bar_label(drawn, fmt="%.1f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.set(xscale="log", xlabel=label, title=title, ylim=(len(ratios) - 0.5, -0.5))
    axes.set_xlim(min(0.8, axes.get_xlim()[0]), 1.2 * axes.get_xlim()[1])
    axes.xaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside lower center", ncols=len(series))
    figure.savefig(path, dpi=110)
