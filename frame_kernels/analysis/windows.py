"""A layer at one size as a matrix C from pixels to windows. A transposed convolution is Cᵀ.

Both products gather the pixels into phases, and are then stride-1 convolutions with the bank. That
serves every padding, and suits the libraries better than a long stride on few channels.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from frame_kernels.analysis.borders import Axis
from frame_kernels.core import reference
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
        self.sources = self._sources().to(device)  # [*cell, phase]: a pixel, or an extra zero one

    def filters(self, weight: Tensor) -> Tensor:
        """``[filter, channel * phase, *taps]``, which both products take."""
        return self.bank._replace(rows_are_channels=False).gather(weight).flatten(0, 1)

    def forward(self, filters: Tensor, pixels: Tensor, /) -> Tensor:
        return self._convolve(self.gather(pixels, self.sources), filters, [0] * len(self.axes))

    def adjoint(self, filters: Tensor, windows: Tensor, /) -> Tensor:
        grouped = filters.unflatten(0, (self.bank.groups, -1)).transpose(1, 2).flatten(0, 1)
        phases = self._convolve(windows, grouped.flip(list(range(2, filters.ndim))), self.reaches)
        return self.scatter(phases, self.sources)

    def lagged(self, filters: Tensor) -> Tensor:
        """``z[group, i, j, lag]`` of the Gram on the bank's own side."""
        bank = filters.unflatten(0, (self.bank.groups, -1))
        return reference.gram(bank.transpose(1, 2) if self.bank.rows_are_channels else bank)

    def gram_from(self, z: Tensor) -> Callable[[Tensor], Tensor]:
        """That Gram as one convolution. It is the layer's if no axis wraps and the border keeps
        the lower bound.
        """
        kernel = (z if self.bank.rows_are_channels else z.flip(3)).flatten(0, 1)
        kernel = kernel.mT.contiguous().mT.unflatten(2, [2 * taps - 1 for taps in self.bank.taps])

        def gram(x: Tensor) -> Tensor:
            if not self.bank.rows_are_channels:
                return self._convolve(x, kernel, self.reaches)
            phases = self._convolve(self.gather(x, self.sources), kernel, self.reaches)
            return self.scatter(phases, self.sources)

        return gram

    def gather(self, pixels: Tensor, sources: Tensor) -> Tensor:
        """``[batch, channel * phase, *cell]``, channels last."""
        rows = F.pad(pixels, (0, 1))
        values = rows.gather(2, sources.flatten().expand(*rows.shape[:2], -1))
        return torch.unflatten(values, 2, sources.shape).movedim(1, -2).flatten(-2).movedim(-1, 1)

    def scatter(self, phases: Tensor, sources: Tensor) -> Tensor:
        """The adjoint of `gather`."""
        rows = torch.unflatten(phases, 1, (-1, sources.shape[-1])).movedim(2, -1).flatten(2)
        pixels = rows.new_zeros(*rows.shape[:2], self.pixel_count + 1)
        return pixels.scatter_add_(2, sources.flatten().expand_as(rows), rows)[..., :-1]

    def _convolve(self, x: Tensor, filters: Tensor, padding: Sequence[int]) -> Tensor:
        convolve, groups = _CONVOLUTIONS[len(self.axes) - 1], self.bank.groups
        if filters.requires_grad and torch.is_grad_enabled():
            # PyTorch's backward can fail on channels last in float64, where there is one channel.
            x, filters = (y.clone(memory_format=torch.contiguous_format) for y in (x, filters))
        elif len(self.axes) == 1:  # conv1d would undo the layout, and take up to twice the time
            x, filters = x.mT.contiguous()[:, None].movedim(-1, 1), filters[:, :, None]
            return F.conv2d(x, filters, None, 1, (0, *padding), (1, *self.steps), groups)[:, :, 0]
        return convolve(x, filters, None, 1, padding, self.steps, groups)

    def _sources(self) -> Tensor:
        count, tables = len(self.axes), []
        for index, (axis, reach) in enumerate(zip(self.axes, self.reaches, strict=True)):
            cells, phases = axis.windows + reach, self.bank.phases[index]
            padded = axis.padded_pixels(cells * axis.stride + phases * axis.dilation)
            own = torch.from_numpy(padded).as_strided((cells, phases), (axis.stride, axis.dilation))
            shape = [1] * 2 * count
            shape[index], shape[count + index] = cells, phases
            tables.append(own.reshape(shape))
        flat = tables[0]
        for index, (axis, own) in enumerate(zip(self.axes[1:], tables[1:], strict=True), 1):
            total = math.prod(earlier.pixels for earlier in self.axes[: index + 1])
            flat = torch.where(own < axis.pixels, flat * axis.pixels + own, total).clamp_(max=total)
        return flat.flatten(count).contiguous()
