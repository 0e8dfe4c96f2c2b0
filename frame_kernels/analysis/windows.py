"""A layer at one size as a matrix C from pixels to windows. A transposed convolution is Cᵀ.

Both products gather the pixels into phases, and are then stride-1 convolutions with the bank. That
serves every padding, and is several times as fast as PyTorch's strided transposed convolution.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from frame_kernels.analysis.borders import Axis
from frame_kernels.core.geometry import Bank, Geometry, tap_steps

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)


class Windows:
    """Pixels are ``[batch, channel, flat pixel]``, and windows ``[batch, filter, *window]``."""

    def __init__(
        self, bank: Bank, geometry: Geometry, axes: Sequence[Axis], device: torch.device
    ) -> None:
        self.bank, self.axes, self.steps = bank, axes, tap_steps(geometry)
        self.pixel_count = math.prod(axis.pixels for axis in axes)
        self.reaches = [(taps - 1) * step for taps, step in zip(bank.taps, self.steps, strict=True)]
        flat, outside = np.zeros(1, np.int64), np.zeros(1, bool)
        for axis, phases, reach in zip(axes, bank.phases, self.reaches, strict=True):
            cells = np.arange(axis.windows + reach) * axis.stride
            own = axis.sources(np.arange(phases)[:, None] * axis.dilation + cells)
            flat = _joined(np.add.outer(flat * axis.pixels, own))
            outside = _joined(np.logical_or.outer(outside, own == axis.pixels))
        # [phase, *cell]: each one's pixel, or an extra pixel that is zero.
        self.sources = torch.from_numpy(np.where(outside, self.pixel_count, flat)).to(device)

    def filters(self, weight: Tensor) -> Tensor:
        """``[filter, channel * phase, *taps]``, which both products take."""
        return self.bank._replace(rows_are_channels=False).gather(weight).flatten(0, 1)

    def forward(self, filters: Tensor, pixels: Tensor) -> Tensor:
        return self._convolve(self.gather(pixels, self.sources), filters, 0)

    def adjoint(self, filters: Tensor, windows: Tensor) -> Tensor:
        grouped = filters.unflatten(0, (self.bank.groups, -1)).transpose(1, 2).flatten(0, 1)
        phases = self._convolve(windows, grouped.flip(list(range(2, filters.ndim))), self.reaches)
        return self.scatter(phases, self.sources)

    def gather(self, pixels: Tensor, sources: Tensor) -> Tensor:
        """``[batch, channel * phase, *cell]``."""
        rows = F.pad(pixels, (0, 1))
        values = rows.gather(2, sources.flatten().expand(*rows.shape[:2], -1))
        return values.view(len(pixels), -1, *sources.shape[1:])

    def scatter(self, phases: Tensor, sources: Tensor) -> Tensor:
        """The adjoint of `gather`."""
        rows = phases.reshape(len(phases), -1, sources.numel())
        pixels = rows.new_zeros(*rows.shape[:2], self.pixel_count + 1)
        return pixels.scatter_add_(2, sources.flatten().expand_as(rows), rows)[..., :-1]

    def _convolve(self, x: Tensor, filters: Tensor, padding: int | list[int]) -> Tensor:
        convolve = _CONVOLUTIONS[len(self.axes) - 1]
        return convolve(x, filters, None, 1, padding, self.steps, self.bank.groups)


def _joined(outer: np.ndarray) -> np.ndarray:
    """From ``[phase, *cell, new phase, new cell]`` to ``[phase * new phase, *cell, new cell]``."""
    moved = np.moveaxis(outer, -2, 1)
    return moved.reshape(-1, *moved.shape[2:])
