"""Reduces any linear layer to a stride-1 filter bank ``x[group, row, column, *taps]``.

This is the only module that knows about stride, dilation, transposition and sides.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

Side = Literal["auto", "input", "output"]
SIDES = get_args(Side)


class Geometry(NamedTuple):
    """How a layer applies its weight. `stride` and `dilation` hold one entry per kernel axis."""

    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    transposed: bool = False
    side: Side = "auto"


class Addressing(NamedTuple):
    """Where a strided tensor keeps each entry of its bank, in elements.

    Entry (g, i, c, t) lies at ``g * group + i // row_phases * row + c // column_phases * column
    + taps[i % row_phases + c % column_phases, t]``, and is a padding zero where `taps` is -1.
    """

    group: int
    row: int
    column: int
    taps: NDArray[np.int64]


class Bank(NamedTuple):
    """The shape of a layer's filter bank, and the maps between the weight and the bank.

    A weight is ``[groups * filters, channels, *kernel]``. Phases always split the channels: they
    are the inputs of a convolution and the outputs of a transposed one.
    """

    groups: int
    filters: int
    channels: int
    kernel: tuple[int, ...]
    phases: tuple[int, ...]
    taps: tuple[int, ...]
    rows_are_channels: bool
    side: Literal["input", "output"]

    @property
    def row_phases(self) -> int:
        return math.prod(self.phases) if self.rows_are_channels else 1

    @property
    def column_phases(self) -> int:
        return 1 if self.rows_are_channels else math.prod(self.phases)

    @property
    def rows(self) -> int:
        """The side of one group's Gram matrix: n."""
        return self.channels * self.row_phases if self.rows_are_channels else self.filters

    @property
    def columns(self) -> int:
        return self.filters if self.rows_are_channels else self.channels * self.column_phases

    @property
    def tap_count(self) -> int:
        return math.prod(self.taps)

    @property
    def lags(self) -> int:
        return math.prod([2 * taps - 1 for taps in self.taps])

    def gather(self, weight: Tensor) -> Tensor:
        """The bank ``[groups, rows, columns, *taps]`` of `weight`; differentiable."""
        padding = [
            amount
            for size, phases, taps in zip(self.kernel, self.phases, self.taps, strict=True)
            for amount in (phases * taps - size, 0)
        ]
        if any(padding):
            weight = F.pad(weight, padding[::-1])
        return self._split(weight).reshape(self.groups, self.rows, self.columns, *self.taps)

    def scatter(self, bank: Tensor, weight: Tensor) -> None:
        """The inverse of `gather`: writes `bank` into `weight`, dropping the padding."""
        sizes = tuple(p * t for p, t in zip(self.phases, self.taps, strict=True))
        padded = weight if sizes == self.kernel else weight.new_empty(*weight.shape[:2], *sizes)
        target = self._split(padded)
        target.copy_(bank.reshape(target.shape))
        if padded is not weight:
            weight.copy_(padded[(slice(None), slice(None), *map(slice, self.kernel))])

    def addressing(self, strides: Sequence[int]) -> Addressing:
        """`gather` as index arithmetic, for a weight with these strides."""
        offsets = np.zeros((1, 1), np.int64)  # [phase, tap]
        inside = np.ones((1, 1), bool)
        for size, phases, taps, stride in zip(
            self.kernel, self.phases, self.taps, strides[2:], strict=True
        ):
            position = np.arange(phases)[:, None] + phases * np.arange(taps)
            offsets = np.kron(offsets, np.ones_like(position)) + np.tile(
                position * stride, offsets.shape
            )
            inside = np.kron(inside, position < size)
        row, column = strides[1::-1] if self.rows_are_channels else strides[:2]
        return Addressing(self.filters * strides[0], row, column, np.where(inside, offsets, -1))

    def _split(self, padded: Tensor) -> Tensor:
        """A view of a padded weight with the bank's axes in order, phases not yet merged."""
        sizes = [size for pair in zip(self.taps, self.phases, strict=True) for size in pair]
        split = padded.view(self.groups, self.filters, self.channels, *sizes)
        channels = [2, *range(4, split.ndim, 2)]
        matrix = [*channels, 1] if self.rows_are_channels else [1, *channels]
        return split.permute(0, *matrix, *range(3, split.ndim, 2))


def bank_of(shape: Sequence[int], geometry: Geometry) -> Bank:
    """The bank of a weight of this shape."""
    filters, channels, kernel = shape[0] // geometry.groups, shape[1], tuple(shape[2:])
    # Dilation only spreads the lags out, so all that is left of it is its share of the stride.
    phases = tuple(
        min(stride // math.gcd(stride, dilation), size)
        for size, stride, dilation in zip(kernel, geometry.stride, geometry.dilation, strict=True)
    )
    taps = tuple(-(-size // count) for size, count in zip(kernel, phases, strict=True))
    inputs, outputs = channels * math.prod(phases), filters
    if geometry.transposed:
        inputs, outputs = outputs, inputs
    side = geometry.side
    if side == "auto":
        side = "input" if inputs <= outputs else "output"
    rows_are_channels = (side == "input") != geometry.transposed
    return Bank(geometry.groups, filters, channels, kernel, phases, taps, rows_are_channels, side)


def tap_steps(geometry: Geometry) -> tuple[int, ...]:
    """Per axis, how many grid cells lie between neighbouring taps of the bank.

    A cell is one stride wide. On a finite grid this much is left of the dilation.
    """
    axes = zip(geometry.stride, geometry.dilation, strict=True)
    return tuple(dilation // math.gcd(stride, dilation) for stride, dilation in axes)


def spans(bank: Bank, geometry: Geometry) -> tuple[int, ...]:
    """Per axis, the pixels from the kernel's first tap to its last."""
    return tuple((size - 1) * d for size, d in zip(bank.kernel, geometry.dilation, strict=True))


def grid_of(input_size: Sequence[int], geometry: Geometry) -> tuple[int, ...]:
    """The cells per axis of the smallest circular grid that holds the layer's input."""
    if geometry.transposed:
        return tuple(input_size)
    return tuple(-(-size // s) for size, s in zip(input_size, geometry.stride, strict=True))
