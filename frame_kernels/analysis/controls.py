"""Finitely many matrices whose convex hull holds a layer's Gram at every frequency.

V(w) is the sum of ``z[lag] * exp(i lag w)``. Let K >= 0 be a trigonometric polynomial with mean 1,
whose degree added to V's is below N. Then V(w) is the mean over N evenly spaced w_k of
``K(w - w_k) * C_k``, where the control matrix C_k is V(w_k) with each lag divided by K's
coefficient there. So every eigenvalue of every V(w) lies between the controls' extremes. With the
Fejér-Korovkin kernel for K, they overshoot by about ``pi² / 2N²`` of V's second derivative.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from frame_kernels.analysis.borders import Circle
from frame_kernels.analysis.spectrum import Operator
from frame_kernels.backends.pytorch.correlation import Scratch, correlation

CHUNK_BYTES = 16 << 20  # of matrices at a time, or else one frequency's
_FFT_LAGS = 128  # from here on an axis is transformed by FFT


class Sampling(NamedTuple):
    """The matrices taken along one axis."""

    circle: Circle
    gains: Tensor  # [lag]: all 1 for the Gram's own values
    kept: int  # the first so many; the others are conjugates of these

    @classmethod
    def exact(cls, taps: int, circle: Circle) -> "Sampling":
        return cls(circle, _ones(2 * taps - 1), circle.size)

    @classmethod
    def controls(cls, taps: int, fineness: float) -> "Sampling":
        """Their overshoot falls as the square of `fineness`, which is at least 3."""
        degree = taps - 1
        count = 2 * math.ceil(((fineness + 1) * degree - 1) / 2)  # 0 and pi lie between two
        width = count - degree + 1
        lag = torch.arange(-degree, taps, dtype=torch.float64, device="cpu").abs()
        angle = lag * (math.pi / width)
        coefficients = (
            (width - lag) * angle.cos() + angle.sin() / math.tan(math.pi / width)
        ) / width
        return cls(Circle(count, True), 1 / coefficients, count)

    def halved(self) -> "Sampling":
        return self._replace(kept=(self.circle.size - self.circle.shifted) // 2 + 1)

    def frequency(self, index: Tensor | int) -> Tensor:
        turns = torch.as_tensor(index, dtype=torch.float64, device="cpu") + self.circle.shifted / 2
        return turns * (2 * math.pi / self.circle.size)

    def apply(self, z: Tensor, start: int, stop: int) -> Tensor:
        """From ``[before, lag, after]`` to ``[before, sample, after]``."""
        lags, count = len(self.gains), self.circle.size
        if lags < _FFT_LAGS:
            waves = _waves(self.frequency(torch.arange(start, stop, device="cpu")), lags)
            return _product(waves * self.gains, z)
        places = (torch.arange(lags, device="cpu") - lags // 2) % count
        turned = z * (_waves(self.frequency(0), lags) * self.gains)[:, None]
        folded = turned.new_zeros(len(z), count, z.shape[2]).index_add_(1, places, turned)
        values: Tensor = torch.fft.ifft(folded, dim=1, norm="forward")
        return values[:, start:stop]


def lagged_gram(operator: Operator) -> Tensor:
    """``z[*lags, group, i, j]``, without the axes that have one tap."""
    bank = operator.bank
    taps = [count for count in bank.taps if count > 1]
    x = bank.gather(operator.weight).reshape(bank.groups, bank.rows, bank.columns, *taps)
    later = correlation(x, Scratch(x.dtype, x.device)).gram()
    z = torch.cat([later[1:].flip(0).mT, later]) if taps else later
    return z.view(*(2 * count - 1 for count in taps), *z.shape[1:])


def gram_at(z: Tensor, frequencies: Sequence[Tensor]) -> Tensor:
    """V ``[i, j]`` at one frequency for each axis, from one group's ``z[*lags, i, j]``."""
    waves = _ones(1)
    for frequency, lags in zip(frequencies, z.shape, strict=False):
        waves = torch.kron(waves, _waves(frequency, lags))
    return _product(waves[None], z.reshape(1, len(waves), -1)).view(z.shape[-2:])


def sweep(z: Tensor, axes: Sequence[Sampling]) -> Iterator[Tensor]:
    """``[sample, *z.shape[len(axes):]]`` in chunks, with the samples in row-major order."""
    first, *others = axes
    tail = z.shape[len(axes) :]
    row_bytes = torch.complex128.itemsize * tail.numel() * math.prod(x.kept for x in others)
    step = first.kept if len(first.gains) >= _FFT_LAGS else max(1, CHUNK_BYTES // row_bytes)
    for start in range(0, first.kept, step):
        values = first.apply(z.reshape(1, len(z), -1), start, min(start + step, first.kept))
        if others and row_bytes * min(step, first.kept) > CHUNK_BYTES:
            for row in values[0]:
                yield from sweep(row.reshape(z.shape[1:]), others)
            continue
        for axis in others:
            values = axis.apply(
                values.flatten(0, 1).unflatten(1, (len(axis.gains), -1)), 0, axis.kept
            )
        yield values.reshape(-1, *tail)


def _ones(count: int) -> Tensor:
    return torch.ones(count, dtype=torch.float64, device="cpu")


def _waves(frequencies: Tensor, lags: int) -> Tensor:
    angles = frequencies[..., None] * (torch.arange(lags, device="cpu") - lags // 2)
    return torch.complex(angles.cos(), angles.sin())


def _product(waves: Tensor, z: Tensor) -> Tensor:
    if z.is_complex():
        return waves @ z
    return torch.complex(*(torch.cat([waves.real, waves.imag]) @ z).chunk(2, 1))
