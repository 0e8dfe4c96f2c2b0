"""The Gram matrix of a bank and its adjoint, in PyTorch operations without autograd.

``z[i, j, -lag] = z[j, i, lag]``, so each class gives only lag 0 and the lags after it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from frame_kernels.backends.transforms import partners, point_count, transform
from frame_kernels.core.precision import in_pieces, products_are_rounded
from frame_kernels.core.products import gram, product

_CACHED_ENTRIES = 1 << 15
_REUSED_ENTRIES = 1 << 22  # up to here, malloc reuses memory
_SHORT_TRANSFORM = 100  # entries of its matrix
_FFT_ENTRIES = 1 << 20
_SERIES_INNERMOST = (0, 1, 2, 3)
_MOST_POINTS = 200  # up to here, transforms are faster as matrices than as FFTs
_ROUND_COMPLEX = ("cuda",)  # devices on which the settings reach complex products
_FAST_FLOAT64 = ("cpu",)
_FEW_ROWS = 4  # up to here, products are faster with the frequencies innermost


class Scratch:
    """Arrays that one layer after another reuses, since fresh memory is slow on the CPU."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self._none = torch.empty(0, dtype=dtype, device=device)
        self._arrays: dict[str, Tensor] = {}

    def take(self, name: str, *shape: int) -> Tensor:
        size = math.prod(shape)
        if self._arrays.get(name, self._none).numel() < size:
            self._arrays[name] = self._none.new_empty(size)
        return self._arrays[name][:size].view(shape)


class Correlation(Protocol):
    def gram(self) -> Tensor:
        """``z[lag, group, i, j]``, for lag 0 and after."""

    def adjoint(self, factors: Tensor) -> Tensor:
        """The sum over j and all lags of ``factors[lag, g, i, j] * bank[g, j, :, t + lag]``.

        `factors` has the lags of `gram`, and may be overwritten.
        """


def correlation(bank: Tensor, scratch: Scratch) -> Correlation:
    """For a bank ``[groups, rows, columns, *taps]``."""
    if max(bank.shape[3:], default=1) == 1:
        return OneTap(bank)
    return Fourier(bank) if takes_fft(bank.shape[3:]) else Pointwise(bank, scratch)


def takes_fft(taps: Sequence[int]) -> bool:
    return point_count(*taps) > _MOST_POINTS


class OneTap:
    def __init__(self, bank: Tensor) -> None:
        self.shape = bank.shape
        self.matrix = bank.flatten(2)

    def gram(self) -> Tensor:
        x = self.matrix
        return (_multiply(x, x.mT) if _is_rounded(x) else gram(x))[None]

    def adjoint(self, factors: Tensor) -> Tensor:
        if self.matrix.mT.is_contiguous():  # stay in the weight's own layout
            return _multiply(self.matrix.mT, factors[0].mT).mT.view(self.shape)
        return _multiply(factors[0], self.matrix).view(self.shape)


