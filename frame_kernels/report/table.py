"""A report as a table: for a terminal, as plain text and as HTML."""

import html
import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from frame_kernels.core.text import number, rounded_down, rounded_up
from frame_kernels.report.figures import NEGLIGIBLE, LayerReport
from frame_kernels.report.verdict import bounds_label, display_name

_UNLIMITED_WIDTH = 1000
_GAP = 2


class Column(NamedTuple):
    header: str
    cells: list[str]
    numeric: bool = True

    @property
    def width(self) -> int:
        return max(map(cell_len, [*self.header.split("\n"), *self.cells]))


def renderables(
    verdict: str, layers: Sequence[LayerReport], width: int, last_note: str
) -> Iterator[RenderableType]:
    """One table, or several with the same rows where one would be wider than `width`."""
    names, *columns = _columns(layers)
    pages = [[names]]
    for column in columns:
        if len(pages[-1]) > 1 and sum(c.width + _GAP for c in pages[-1]) + column.width > width:
            pages.append([names])
        pages[-1].append(column)
    yield Text(verdict + "\n")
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


def as_html(verdict: str, layers: Sequence[LayerReport], last_note: str) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    columns = _columns(layers)
    head = row("th", [column.header for column in columns])
    body = "".join(row("td", [c.cells[i] for c in columns]) for i in range(len(layers)))
    notes = "<br>".join(map(html.escape, [*_notes(layers), last_note]))
    opening = "<br>".join(map(html.escape, verdict.splitlines()))
    # The classes keep a notebook from reading dollar signs in a name as mathematics.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p>{opening}</p>"
        f"<table><thead>{head}</thead><tbody>{body}</tbody></table><p>{notes}</p></div>"
    )


def _columns(layers: Sequence[LayerReport]) -> list[Column]:
    reasons = _reasons(layers)
    columns = [
        Column("layer", [display_name(layer) for layer in layers], False),
        Column("shape", ["x".join(map(str, layer.shape)) for layer in layers], False),
        Column("stride", [_stride(layer) for layer in layers], False),
        Column("Gram\nside", [_side(layer) for layer in layers], False),
        Column("grid\nlower", [rounded_down(layer.lower) for layer in layers]),
        Column("\nupper", [rounded_up(layer.upper) for layer in layers]),
        Column("penalty", [number(layer.penalty) for layer in layers]),
        Column("holds", [layer.holds + reasons.get(layer.reason, "") for layer in layers], False),
        Column("certified\nLipschitz", [rounded_up(layer.lipschitz) for layer in layers]),
        Column("certified\ncondition", [rounded_up(layer.condition) for layer in layers]),
    ]
    spectra = [layer.spectrum for layer in layers]
    if any(spectra):
        columns += [
            Column(f"exact\n{figure}", [number(getattr(s, figure, None)) for s in spectra])
            for figure in ("lower", "upper", "condition")
        ]
    flags = [", ".join(_flags(layer)) for layer in layers]
    return [*columns, Column("flags", flags, False)] if any(flags) else columns


def _side(layer: LayerReport) -> str:
    groups = f"{layer.groups}x" if layer.groups > 1 else ""
    return f"{layer.side.removesuffix('put')} {groups}{layer.rows}{'*' * layer.skips_pixels}"


def _stride(layer: LayerReport) -> str:
    stride, dilation = (
        "x".join(map(str, x if len(set(x)) > 1 else x[:1])) for x in (layer.stride, layer.dilation)
    )
    return (stride or "-") + f" d{dilation}" * (dilation not in ("", "1"))


def _flags(layer: LayerReport) -> Iterator[str]:
    if layer.inside:
        yield "inside"
    if layer.loses_dimensions:
        yield "reduces"
    if not layer.finite:
        yield "not finite"
    if layer.collapsed:
        yield f"collapsed {number(100 * layer.spectrum.lost)}%" if layer.spectrum else "collapsed"
    if layer.dead_rows:
        yield f"{layer.dead_rows} dead"


def _reasons(layers: Sequence[LayerReport]) -> dict[str, str]:
    """The footnote mark of each reason why a bound does not hold."""
    reasons = dict.fromkeys(layer.reason for layer in layers if layer.reason)
    return {reason: f" ({mark})" for mark, reason in enumerate(reasons, 1)}


def _notes(layers: Sequence[LayerReport]) -> Iterator[str]:
    marks = "".join(f"{mark} {reason}." for reason, mark in _reasons(layers).items())
    yield "grid: proved on a grid with no border. certified: proved of the layer as it runs."
    yield f"holds: which of the grid's bounds the layer keeps.{marks}"
    if any(step > 1 for layer in layers for step in layer.dilation):
        yield "d: the dilation."
    if any(layer.loses_dimensions for layer in layers):
        yield "reduces: it loses dimensions, so a lower bound holds only on the span of its rows."
    if any(layer.skips_pixels for layer in layers):
        yield "*: some pixels meet no tap; the grid's and the exact figures leave those out."
    if any(layer.spectrum for layer in layers):
        yield "exact: on a circular grid of the example's size; no guarantee for other borders."
    else:
        yield "Without exact spectra (--exact, or an example input) only dead rows flag collapse."
    if any(layer.collapsed for layer in layers):
        yield (
            f"collapsed: has eigenvalues below {number(NEGLIGIBLE)} of its largest, or of A. "
            "dead: rows of the Gram whose diagonal is that small."
        )
    yield (
        f"Total penalty {number(sum(layer.penalty for layer in layers))} "
        f"for {bounds_label(layers)}; "
        f"{sum(layer.collapsed for layer in layers)} of {len(layers)} layers flagged as collapsed."
    )
