"""A report as a table: for a terminal, as plain text and as HTML."""

import decimal
import html
import io
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from frame_kernels.report.figures import NEGLIGIBLE, LayerReport

_UNLIMITED_WIDTH = 1000
_GAP = 2
_DOWN, _UP = decimal.ROUND_FLOOR, decimal.ROUND_CEILING


class Column(NamedTuple):
    header: str
    cells: list[str]
    numeric: bool = True

    @property
    def width(self) -> int:
        return max(map(cell_len, [*self.header.split("\n"), *self.cells]))


def display_name(layer: LayerReport) -> str:
    """The layer's name, with its control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in layer.name) or "(model)"


def bounds_label(layers: Sequence[LayerReport]) -> str:
    (lower, upper), *others = {layer.bounds for layer in layers}
    return "each layer's bounds" if others else f"bounds ({lower:g}, {upper:g})"


def renderables(
    layers: Sequence[LayerReport], width: int, last_note: str
) -> Iterator[RenderableType]:
    """One table, or several with the same rows where one would be wider than `width`."""
    names, *columns = _columns(layers)
    pages = [[names]]
    for column in columns:
        if len(pages[-1]) > 1 and sum(c.width + _GAP for c in pages[-1]) + column.width > width:
            pages.append([names])
        pages[-1].append(column)
    for page in pages:
        table = Table(box=None, pad_edge=False)
        for column in page:
            table.add_column(
                column.header, justify="right" if column.numeric else "left", overflow="fold"
            )
        for row in zip(*(column.cells for column in page), strict=True):
            table.add_row(*map(Text, row))
        yield table
        yield ""
    yield from map(Text, [*_notes(layers), last_note])


def as_text(report: RenderableType) -> str:
    text = io.StringIO()
    Console(file=text, width=_UNLIMITED_WIDTH, color_system=None, force_jupyter=False).print(report)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def as_html(layers: Sequence[LayerReport], last_note: str) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    columns = _columns(layers)
    head = row("th", [column.header for column in columns])
    body = "".join(row("td", [c.cells[i] for c in columns]) for i in range(len(layers)))
    notes = "<br>".join(map(html.escape, [*_notes(layers), last_note]))
    # The classes keep a notebook from reading dollar signs in a name as mathematics.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<table><thead>{head}</thead><tbody>{body}</tbody></table><p>{notes}</p></div>"
    )


def _columns(layers: Sequence[LayerReport]) -> list[Column]:
    reasons = _reasons(layers)
    columns = [
        Column("layer", [display_name(layer) for layer in layers], False),
        Column("shape", ["x".join(map(str, layer.shape)) for layer in layers], False),
        Column("Gram\nside", [_side(layer) for layer in layers], False),
        Column("Gershgorin\nlower", [_number(layer.lower, _DOWN) for layer in layers]),
        Column("\nupper", [_number(layer.upper, _UP) for layer in layers]),
        Column("penalty", [_number(layer.penalty) for layer in layers]),
        Column("holds", [layer.holds + reasons.get(layer.reason, "") for layer in layers], False),
        Column("certified\nLipschitz", [_number(layer.lipschitz, _UP) for layer in layers]),
        Column("certified\ncondition", [_number(layer.condition, _UP) for layer in layers]),
    ]
    spectra = [layer.spectrum for layer in layers]
    if any(spectra):
        columns += [
            Column(f"exact\n{figure}", [_number(getattr(s, figure, None)) for s in spectra])
            for figure in ("lower", "upper", "condition")
        ]
    flags = [", ".join(_flags(layer)) for layer in layers]
    return [*columns, Column("flags", flags, False)] if any(flags) else columns


def _side(layer: LayerReport) -> str:
    groups = f"{layer.groups}x" if layer.groups > 1 else ""
    return f"{layer.side.removesuffix('put')} {groups}{layer.rows}{'*' * layer.skips_pixels}"


def _number(value: float | None, rounding: str = decimal.ROUND_HALF_EVEN) -> str:
    """Three digits. A bound is rounded outward, so that the printed one holds too."""
    if value is None:
        return "-"
    if math.isfinite(value):
        value = float(decimal.Context(3, rounding).create_decimal(repr(value)))
    return f"{value:.3g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def _flags(layer: LayerReport) -> Iterator[str]:
    if not layer.finite:
        yield "not finite"
    if layer.collapsed:
        yield f"collapsed {_number(100 * layer.spectrum.lost)}%" if layer.spectrum else "collapsed"
    if layer.dead_rows:
        yield f"{layer.dead_rows} dead"


def _reasons(layers: Sequence[LayerReport]) -> dict[str, str]:
    """The footnote mark of each reason why a bound does not hold."""
    reasons = dict.fromkeys(layer.reason for layer in layers if layer.reason)
    return {reason: f" ({number})" for number, reason in enumerate(reasons, 1)}


def _notes(layers: Sequence[LayerReport]) -> Iterator[str]:
    marks = "".join(f"{mark} {reason}." for reason, mark in _reasons(layers).items())
    yield f"holds: which of Gershgorin's bounds is guaranteed at the layer's borders.{marks}"
    if any(layer.skips_pixels for layer in layers):
        yield "*: the stride skips some pixels; lower bounds and conditions leave those out."
    if any(layer.spectrum for layer in layers):
        yield "exact: on a circular grid of the example's size; no guarantee for other borders."
    else:
        yield "Without exact spectra (--exact, or an example input) only dead rows flag collapse."
    if any(layer.collapsed for layer in layers):
        yield (
            f"collapsed: has eigenvalues below {_number(NEGLIGIBLE)} of its largest, or of A. "
            "dead: rows of the Gram whose diagonal is that small."
        )
    yield (
        f"Total penalty {_number(sum(layer.penalty for layer in layers))} "
        f"for {bounds_label(layers)}; "
        f"{sum(layer.collapsed for layer in layers)} of {len(layers)} layers flagged as collapsed."
    )
