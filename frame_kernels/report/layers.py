"""Computes one layer's figures."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from frame_kernels.analysis.bounds import as_it_runs
from frame_kernels.analysis.certificate import Effort, gershgorin, prove, row_sums
from frame_kernels.analysis.running import RunningLayer
from frame_kernels.analysis.spectrum import Operator
from frame_kernels.core.geometry import Bank, grid_of
from frame_kernels.core.job import Bounds
from frame_kernels.model.example import Call
from frame_kernels.model.layer import Layer
from frame_kernels.report.figures import NEGLIGIBLE, SQUARE_SHARE, LayerReport, Spectrum


def layer_report(
    layer: Layer, penalty: float, bounds: Bounds, calls: Sequence[Call], effort: Effort, exact: bool
) -> LayerReport:
    running = RunningLayer.of(layer)
    operator, borders, bank = running.operator, running.borders, running.operator.bank
    runs = [borders.axes(*call) for call in dict.fromkeys(calls)]
    # A layer that pads in its own forward can run on a size that its geometry does not allow.
    known = [axes for axes in runs if axes] if not running.doubt else []
    found, finite = running.guarantee(known), operator.is_finite()
    diagonal, radius = row_sums(operator)
    interval, tight, dead_rows, spectrum = gershgorin(diagonal, radius), False, 0, None
    if finite:
        interval, _, tight = prove(operator, effort, goal=bounds)
        dead_rows = _count_negligible(diagonal, bounds)
    if exact and finite and (calls or bank.tap_count == 1):
        size = max((call.input for call in calls), key=math.prod, default=())
        spectrum = _spectrum(operator, size, bounds)
    least, most = as_it_runs(interval, found)
    return LayerReport(
        name=layer.name,
        shape=tuple(operator.weight.shape),
        side=bank.side,
        groups=bank.groups,
        rows=bank.rows,
        bounds=bounds,
        penalty=penalty,
        lower=interval.lower,
        upper=interval.upper,
        holds=found.holds,
        reason=found.reason,
        skips_pixels=borders.skips_pixels(known),
        lipschitz=None if found.copies is None else math.sqrt(most),
        condition=most / least if least > 0 else None,
        finite=finite,
        dead_rows=dead_rows,
        # The diagonal lies within the spectrum, so a dead row proves a lost eigenvalue.
        collapsed=bool(dead_rows or (spectrum and _has_collapsed(bank, spectrum))),
        spectrum=spectrum,
        inside=bounds.lower <= least and most <= bounds.upper,
        tight=tight,
        gershgorin=gershgorin(diagonal, radius),
        loses_dimensions=borders.loses_dimensions(known),
        stride=layer.geometry.stride,
        dilation=layer.geometry.dilation,
    )


def _has_collapsed(bank: Bank, spectrum: Spectrum) -> bool:
    return spectrum.lost > (SQUARE_SHARE if bank.rows == bank.columns else 0)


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
