"""Groups of one row, side by side. Taps lie on the grid of lags, so that a lag is an offset."""

import triton
import triton.language as tl

from frame_kernels.backends.gpu import items
from frame_kernels.backends.gpu.triton_kernel.access import (
    OWNS,
    SCALES,
    SLOPES,
    Work,
    array,
    column_terms,
    of_rows,
    row_array,
    sign,
)

GROUPS = tl.constexpr(items.NARROW_GROUPS)
BLOCK = tl.constexpr(32)


@triton.jit
def _locate(
    work: Work, column: tl.tensor, tap: tl.tensor, stride: tl.tensor, phases_at: tl.tensor
) -> tl.tuple:
    """The offsets of these entries of each group, and which of them are not padding."""
    lines = work.words + work.item.lines_at + tap * 4 * GROUPS + tl.arange(0, GROUPS)[None, :]
    offset, bit = column_terms(work, column, (stride, phases_at, work.unit.columns), True)
    return tl.load(lines) + offset, (tl.load(lines + GROUPS) & bit) != 0


@triton.jit
def narrow_sums(work: Work, weight: tl.tensor) -> None:
    REAL: tl.constexpr = work.sums.dtype.element_ty
    unit = work.unit
    taps, centre, columns, lags = unit.taps, unit.centre, unit.columns, 2 * unit.centre + 1
    row, block = tl.arange(0, GROUPS), tl.arange(0, BLOCK)[:, None]
    positions = work.words + unit.positions_at
    bank = array(work, unit.packed, REAL) + row[None, :]
    signs = array(work, unit.signs, REAL) + row[None, :]

    for start in range(0, columns * lags, BLOCK):
        tl.store(bank + (start + block) * GROUPS, 0.0, start + block < columns * lags)
    tl.debug_barrier()
    squares = tl.zeros([BLOCK, GROUPS], REAL)
    for start in range(0, columns * taps, BLOCK):
        column, tap = (start + block) // taps, (start + block) % taps
        offsets, real = _locate(work, column, tap, unit.weight_column, unit.weight_phases_at)
        x = tl.load(weight + offsets, real, other=0.0).to(REAL)
        tl.store(bank + (column * lags + tl.load(positions + tap)) * GROUPS, x, column < columns)
        squares += x * x
    tl.debug_barrier()

    sizes = tl.zeros([BLOCK, GROUPS], REAL)
    for start in range(0, centre + 1, BLOCK):
        lag = start + block
        z = tl.zeros([BLOCK, GROUPS], REAL)
        for column in range(columns):
            for tap in range(taps):
                left = bank + (column * lags + tl.load(positions + tap)) * GROUPS
                z += tl.load(left) * tl.load(left + lag * GROUPS, lag <= centre, other=0.0)
        z = tl.where(lag == 0, 0.0, z)
        tl.store(signs + lag * GROUPS, sign(z).to(REAL), lag <= centre)
        sizes += tl.abs(z)
    at, inside = unit.first_row + row, row < unit.rows
    tl.store(work.sums + at, tl.sum(squares, 0), inside)
    tl.store(work.sums + work.row_count + at, 2 * tl.sum(sizes, 0), inside)
    tl.store(row_array(work, SCALES) + at, 1.0, inside)


@triton.jit
def narrow_gradient(work: Work, out: tl.tensor) -> None:
    REAL: tl.constexpr = work.sums.dtype.element_ty
    unit = work.unit
    taps, columns, lags = unit.taps, unit.columns, 2 * unit.centre + 1
    row, block = tl.arange(0, GROUPS)[None, :], tl.arange(0, BLOCK)[:, None]
    positions = work.words + unit.positions_at
    bank, signs = array(work, unit.packed, REAL) + row, array(work, unit.signs, REAL) + row
    own, slope = of_rows(work, OWNS, row), of_rows(work, SLOPES, row)

    for start in range(0, columns * taps, BLOCK):
        column, tap = (start + block) // taps, (start + block) % taps
        position = tl.load(positions + tap)
        line = bank + tl.minimum(column, columns - 1) * lags * GROUPS
        result = tl.zeros([BLOCK, GROUPS], REAL)
        for index in range(taps):
            other = tl.load(positions + index)
            signed = tl.load(signs + tl.abs(other - position) * GROUPS)
            result += signed * tl.load(line + other * GROUPS)
        result = 2 * slope * result + own * tl.load(line + position * GROUPS)
        offsets, real = _locate(work, column, tap, unit.gradient_column, unit.gradient_phases_at)
        tl.store(out + offsets, result, real)