class Pointwise:
    """At the points of `transforms`. A point's products are the transposes of its partner's."""

    def __init__(self, bank: Tensor, scratch: Scratch) -> None:
        self.shape, self.scratch = bank.shape, scratch
        self.points = _points(bank.shape[3:], bank.dtype, bank.device)
        entries = scratch.take("entries", *bank.shape).copy_(bank)
        entries = entries.view(-1, self.points.evaluate.shape[1]).T
        # [point, group, row, column]
        self.values = self._transformed(self.points.evaluate, entries, "values", bank.shape[2])
        self.lags = scratch.take(
            "lags", self.points.spread.shape[1], *bank.shape[:2], bank.shape[1]
        )

    def gram(self) -> Tensor:
        products = self.scratch.take("products", len(self.values), *self.lags.shape[1:])
        alone, pairs = self.points.alone, (len(products) - self.points.alone) // 2
        for own in self._batches(0, alone):
            _multiply(self.values[own], self.values[own].mT, products[own])
        for own in self._batches(alone, alone + pairs):
            partner = slice(own.start + pairs, own.stop + pairs)
            block = _multiply(self.values[own], self.values[partner].mT, products[own])
            products[partner] = block.mT
        return self._transformed(self.points.interpolate, products, "lags", self.shape[1])

    def adjoint(self, factors: Tensor) -> Tensor:
        self.lags[: len(factors)] = factors  # nothing, where they are the same
        self.lags[len(factors) :] = factors[1:].mT
        spread = self._transformed(self.points.spread, self.lags, "products", self.shape[1])
        for own in self._batches(0, len(spread)):
            # The values at a point give way to the gradient at its partner.
            self.values[own] = _multiply(spread[own], self.values[own])
        entries = self._transformed(self.points.collect, self.values, "entries", self.shape[2])
        return entries.movedim(0, -1).view(self.shape)

    def _transformed(self, matrix: Tensor, planes: Tensor, name: str, width: int) -> Tensor:
        """Mostly into scratch memory. `product` is faster on a long axis, but allocates."""
        planes, shape = planes.flatten(1), (len(matrix), *self.shape[:2], width)
        if matrix.numel() > _SHORT_TRANSFORM and math.prod(shape) <= _REUSED_ENTRIES:
            return _multiply(matrix[None], planes[None]).view(shape)
        out = self.scratch.take(name, *shape)
        _multiply(matrix, planes, out.flatten(1), torch.mm)
        return out

    def _batches(self, start: int, end: int) -> list[slice]:
        """Points at once, or singly to stay in cache."""
        singly = self.values.is_cpu and self.shape[1] * self.shape[2] > _CACHED_ENTRIES
        step = 1 if singly else len(self.values)
        return [slice(first, min(first + step, end)) for first in range(start, end, step)]


