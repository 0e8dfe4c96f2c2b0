"""The canonical dual frame: from a layer's output back to its input."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from frame_kernels.analysis import solvers
from frame_kernels.analysis.borders import Axis, Borders
from frame_kernels.analysis.certificate import Effort, prove
from frame_kernels.analysis.running import RunningLayer, Size, read_layer
from frame_kernels.analysis.spectrum import Operator
from frame_kernels.analysis.windows import Windows
from frame_kernels.core.geometry import bank_of, spans
from frame_kernels.core.modules import Padding
from frame_kernels.core.precision import products_are_rounded

_NOISE = 0.1  # of the answer, in the direction that the layer shrinks most
_WELL_CONDITIONED = 8  # up to here float32 and a few iterations suffice
_EPSILON = torch.finfo(torch.float64).eps


class NotAFrameError(ValueError):
    """The layer loses a direction, so it has no dual frame."""


def reconstruct(layer: nn.Module, output: Tensor, input_size: Size | None = None) -> Tensor:
    """The input that gave ``output = layer(input)``, by the canonical dual frame (TᵀT)⁻¹Tᵀ.

    For a layer that reduces dimension it is the input's projection on the span of the rows.
    Inputs that the kernel never reads come back as zero. The result has the dtype of `output`.
    If `output` requires a gradient, the result is differentiable in it and in the layer.

    Args:
        layer: a Linear, ConvNd or ConvTransposeNd layer, with any padding.
        output: as the layer returns it, bias included.
        input_size: without batch and channels. Several sizes give a strided convolution the same
            output size, and by default the multiple of the stride is taken.

    Raises:
        NotAFrameError: part of the input is lost, if only in the rounding of `output`.
    """
    if not isinstance(output, Tensor) or not output.is_floating_point():
        kind = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise TypeError(f"output must be a floating-point tensor, not {kind}.")
    running = read_layer(layer)
    running.vouched([], "Copy its weight into a plain layer, if that computes the same.")
    device = torch.device("cpu") if output.is_mps else output.device  # which has no float64
    batch, y = _batched(running, output.to(device))
    if not running.operator.bank.kernel:
        running, input_size = _as_convolution(running), None
    axes = _axes(running, y.shape[2:], input_size)
    tracked = torch.is_grad_enabled() and output.requires_grad
    with torch.autocast(device.type, enabled=False), torch.set_grad_enabled(tracked):
        dual = _Dual(running, axes, output.dtype, device)
        signal = y.to(dual.dtype)
        if layer.bias is not None:
            signal = signal - layer.bias.to(signal).view(-1, *[1] * len(axes))  # type: ignore[operator]
        x = dual.apply(signal)
        with torch.no_grad():
            dual.check_noise(x, y)
            if input_size is None and not running.layer.geometry.transposed:
                dual.check_size(x, signal)
    if running.layer.geometry.stride:
        return x.reshape(*batch, *x.shape[1:]).to(output)
    return x[0].T.reshape(*batch, -1).to(output)


class _Dual:
    """The pseudo-inverse of a layer at one size."""

    def __init__(
        self, running: RunningLayer, axes: list[Axis], dtype: torch.dtype, device: torch.device
    ) -> None:
        operator, self.label = running.operator, running.layer.label
        bank, self.transposed = operator.bank, operator.geometry.transposed
        self.windows = Windows(bank, operator.geometry, axes, device)
        self.resolution, self.dtype = torch.finfo(dtype).eps, torch.float64
        self.by_pixels, self.refines = bank.rows_are_channels, False
        extremes = None
        if running.guarantee([axes]).holds == "both" and bank.rows != bank.columns:
            extremes = prove(operator, Effort("gershgorin")).proved
        periodic = running.borders.is_periodic(axes)
        if extremes and not periodic and not _is_well_conditioned(extremes):
            extremes = prove(operator, Effort()).proved
        easy = extremes is not None and _is_well_conditioned(extremes)
        if easy and dtype != torch.float64 and not products_are_rounded(device):
            self.dtype = torch.float32
        weight = running.layer.whole(running.layer.weight()).view(operator.weight.shape)
        self.filters = self.windows.filters(weight.to(device).to(self.dtype))
        gram = functools.partial(self.gram, self.filters.detach())
        if periodic and not easy:
            direct = solvers.Periodic(operator, self.windows)
            self.inverse = solvers.Inverse(direct.apply, direct.extremes())
            least, most = self.inverse.extremes
            self.refines = 8 * _EPSILON * most > self.resolution * least
        else:
            if not (extremes and extremes.lower > 0):
                extremes = solvers.probe(gram, self._smaller_side().to(device))
            precision = max(self.resolution / 4, 8 * torch.finfo(self.dtype).eps)
            self.inverse = solvers.iterative(gram, extremes, min(precision, 1e-4))
        least, most = self.inverse.extremes
        if not least > most * max(self.resolution**2, bank.rows * _EPSILON):
            raise NotAFrameError(
                f"{self.label} is not a frame at this size and precision: the eigenvalues of its "
                f"Gram run from about {least:.3g} to {most:.3g}, so part of its input is lost. "
                "certified_bounds says whether its weight or its border is the cause."
            )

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
    def forward(ctx: Any, dual: _Dual, filters: Tensor, target: Tensor) -> Tensor:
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


def _batched(running: RunningLayer, output: Tensor) -> tuple[torch.Size, Tensor]:
    """The batch's shape, and ``[batch, channel, *size]``. A Linear's samples become its pixels."""
    bank, axes = running.operator.bank, len(running.operator.bank.kernel)
    channels = bank.groups * (bank.channels if running.layer.geometry.transposed else bank.filters)
    fits = output.ndim - axes in (1, 2) if axes else output.ndim >= 1
    if not fits or output.shape[-axes - 1] != channels or not output.numel():
        raise ValueError(
            f"output has shape {tuple(output.shape)}, but {running.layer.label} returns {channels} "
            f"channels followed by {axes} spatial axes; pass what the layer returned."
        )
    y = output.reshape(-1, *output.shape[-axes - 1 :])
    return output.shape[: -axes - 1], y if axes else y.T[None]


def _as_convolution(running: RunningLayer) -> RunningLayer:
    weight = running.operator.weight[..., None]
    geometry = running.layer.geometry._replace(stride=(1,), dilation=(1,))
    bank = bank_of(weight.shape, geometry)
    borders = Borders(bank, geometry, Padding.zeros(0, [0]))
    return running._replace(operator=Operator(weight, geometry, bank), borders=borders)


def _axes(running: RunningLayer, size: Sequence[int], input_size: Size | None) -> list[Axis]:
    """Of the run that gives an output of this `size`."""
    bank, geometry, padding = running.borders
    label, lengths = running.layer.label, []
    for index, (length, stride, span) in enumerate(
        zip(size, geometry.stride, spans(bank, geometry), strict=True)
    ):
        unpadded = span + 1 - sum(padding.amounts[index])
        if geometry.transposed:
            lengths.append((length - unpadded - padding.extra[index]) // stride + 1)
        else:
            least = max(1, (length - 1) * stride + unpadded)
            lengths.append(-(-least // stride) * stride)
    if min(lengths) < 1:
        raise ValueError(
            f"output of size {tuple(size)} is smaller than the kernel of {label}; "
            "pass what the layer returned."
        )
    axes = running.axes(lengths if input_size is None else input_size)
    given = tuple(axis.pixels if geometry.transposed else axis.windows for axis in axes)
    if geometry.transposed:  # `output_size` can have chosen another output padding
        slack = [
            (n - axis.pixels + extra)
            for n, axis, extra in zip(size, axes, padding.extra, strict=True)
        ]
        if all(
            0 <= extra < max(axis.stride, axis.dilation)
            for extra, axis in zip(slack, axes, strict=True)
        ):
            return [axis._replace(pixels=n) for axis, n in zip(axes, size, strict=True)]
    elif given == tuple(size):
        return axes
    raise ValueError(
        f"{label} turns an input of size {input_size or tuple(lengths)} into {given}, but output "
        f"has size {tuple(size)}; pass the real input_size."
    )
