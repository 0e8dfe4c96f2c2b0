"""Correlation over one axis as evaluation, pointwise products and interpolation.

For rows a and b of `taps` entries, ``z[lag] = sum over t of a[t] * b[t + lag]`` equals
``interpolate @ ((evaluate @ a) * (evaluate @ b)[partner])``. `partner` is its own inverse, so the
products of (b, a) are those of (a, b) in another order, and half of a Gram matrix is enough.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

TOOM_COOK_TAPS = 3
"""Up to here real points are well conditioned; longer axes use a Fourier transform."""

# Powers of 0, -1/2, 1, -2 and infinity, scaled to stay near 1. All are exact in binary.
_TOOM_COOK: dict[int, list[list[float]]] = {
    1: [[1]],
    2: [[1, 0], [1, 1], [0, 1]],
    3: [[1, 0, 0], [1, -0.5, 0.25], [1, 1, 1], [0.25, -0.5, 1], [0, 0, 1]],
}


_EVEN_TAPS = 12  # from here, halving the transform's work again is worth one more point

Matrix = NDArray[np.float64]


class Stages(NamedTuple):
    """A matrix as ``after @ block_diag(*blocks) @ before``, of which the outer two are sparse."""

    before: NDArray[np.int8]
    blocks: list[Matrix]
    after: NDArray[np.int8]

    @classmethod
    def of(cls, matrix: Matrix) -> "Stages":
        return cls(
            np.eye(matrix.shape[1], dtype=np.int8), [matrix], np.eye(len(matrix), dtype=np.int8)
        )

    def product(self) -> Matrix:
        parts = np.split(self.before, np.cumsum([block.shape[1] for block in self.blocks])[:-1])
        matrix: Matrix = self.after @ np.concatenate(list(map(np.matmul, self.blocks, parts)))
        return matrix

    def transposed(self) -> "Stages":
        return Stages(self.after.T, [block.T for block in self.blocks], self.before.T)


class Transform(NamedTuple):
    evaluate: Stages  # [points, taps]
    interpolate: Stages  # [lags, points]
    partner: NDArray[np.int64]  # [points]


class DeadZone(NamedTuple):
    """An entry of z counts as zero up to ``norms * |a| * |b| + sums * (sum over lags of |z|)``.

    Interpolation returns an exact zero as rounding noise, whose sign must not reach the gradient.
    The first term covers unrelated rows. The second covers rows that are alike, whose partial
    sums grow, without widening the zone for all the others.
    """

    norms: float
    sums: float


def point_count(*taps: int) -> int:
    """For these axes together."""
    return math.prod(
        2 * n - 1 if n <= TOOM_COOK_TAPS else 3 * n - 2 + (n >= _EVEN_TAPS) for n in taps
    )


def partners(taps: Sequence[int]) -> NDArray[np.int64]:
    """Of the points of several axes, in row-major order."""
    axes = [transform(count).partner for count in (1, *taps)]
    return np.ravel(np.ravel_multi_index(np.ix_(*axes), [len(axis) for axis in axes]))


@functools.lru_cache(maxsize=16)
def transform(taps: int) -> Transform:
    return _toom_cook(taps) if taps <= TOOM_COOK_TAPS else _fourier(taps)


def dead_zone(real: torch.dtype) -> DeadZone:
    """Just above the noise measured on sparse and integer banks of up to 1,024 columns."""
    return DeadZone(0.6 * torch.finfo(real).eps, 2 * torch.finfo(real).eps)


def _toom_cook(taps: int) -> Transform:
    evaluate = np.array(_TOOM_COOK[taps], np.float64)
    # Column `lag` of this matrix is the products of any two unit rows that are `lag` apart.
    products = np.stack(
        [evaluate[:, max(-lag, 0)] * evaluate[::-1, max(lag, 0)] for lag in range(1 - taps, taps)],
        axis=1,
    )
    interpolate = np.linalg.inv(products).astype(np.float64)
    return Transform(Stages.of(evaluate), Stages.of(interpolate), np.arange(len(evaluate))[::-1])


def _fourier(taps: int) -> Transform:
    """Three real products per frequency: with parts c and s, cc', (c+s)(c'-s') and (c-s)(c'+s')."""
    length = 2 * taps - 1 + (taps >= _EVEN_TAPS)
    evaluate = _cosines_and_sines(np.arange(taps) - taps // 2, length)  # a shift changes no product
    real, cos, sin = _parts(evaluate.after, taps)
    combined = np.concatenate([real, cos, cos + sin, cos - sin])
    before, blocks, after = _cosines_and_sines(np.arange(1 - taps, taps), length)
    real, cos, sin = _parts(after, taps)
    separated = np.concatenate([real, 4 * cos, -cos - sin, sin - cos])
    own, plus, minus = np.split(np.arange(len(combined)), [length - len(cos), length])
    return Transform(
        evaluate._replace(after=combined),
        Stages(before, [block / length for block in blocks], separated).transposed(),
        np.concatenate([own, minus, plus]),
    )


def _parts(rows: NDArray[np.int8], taps: int) -> list[NDArray[np.int8]]:
    """The cosines of the frequencies that have no sine, then the others' cosines and sines."""
    cos, sin = np.split(rows, 2)
    return [np.delete(cos, slice(1, taps), 0), cos[1:taps], sin[1:taps]]


def _cosines_and_sines(places: NDArray[np.int64], length: int) -> Stages:
    """Of each place at the frequencies up to half of `length`: all cosines, then all sines.

    Places p and -p share their entries, and for an even length so do frequencies f and
    length / 2 - f, up to signs. So the blocks have a half or a quarter of them.
    """
    count, parities = length // 2 + 1, 2 - length % 2
    frequencies = np.arange(count)
    taken = np.minimum(frequencies, frequencies[::-1]) if parities == 2 else frequencies
    before, blocks, after = [], [], []
    for odd, wave in enumerate((np.cos, np.sin)):
        for parity in range(parities):
            sizes = np.unique(abs(places[(places % parities == parity) & (abs(places) >= odd)]))
            before.append((abs(places) == sizes[:, None]) * np.sign(places).astype(np.int8) ** odd)
            period = wave(2 * np.pi / length * np.arange(length))
            blocks.append(period[np.outer(np.unique(taken), sizes) % length])
            picks = np.zeros((2 * count, len(blocks[-1])), np.int8)
            signs = np.where(taken == frequencies, 1, (-1) ** (odd + parity))
            picks[odd * count + frequencies, taken] = signs
            after.append(picks)
    return Stages(np.concatenate(before), blocks, np.concatenate(after, 1))