class Fourier:
    """With the taps at their places on the grid of lags, one axis serves for all."""

    def __init__(self, bank: Tensor) -> None:
        self.shape, self.taps = bank.shape, bank.shape[3:]
        self.grid = [self.taps[0], *(2 * taps - 1 for taps in self.taps[1:])]
        self.later = math.prod(2 * taps - 1 for taps in self.taps) // 2 + 1
        self.length = _fast_length(2 * self.later - 1)
        if len(self.taps) > 1:
            bank = F.pad(bank, [gap for taps in self.taps[:0:-1] for gap in (0, taps - 1)])
        self.narrow = bank.shape[1] <= _FEW_ROWS
        self.values = self._spectra(bank.flatten(3))

    def gram(self) -> Tensor:
        x = self.values
        if x.shape[1] == 1:
            squares = _sum_columns(torch.view_as_real(x).square())
            products = (squares[..., 0] + squares[..., 1])[:, None].to(x.dtype)
        elif self.narrow:
            conjugates = x.conj_physical()
            products = torch.stack([_sum_columns(row * conjugates) for row in x.split(1, 1)], 1)
        else:
            products = _multiply(x.movedim(-1, 0), x.movedim(-1, 0).mH).movedim(0, -1)
        return self._transformed(torch.fft.irfft, products, self.later).permute(3, 0, 2, 1)

    def adjoint(self, factors: Tensor) -> Tensor:
        x, later = self.values, factors.movedim(0, -1)
        wrapped = later.new_empty(*later.shape[:3], self.length)
        step = max(1, 16 * _FFT_ENTRIES // wrapped[:, 0].numel()) if x.is_cpu else x.shape[1]
        for rows in (slice(first, first + step) for first in range(0, x.shape[1], step)):
            own, between = later[:, rows], self.length + 1 - 2 * self.later
            zeros = own.new_zeros(()).expand(*own.shape[:3], between)
            parts = [later[:, :, rows].transpose(1, 2), zeros, own[..., 1:].flip(-1)]
            torch.cat(parts, -1, out=wrapped[:, rows])
        spread = self._spectra(wrapped)
        del wrapped
        if self.narrow:
            sums = spread[:, :, :1] * x[:, :1]
            for j in range(1, x.shape[1]):
                sums.addcmul_(spread[:, :, j : j + 1], x[:, j : j + 1])
        else:
            sums = _multiply(spread.movedim(-1, 0), x.movedim(-1, 0)).movedim(0, -1)
        places = self._transformed(torch.fft.irfft, sums, math.prod(self.grid))
        return places.view(*places.shape[:3], *self.grid)[tuple(map(slice, self.shape))]

    def _spectra(self, series: Tensor) -> Tensor:
        """``[group, row, column, frequency]``, laid out for the products."""
        order = _SERIES_INNERMOST if self.narrow else (3, 0, 1, 2)
        return self._transformed(torch.fft.rfft, series, self.length // 2 + 1, order)

    def _transformed(
        self,
        fft: Callable[..., Tensor],
        source: Tensor,
        size: int,
        order: tuple[int, ...] = _SERIES_INNERMOST,
    ) -> Tensor:
        """The first `size` entries. On the CPU in parts, for the cache and for an interrupt."""
        series, shape = source.flatten(0, 2), (*source.shape[:3], size)
        step = max(16, _FFT_ENTRIES // self.length) if source.is_cpu else len(series)
        first: Tensor = fft(series[:step], self.length)[:, :size]
        if step >= len(series) and order == _SERIES_INNERMOST:
            return first.view(shape)
        out = torch.empty_permuted(shape, order, dtype=first.dtype, device=first.device)
        for index, target in enumerate(out.view(-1, size).split(step)):
            part = series[index * step :][:step]
            target.copy_(fft(part, self.length)[:, :size] if index else first)
        return out


def _sum_columns(products: Tensor) -> Tensor:
    return products.sum(2) if products.shape[2] > 1 else products[:, :, 0]


def _is_rounded(operand: Tensor) -> bool:
    """Interpolation would magnify that rounding."""
    rounds_complex = operand.dtype == torch.complex64 and operand.device.type in _ROUND_COMPLEX
    single = operand.dtype == torch.float32 or rounds_complex
    return single and products_are_rounded(operand.device, convolutions=False)


def _multiply(
    left: Tensor, right: Tensor, out: Tensor | None = None, by: Callable[..., Tensor] = product
) -> Tensor:
    """With all of float32's digits, whatever the settings."""
    if not _is_rounded(left):
        return by(left, right, out=out)
    if left.device.type in _FAST_FLOAT64:
        result = by(left.double(), right.double()).float()
    else:
        result = in_pieces(by, left, right)
    return result if out is None else out.copy_(result)


class _Points(NamedTuple):
    """First come those that are their own partners, then one of each pair, then the others."""

    evaluate: Tensor  # [point, tap]
    interpolate: Tensor  # [lag 0 and after, point]
    spread: Tensor  # [partner, those lags and then their negatives]
    collect: Tensor  # [tap, partner]
    alone: int


@functools.lru_cache(maxsize=64)
def _points(taps: torch.Size, dtype: torch.dtype, device: torch.device) -> _Points:
    evaluate = interpolate = np.ones((1, 1))
    for axis in map(transform, taps):
        evaluate = np.asarray(np.kron(evaluate, axis.evaluate.product()), np.float64)
        interpolate = np.asarray(np.kron(interpolate, axis.interpolate.product()), np.float64)
    partner = partners(taps)
    own = np.arange(len(partner))
    alone, first = own[own == partner], own[own < partner]
    order = np.concatenate([alone, first, partner[first]])
    earlier, later = np.split(interpolate, [len(interpolate) // 2])
    spread = np.concatenate([later, earlier[::-1]]).T[partner[order]]
    matrices = [evaluate[order], later[:, order], spread, evaluate[partner[order]].T]
    # MPS has no float64.
    a, b, c, d = (
        torch.tensor(x, dtype=dtype, device="cpu").contiguous().to(device) for x in matrices
    )
    return _Points(a, b, c, d, len(alone))


@functools.lru_cache(maxsize=64)
def _fast_length(least: int) -> int:
    """The first even length from `least` on whose only odd factors are a 3 or two, and a 5."""
    return min(odd << max(1, (-(-least // odd) - 1).bit_length()) for odd in (1, 3, 5, 9, 15))
