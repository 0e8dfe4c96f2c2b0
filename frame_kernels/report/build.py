"""How near each layer of a model is to a frame."""

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from frame_kernels.analysis.borders import Guarantee, guarantee, skips_pixels
from frame_kernels.analysis.bounds import gershgorin, row_sums
from frame_kernels.analysis.spectrum import Operator
from frame_kernels.core.geometry import grid_of
from frame_kernels.core.job import DEFAULT_BOUNDS, BackendName, Bounds
from frame_kernels.model.example import input_sizes
from frame_kernels.model.layer import Layer
from frame_kernels.model.selection import GivenBounds, Selection
from frame_kernels.regularizers.frame import FrameRegularizer
from frame_kernels.report.figures import NEGLIGIBLE, LayerReport, Spectrum

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import Console, ConsoleOptions, RenderResult


@dataclasses.dataclass(frozen=True)
class FrameReport:
    """Prints as a table, in a terminal and in a notebook."""

    backends: tuple[str, ...]
    layers: tuple[LayerReport, ...]
    seconds: float | None = None  # of the penalty and its gradient, where the command timed them

    def to_json(self) -> str:
        """Every field, as strict JSON: a number that is not finite becomes null."""
        return json.dumps(_strict(dataclasses.asdict(self)), indent=2, allow_nan=False)

    def scalars(self, prefix: str = "frame") -> dict[str, float]:
        """``{"frame/<figure>/<layer>": value}`` for loggers, without the figures that are None."""
        figures = ("penalty", "lower", "upper", "lipschitz", "condition", "dead_rows", "collapsed")
        scalars = {}
        for layer in self.layers:
            values = {figure: getattr(layer, figure) for figure in figures}
            if layer.spectrum:
                exact = ("lower", "median", "upper", "condition", "lost")
                values |= {f"exact_{figure}": getattr(layer.spectrum, figure) for figure in exact}
            for figure, value in values.items():
                if value is not None:
                    scalars["/".join(filter(None, [prefix, figure, layer.name]))] = float(value)
        return scalars

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Each layer's exact spectrum against its Gershgorin interval and the bounds."""
        from frame_kernels.report.plot import plot_spectra

        figure = plot_spectra(self.layers)
        if path is not None:
            figure.savefig(path)
        return figure

    def __rich_console__(self, console: "Console", options: "ConsoleOptions") -> "RenderResult":
        from frame_kernels.report.table import renderables

        return renderables(self.layers, options.max_width, self._last_note())

    def __repr__(self) -> str:
        from frame_kernels.report.table import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from frame_kernels.report.table import as_html

        return as_html(self.layers, self._last_note())

    def _last_note(self) -> str:
        time = f", {1e3 * self.seconds:.1f} ms for the penalty and gradient" if self.seconds else ""
        return f"Back end: {', '.join(self.backends)}{time}."


def frame_report(
    model: nn.Module,
    example_input: Any = None,
    *,
    bounds: GivenBounds = DEFAULT_BOUNDS,
    layers: Selection = "*",
    exclude: Selection = (),
    backend: BackendName = "auto",
    progress: bool = True,
) -> FrameReport:
    """Each layer's penalty, its Gershgorin interval, and what that proves.

    Args:
        model: its layers are chosen as in `FrameRegularizer`. It is left as it was.
        example_input: a tensor, a tuple of arguments or a dict of keyword arguments. With one, a
            forward pass in eval mode gives each layer's grid, and exact spectra are added.
        bounds: (A, B) for the penalty, or a dict of them as in `FrameRegularizer`.
        layers: which layers to cover, by name pattern, type or predicate.
        exclude: which of those to leave out.
        backend: the one that computes the penalty.
        progress: whether to show a progress bar in a terminal or a notebook.
    """
    from rich.console import Console
    from rich.progress import track

    regularizer = FrameRegularizer(
        model, bounds, weighting="sum", layers=layers, exclude=exclude, backend=backend
    )
    covered, exact = regularizer._sites, example_input is not None
    with torch.no_grad():
        penalties, backends = regularizer.per_layer().tolist(), regularizer.backends
        sizes = input_sizes(model, example_input) if exact else {}
    console = Console(stderr=True)
    hidden = not (progress and (console.is_terminal or console.is_jupyter))
    steps = track(covered, "Analysing layers", console=console, transient=True, disable=hidden)
    reports = [
        _layer_report(layer, penalty, spec.bounds, sizes.get(layer.module, []), exact)
        for layer, penalty, spec in zip(steps, penalties, regularizer._job.specs, strict=True)
    ]
    return FrameReport(tuple(dict.fromkeys(backends)), tuple(reports))


def _layer_report(
    layer: Layer, penalty: float, bounds: Bounds, sizes: Sequence[tuple[int, ...]], exact: bool
) -> LayerReport:
    operator = Operator.of(layer)
    bank = operator.bank
    diagonal, radius = row_sums(operator)
    lower, upper = gershgorin(diagonal, radius)
    finite = math.isfinite(upper)
    holds, reason = (
        guarantee(layer, bank, sizes) if finite else Guarantee("neither", "a non-finite weight")
    )
    dead_rows = _count_negligible(diagonal, bounds) if finite else 0
    spectrum = None
    if exact and finite and (sizes or bank.tap_count == 1):
        spectrum = _spectrum(operator, max(sizes, key=math.prod, default=()), bounds)
    return LayerReport(
        name=layer.name,
        shape=tuple(operator.weight.shape),
        side=bank.side,
        groups=bank.groups,
        rows=bank.rows,
        bounds=bounds,
        penalty=penalty,
        lower=lower,
        upper=upper,
        holds=holds,
        reason=reason,
        skips_pixels=skips_pixels(layer, bank, sizes),
        lipschitz=math.sqrt(upper) if holds != "neither" else None,
        condition=upper / lower if holds == "both" and lower > 0 else None,
        finite=finite,
        dead_rows=dead_rows,
        # The diagonal lies within the spectrum, so a dead row proves a lost eigenvalue.
        collapsed=bool(dead_rows or (spectrum and spectrum.lost)),
        spectrum=spectrum,
    )


def _spectrum(operator: Operator, size: tuple[int, ...], bounds: Bounds) -> Spectrum:
    grid = grid_of(size, operator.geometry) if operator.bank.tap_count > 1 else None
    values = torch.cat(list(operator.eigenvalues(grid or ())))
    lower, low, median, high, upper = np.percentile(
        values.numpy(), [0, 5, 50, 95, 100], method="inverted_cdf"
    ).tolist()
    # An eigenvalue within the solver's rounding of zero gives no meaningful ratio.
    singular = lower <= upper * operator.bank.rows * torch.finfo(values.dtype).eps
    condition = math.inf if singular else upper / lower
    lost = _count_negligible(values, bounds) / len(values)
    return Spectrum(grid, lower, low, median, high, upper, condition, lost)


def _count_negligible(values: Tensor, bounds: Bounds) -> int:
    largest = max(values.max().item(), bounds.lower)
    return int((values < NEGLIGIBLE * largest).sum()) if largest else values.numel()


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(entry) for key, entry in value.items()}
    if isinstance(value, tuple):
        return [_strict(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
