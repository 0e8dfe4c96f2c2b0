"""A bank ``x[group, row, column, *taps]`` at evenly spaced frequencies."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_FFT_TAPS = 64  # past this, a table of every tap at every frequency is too large


class Waves:
    """`fineness` frequencies for each tap but the first on every axis, less the conjugates."""

    def __init__(self, taps: Sequence[int], fineness: int, like: Tensor) -> None:
        self.fineness = fineness
        self.taps = [count for count in taps if count > 1]
        self.grid = [max(fineness * (count - 1), fineness + 2) for count in self.taps]
        self.table: Tensor | None = None  # [frequency, tap]
        self.count = math.prod(self.grid[:-1]) * (self.grid[-1] // 2 + 1) if self.taps else 1
        if 1 < (size := math.prod(self.taps)) <= _FFT_TAPS:
            impulses = torch.eye(size, dtype=like.dtype, device="cpu").view(size, *self.taps)
            self.table = (
                torch.fft.rfftn(impulses, self.grid).flatten(1).T.contiguous().to(like.device)
            )

    def symbols(self, x: Tensor) -> Tensor:
        """``[group, frequency, row, column]``; real for one tap."""
        groups, rows, columns = x.shape[:3]
        if not self.taps:
            return x.reshape(groups, 1, rows, columns)
        if self.table is None:
            values: Tensor = torch.fft.rfftn(x.reshape(-1, *self.taps), self.grid)
            return values.view(groups, rows, columns, -1).permute(0, 3, 1, 2).contiguous()
        entries = x.reshape(groups, rows * columns, -1).mT
        values = torch.complex(self.table.real @ entries, self.table.imag @ entries)
        return values.view(groups, -1, rows, columns)

    def powers(self, x: Tensor) -> Tensor:
        """``[group, frequency]``: the Gram of a bank of one row."""
        series = x.reshape(len(x) * x.shape[2], -1)
        if self.table is not None:
            parts = [series @ self.table.real.T, series @ self.table.imag.T]
        elif self.taps:
            values = torch.fft.rfftn(series.view(-1, *self.taps), self.grid).flatten(1)
            parts = [values.real, values.imag]
        else:
            parts = [series, torch.zeros_like(series)]
        squares = parts[0].square().addcmul_(parts[1], parts[1])
        return squares.view(len(x), x.shape[2], -1).sum(1)
