"""A report as a picture."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from frame_kernels.report.figures import NEGLIGIBLE, LayerReport
from frame_kernels.report.verdict import bounds_label, display_name

_INCHES_PER_LAYER = 0.17
_BLUE, _GREY, _GREEN, _RED = "#1f5fa8", "#d4d4d4", "#3a9d5d", "#c0392b"


def plot_spectra(layers: Sequence[LayerReport]) -> Figure:
    """Needs no display, and leaves pyplot's state alone."""
    exact = {i: layer.spectrum for i, layer in enumerate(layers) if layer.spectrum}
    if not exact:
        raise ValueError("the report has no exact spectra; give frame_report an example input.")
    finite = {i: layer for i, layer in enumerate(layers) if layer.finite}
    a, b = np.transpose([layer.bounds for layer in layers])
    # A = 0 has no place on the axis, so the layer's own size stands in for it.
    lowest = min(x.bounds.lower or x.upper or x.bounds.upper for x in finite.values())
    floor = max(min(lowest, *(s.lower for s in exact.values())), NEGLIGIBLE * lowest) / 2
    ceiling = 2 * max(*b, *(layer.upper for layer in finite.values()))
    # Zero has no place on a logarithmic axis, so whatever is below the floor is drawn at it.
    lower, upper = np.maximum([(x.lower, x.upper) for x in finite.values()], floor).T
    least, low, median, high, most = np.maximum(
        [(s.lower, s.percentile_5, s.median, s.percentile_95, s.upper) for s in exact.values()],
        floor,
    ).T

    size = (max(8, 1 + _INCHES_PER_LAYER * len(layers)), 5)
    figure = Figure(size, dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.set(yscale="log", ylim=(floor, ceiling), xlim=(-0.5, len(layers) - 0.5))
    edges = np.arange(len(layers) + 1) - 0.5
    a = np.maximum(a, floor)
    band = axes.stairs(b, edges, baseline=a, fill=True, zorder=1.5, label=bounds_label(layers))
    band.set(facecolor=(_GREEN, 0.35), edgecolor=_GREEN, linewidth=1)
    axes.bar(list(finite), upper - lower, 0.7, lower, color=_GREY, label="proved interval")
    at = list(exact)
    axes.vlines(at, least, most, color=_BLUE, linewidth=1, label="exact spectrum")
    axes.vlines(at, low, high, color=_BLUE, linewidth=4, label="5th to 95th percentile")
    axes.plot(at, median, "o", color=_BLUE, markerfacecolor="white", markersize=4, label="median")
    if collapsed := [i for i, layer in enumerate(layers) if layer.collapsed]:
        marks = np.full(len(collapsed), floor)
        axes.plot(collapsed, marks, "v", color=_RED, clip_on=False, zorder=3, label="collapsed")
    names = [display_name(layer) for layer in layers]
    axes.set_xticks(range(len(layers)), names, rotation=90, fontsize=7, parse_math=False)
    axes.set_ylabel("eigenvalues of the Gram matrix")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=6, frameon=False, fontsize=8)
    return figure
