"""How near each layer of a model is to a frame."""

import dataclasses
import json
import math
import os
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from frame_kernels.analysis.certificate import TOLERANCE, Effort, Method
from frame_kernels.analysis.network import lipschitz_bound
from frame_kernels.core.job import DEFAULT_BOUNDS, BackendName
from frame_kernels.core.progress import tracked
from frame_kernels.model.example import convolution_calls
from frame_kernels.model.selection import GivenBounds, Selection
from frame_kernels.regularizers.frame import FrameRegularizer
from frame_kernels.report.figures import LayerReport
from frame_kernels.report.layers import layer_report
from frame_kernels.report.verdict import verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import Console, ConsoleOptions, RenderResult


@dataclasses.dataclass(frozen=True)
class FrameReport:
    """Prints as a table, in a terminal and in a notebook."""

    backends: tuple[str, ...]
    layers: tuple[LayerReport, ...]
    seconds: float | None = None  # of the penalty and its gradient, where the command timed them
    lipschitz: float | None = None  # of the whole network
    no_lipschitz: str = ""  # why there is none

    @property
    def verdict(self) -> str:
        """What is proved, the worst layers, the network's bound, and what to do next."""
        return "\n".join(verdict(self.layers, self.lipschitz, self.no_lipschitz))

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
        """Each layer's exact spectrum against its proved interval and the bounds."""
        from frame_kernels.report.plot import plot_spectra

        figure = plot_spectra(self.layers)
        if path is not None:
            figure.savefig(path)
        return figure

    def __rich_console__(self, console: "Console", options: "ConsoleOptions") -> "RenderResult":
        from frame_kernels.report.table import renderables

        return renderables(self.verdict, self.layers, options.max_width, self._last_note())

    def __repr__(self) -> str:
        from frame_kernels.report.table import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from frame_kernels.report.table import as_html

        return as_html(self.verdict, self.layers, self._last_note())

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
    method: Method = "tight",
    spectra: bool = True,
    progress: bool = True,
) -> FrameReport:
    """What is proved of each layer and of the network, beside each layer's penalty.

    Args:
        model: its layers are chosen as in `FrameRegularizer`. It is left as it was.
        example_input: a tensor, a tuple of arguments or a dict of keyword arguments. With one, a
            forward pass in eval mode gives each layer's size, and the network's bound is added.
        bounds: (A, B) for the penalty, or a dict of them as in `FrameRegularizer`.
        layers: which layers to cover, by name pattern, type or predicate.
        exclude: which of those to leave out.
        backend: the one that computes the penalty.
        method: "gershgorin" gives wide intervals and no bound on the network, cheaply.
        spectra: whether an example input also adds each layer's exact spectrum.
        progress: whether to show a progress bar in a terminal or a notebook.
    """
    regularizer = FrameRegularizer(
        model, bounds, weighting="sum", layers=layers, exclude=exclude, backend=backend
    )
    covered, effort = regularizer._sites, Effort(method).checked()
    with torch.no_grad():
        penalties, backends = regularizer.per_layer().tolist(), regularizer.backends
    calls = {} if example_input is None else convolution_calls(model, example_input)
    exact = spectra and example_input is not None
    steps = tracked(covered, "Analysing layers", progress)
    reports = [
        layer_report(layer, penalty, spec.bounds, calls.get(layer.module, []), effort, exact)
        for layer, penalty, spec in zip(steps, penalties, regularizer._job.specs, strict=True)
    ]
    lipschitz, obstacle = None, ""
    if len(covered) == 1 and covered[0].module is model and reports[0].lipschitz is not None:
        lipschitz = reports[0].lipschitz
    elif example_input is None:
        obstacle = "that needs an example input."
    elif method != "tight" or (layers, exclude) != ("*", ()):
        obstacle = "this report leaves it out; call fk.lipschitz_bound."
    else:
        try:
            lipschitz = lipschitz_bound(model, example_input, tolerance=TOLERANCE).value
        except ValueError as error:
            obstacle = str(error)
    return FrameReport(tuple(dict.fromkeys(backends)), tuple(reports), None, lipschitz, obstacle)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(entry) for key, entry in value.items()}
    if isinstance(value, tuple):
        return [_strict(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
