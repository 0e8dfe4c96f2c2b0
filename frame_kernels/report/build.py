"""How near each layer of a model is to a frame."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from frame_kernels.analysis.borders import Guarantee, Holds, guarantee, skips_pixels
from frame_kernels.analysis.bounds import gershgorin, row_sums
from frame_kernels.analysis.spectrum import Operator
from frame_kernels.core.geometry import grid_of
from frame_kernels.core.job import DEFAULT_BOUNDS, BackendName, Bounds
from frame_kernels.model.selection import Selection, Site, find_sites
from frame_kernels.regularizers.frame import FrameRegularizer, GivenBounds, absolute_bounds

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import Console, ConsoleOptions, RenderResult

NEGLIGIBLE = 1e-6
"""An eigenvalue or a diagonal entry is lost below this share of the layer's largest, or of A."""


@dataclasses.dataclass(frozen=True)
class Spectrum:
    """The exact eigenvalues of a layer's Gram on one circular grid, and on that grid alone."""

    grid: tuple[int, ...] | None  # cells per axis; None where the size makes no difference
    lower: float
    percentile_5: float
    median: float
    percentile_95: float
    upper: float
    condition: float
    lost: float  # the share that is negligible


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """One layer. `lipschitz` and `condition` are None unless they are proved."""

    name: str
    shape: tuple[int, ...]
    side: Literal["input", "output"]
    groups: int
    rows: int  # of one group's Gram
    bounds: Bounds
    penalty: float
    lower: float  # Gershgorin's
    upper: float
    holds: Holds
    reason: str  # what happens at the borders, unless that is as on a circular grid
    skips_pixels: bool  # its stride passes over some, and every figure leaves those out
    lipschitz: float | None
    condition: float | None
    finite: bool
    dead_rows: int
    collapsed: bool
    spectrum: Spectrum | None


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

        figure = plot_spectra(self)
        if path is not None:
            figure.savefig(path)
        return figure

    def __rich_console__(self, console: "Console", options: "ConsoleOptions") -> "RenderResult":
        from frame_kernels.report.table import renderables

        return renderables(self, options.max_width)

    def __repr__(self) -> str:
        from frame_kernels.report.table import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from frame_kernels.report.table import as_html

        return as_html(self)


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

    sites = find_sites(model, layers, exclude)
    regularizer = FrameRegularizer(
        model, bounds, weighting="sum", layers=layers, exclude=exclude, backend=backend
    )
    exact = example_input is not None
    with torch.no_grad():
        penalties, backends = regularizer.per_layer().tolist(), regularizer.backends
        sizes = _input_sizes(model, example_input) if exact else {}
    console = Console(stderr=True)
    hidden = not (progress and (console.is_terminal or console.is_jupyter))
    steps = track(sites, "Analysing layers", console=console, transient=True, disable=hidden)
    reports = [
        _layer_report(site, penalty, own, sizes.get(site.module, []), exact)
        for site, penalty, own in zip(steps, penalties, absolute_bounds(sites, bounds), strict=True)
    ]
    return FrameReport(tuple(dict.fromkeys(backends)), tuple(reports))


def _input_sizes(model: nn.Module, example: Any) -> dict[nn.Module, list[tuple[int, ...]]]:
    """The spatial size of every input that each convolution gets in one forward pass."""
    sizes: dict[nn.Module, list[tuple[int, ...]]] = {}

    def record(module: _ConvNd, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        if isinstance(x, Tensor):
            sizes.setdefault(module, []).append(tuple(x.shape[-len(module.kernel_size) :]))

    modes = {module: module.training for module in model.modules()}
    hooks = [
        module.register_forward_pre_hook(record, with_kwargs=True)
        for module in modes
        if isinstance(module, _ConvNd)
    ]
    try:
        for module in modes:  # not eval(), whose overrides can merge or freeze weights
            module.training = False
        if isinstance(example, Mapping):
            model(**example)
        else:
            model(*example if isinstance(example, tuple) else [example])
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    return sizes


def _layer_report(
    site: Site, penalty: float, bounds: Bounds, sizes: Sequence[tuple[int, ...]], exact: bool
) -> LayerReport:
    operator = Operator.of(site)
    bank = operator.bank
    diagonal, radius = row_sums(operator)
    lower, upper = gershgorin(diagonal, radius)
    finite = math.isfinite(upper)
    holds, reason = (
        guarantee(site, bank, sizes) if finite else Guarantee("neither", "a non-finite weight")
    )
    dead_rows = _count_negligible(diagonal, bounds) if finite else 0
    spectrum = None
    if exact and finite and (sizes or bank.tap_count == 1):
        spectrum = _spectrum(operator, max(sizes, key=math.prod, default=()), bounds)
    return LayerReport(
        name=site.name,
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
        skips_pixels=skips_pixels(site, bank, sizes),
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
