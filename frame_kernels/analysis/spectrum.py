"""A layer on a circular grid, where it is one small matrix per frequency."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from frame_kernels.core.geometry import Bank, Geometry, bank_of, tap_steps
from frame_kernels.core.job import Interval
from frame_kernels.core.plan import check_size

CHUNK_BYTES = 8 << 20  # of matrices at a time, or else one frequency's

Indices = NDArray[np.int64]


class Operator(NamedTuple):
    """A weight, detached and in float64 on the CPU, with the shape of its bank."""

    weight: Tensor
    geometry: Geometry
    bank: Bank

    @classmethod
    def of(cls, weight: Tensor, geometry: Geometry, label: str) -> "Operator":
        bank = bank_of(weight.shape, geometry)
        check_size(label, bank, torch.float64)
        plain = weight.detach().as_subclass(Tensor).cpu()  # some devices have no float64
        return cls(plain.double().resolve_neg(), geometry, bank)

    def largest(self) -> float:
        """The weight's largest magnitude; NaN if it has one."""
        least, most = self.weight.aminmax()
        return torch.maximum(-least, most).item()

    def is_finite(self) -> bool:
        return math.isfinite(self.largest())

    def check_finite(self, label: str) -> None:
        if not self.is_finite():
            raise ValueError(f"{label} has a NaN or infinite weight; load an earlier checkpoint.")

    def matrix(self) -> Tensor:
        """``[group, row, column]`` of a layer with one tap: real, and so at every frequency."""
        return self.bank.gather(self.weight).flatten(2)

    def symbols(
        self, grid: Sequence[int], steps: Sequence[int]
    ) -> Iterator[tuple[Indices, Tensor]]:
        """The frequencies ``[axis, f]`` of ``rfftn`` in chunks, and ``[f, group, row, column]``.

        `steps` are the cells between neighbouring taps.
        """
        bank = self.bank
        x = bank.gather(self.weight).reshape(-1, bank.tap_count).T
        taps = np.indices(bank.taps).reshape(len(grid), -1).T
        turns = taps * steps / grid  # [tap, axis]
        half = (*grid[:-1], grid[-1] // 2 + 1)
        count = math.prod(half)
        step = max(1, CHUNK_BYTES // (torch.complex128.itemsize * sum(x.shape)))
        for start in range(0, count, step):
            frequencies = np.stack(np.unravel_index(range(start, min(start + step, count)), half))
            angles = torch.from_numpy(2 * math.pi * (turns @ frequencies).T).to(x)
            symbols = torch.complex(angles.cos() @ x, angles.sin() @ x)
            yield frequencies, symbols.view(-1, bank.groups, bank.rows, bank.columns)

    def eigenvalues(self, grid: Sequence[int]) -> Iterator[Tensor]:
        """The Gram's eigenvalues on a circular grid of these cells, in flat chunks.

        Where the whole spectrum repeats itself, only one period is given.
        """
        if self.bank.tap_count == 1:
            yield _gram_eigenvalues(self.matrix()).flatten()
            return
        # Spread-out taps visit the frequencies of a smaller grid, several times each.
        axes = zip(grid, tap_steps(self.geometry), self.bank.taps, strict=True)
        period = [1 if taps == 1 else cells // math.gcd(cells, step) for cells, step, taps in axes]
        for frequencies, symbols in self.symbols(period, [1] * len(period)):
            values = _gram_eigenvalues(symbols)
            # These stand for their mirror images too, which have the conjugate matrices.
            mirrored = torch.from_numpy(2 * frequencies[-1] % period[-1] != 0)
            yield torch.cat([values, values[mirrored]]).flatten()

    def extremes(self, grid: Sequence[int]) -> Interval:
        """The least and the largest of `eigenvalues`."""
        pairs = [(values.min().item(), values.max().item()) for values in self.eigenvalues(grid)]
        return Interval(min(least for least, _ in pairs), max(most for _, most in pairs))


def _gram_eigenvalues(matrices: Tensor) -> Tensor:
    values: Tensor = torch.linalg.eigvalsh(matrices @ matrices.mH)
    return values.clamp_(min=0)
