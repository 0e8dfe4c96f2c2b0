"""The pseudo-inverse of a layer at one size, and the checks that its answer is no noise."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frame_kernels.analysis import solvers
from frame_kernels.analysis.borders import Axis
from frame_kernels.analysis.certificate import Effort, gershgorin, prove
from frame_kernels.analysis.running import RunningLayer
from frame_kernels.analysis.windows import Windows
from frame_kernels.core.job import Interval
from frame_kernels.core.precision import products_are_rounded

_NOISE = 0.1  # of the answer, in the direction that the layer shrinks most
_WELL_CONDITIONED = 8  # up to here float32 and a few iterations suffice
_EPSILON = torch.finfo(torch.float64).eps


class NotAFrameError(ValueError):
    """The layer loses a direction, so it has no dual frame."""

    __module__ = "frame_kernels"


class PseudoInverse:
    """For outputs of this `dtype`. It computes in its own `dtype`."""

    def __init__(
        self, running: RunningLayer, axes: list[Axis], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.running, self.label, self.device = running, running.layer.label, device
        bank, geometry = running.operator.bank, running.operator.geometry
        self.windows, self.transposed = Windows(bank, geometry, axes, device), geometry.transposed
        self.resolution, self.by_pixels = torch.finfo(dtype).eps, bank.rows_are_channels
        self.weight = running.layer.whole(running.layer.weight()).view(
            running.operator.weight.shape
        )
        self.refines = False
        self.inverse = self._inverse(dtype != torch.float64 and not products_are_rounded(device))
        least, most = self.inverse.extremes
        if not least > most * max(self.resolution**2, bank.rows * _EPSILON):
            raise NotAFrameError(
                f"{self.label} is not a frame at this size and precision: the eigenvalues of its "
                f"Gram run from about {least:.3g} to {most:.3g}, so part of its input is lost. "
                "certified_bounds says whether its weight or its border is the cause."
            )

    def _inverse(self, narrow: bool) -> solvers.Inverse:
        """By the fastest way that the layer allows."""
        operator, axes, bank = self.running.operator, self.windows.axes, self.windows.bank
        periodic, proved = self.running.borders.is_periodic(axes), Interval(0, 0)
        if self.running.guarantee([axes]).holds == "both" and bank.rows != bank.columns:
            shorter = bank.lags * bank.rows < 2 * bank.tap_count * bank.columns
            long = math.prod(axis.windows for axis in axes) > bank.rows / 2
            if narrow and shorter and long and not any(axis.wraps for axis in axes):
                z = self.windows.lagged(self._use(torch.float32))
                diagonal = z[..., bank.lags // 2].diagonal(dim1=1, dim2=2)
                discs = gershgorin(diagonal, z.abs().sum((2, 3)) - diagonal)
                if _is_well_conditioned(discs):
                    return self._iterative(self.windows.gram_from(z), discs)
            proved = prove(operator, Effort("gershgorin")).proved
            if not (periodic or _is_well_conditioned(proved)):
                proved = prove(operator, Effort()).proved
        easy = _is_well_conditioned(proved)
        filters = self._use(torch.float32 if easy and narrow else torch.float64)
        if periodic and not easy:
            direct = solvers.Periodic(operator, self.windows)
            least, most = extremes = direct.extremes()
            self.refines = 8 * _EPSILON * most > self.resolution * least
            return solvers.Inverse(direct.apply, extremes)
        gram = functools.partial(self.gram, filters)
        if proved.lower <= 0:
            proved = solvers.probe(gram, self._smaller_side().to(self.device))
        if proved.lower <= 0:
            raise NotAFrameError(
                f"{self.label} is not a frame at this size, or too ill-conditioned to invert: "
                f"{solvers.ITERATIONS} steps do not recover a random input from its output. "
                "project_ and a padding that keeps the lower bound make it one."
            )
        return self._iterative(gram, proved)

    def _use(self, dtype: torch.dtype) -> Tensor:
        """Sets the dtype to compute in, and returns the filters in it, detached."""
        self.dtype, self.filters = (
            dtype,
            self.windows.filters(self.weight.to(self.device).to(dtype)),
        )
        return self.filters.detach()

    def _iterative(self, gram: Callable[[Tensor], Tensor], extremes: Interval) -> solvers.Inverse:
        precision = max(self.resolution / 4, 64 * torch.finfo(self.dtype).eps)
        return solvers.iterative(gram, extremes, precision)

    def gram(self, filters: Tensor, x: Tensor) -> Tensor:
        if self.by_pixels:
            return self.windows.adjoint(filters, self.windows.forward(filters, x))
        return self.windows.forward(filters, self.windows.adjoint(filters, x))

    def apply(self, y: Tensor) -> Tensor:
        """``[batch, channel, *size]``, both."""
        there, back = self.windows.forward, self.windows.adjoint
        if self.transposed:
            there, back, y = back, there, y.flatten(2)

        def solve(y: Tensor) -> Any:
            if self.by_pixels != self.transposed:
                return _Solve.apply(self, self.filters, back(self.filters, y))
            return back(self.filters, _Solve.apply(self, self.filters, y))

        x: Tensor = solve(y)
        if self.refines:  # the Gram has the square of the layer's condition number
            x = x + solve(y - there(self.filters, x))
        return x if self.transposed else x.unflatten(2, [axis.pixels for axis in self.windows.axes])

    def check_noise(self, x: Tensor, y: Tensor) -> None:
        noise = self._rounding(y) / math.sqrt(self.inverse.extremes.lower)
        size = _root_mean_square(x) or 1.0  # an input may have been rounded away altogether
        if noise > _NOISE * size:
            raise NotAFrameError(
                f"{self.label} is not a frame at this precision: rounding its output to {y.dtype} "
                f"moves an answer of about {size:.2g} by up to {noise:.2g}. Its weight is "
                "too small beside its bias, or ill-conditioned; run it in a wider dtype."
            )

    def check_size(self, x: Tensor, y: Tensor) -> None:
        """A wrong size shows in windows at a border, which no input of that size can explain."""
        strided = [i for i, axis in enumerate(self.windows.axes) if axis.stride > 1 and axis.padded]
        if not strided:
            return
        misfit = (self.windows.forward(self.filters, x.flatten(2)) - y).abs()
        floor = min(0.01, math.sqrt(self.resolution)) * _root_mean_square(y)
        for index in strided:
            along = misfit.movedim(2 + index, 0).flatten(1).mean(1)
            middle = along[len(along) // 3 : len(along) - len(along) // 3].median()
            if along[[0, -1]].max() > 5 * middle + floor:
                raise ValueError(
                    f"output does not fit an input of size {tuple(x.shape[2:])} at the border of "
                    f"{self.label}; pass the real one as input_size."
                )

    def _rounding(self, y: Tensor) -> float:
        finfo = torch.finfo(y.dtype)
        return finfo.eps / 4 * max(_root_mean_square(y), finfo.smallest_normal)

    def _smaller_side(self) -> Tensor:
        """Chooses it by the counts at this size, and returns which of its entries take part."""
        bank, axes = self.windows.bank, self.windows.axes
        read = functools.reduce(np.logical_and.outer, [axis.read() for axis in axes]).ravel()
        # A window can lie wholly in the padding.
        ones = torch.ones(1, bank.groups * bank.channels, len(read), device=self.filters.device)
        taps = self.windows.filters(
            ones.new_ones(bank.groups * bank.filters, bank.channels, *bank.kernel)
        )
        windows = self.windows.forward(taps, ones) > 0.5
        self.by_pixels = bank.groups * bank.channels * read.sum() <= windows.sum().item()
        return torch.from_numpy(read).expand_as(ones) if self.by_pixels else windows


class _Solve(torch.autograd.Function):
    """Applies the inverse of the Gram that these filters have."""

    @staticmethod
    def forward(ctx: Any, dual: PseudoInverse, filters: Tensor, target: Tensor) -> Tensor:
        solution = dual.inverse.apply(target)
        ctx.dual = dual
        ctx.save_for_backward(filters, solution)
        return solution

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor | None, Tensor]:
        filters, solution = ctx.saved_tensors
        by_target, by_filters = _Solve.apply(ctx.dual, filters, upstream), None
        if ctx.needs_input_grad[1]:
            pull: Callable[[Tensor], tuple[Tensor]]
            _, pull, *_ = torch.func.vjp(lambda f: ctx.dual.gram(f, solution), filters)
            (by_filters,) = pull(-by_target)
        return None, by_filters, by_target


def _is_well_conditioned(extremes: tuple[float, float]) -> bool:
    least, most = extremes
    return 1e-20 < most < min(1e20, _WELL_CONDITIONED * least)


def _root_mean_square(x: Tensor) -> float:
    norm: float = torch.linalg.vector_norm(x, dtype=torch.float64).item()
    return norm / math.sqrt(x.numel())
