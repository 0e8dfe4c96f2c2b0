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
    emit,
    kept_of,
    of_rows,
    row_array,
)

GROUPS = tl.constexpr(items.NARROW_GROUPS)
BLOCK = tl.constexpr(items.NARROW_BLOCK)


@triton.jit
def _locate(
    work: Work, column: tl.tensor, tap: tl.tensor, stride: tl.tensor, phases_at: tl.tensor
) -> tl.tuple:
    """The offsets of these entries of each group, and which of them are not padding."""
    lines = work.words + work.item.lines_at + tap * 4 * GROUPS + tl.arange(0, GROUPS)[None, :]
    offset, bit = column_terms(work, column, (stride, phases_at, work.unit.columns), True)
    return tl.load(lines) + offset, (tl.load(lines + GROUPS) & bit) != 0


@triton.jit
def _arrays(work: Work) -> tl.tuple:
    """The taps' positions, and each group's bank and what is kept of its Gram."""
    REAL: tl.constexpr = work.sums.dtype.element_ty
    unit, row = work.unit, tl.arange(0, GROUPS)[None, :]
    bank, kept = array(work, unit.packed, REAL), array(work, unit.kept, REAL)
    return work.words + unit.positions_at, bank + row, kept + row


@triton.jit
def narrow_pack(work: Work, weight: tl.tensor) -> None:
    REAL: tl.constexpr = work.sums.dtype.element_ty
    unit = work.unit
    taps, columns, lags = unit.taps, unit.columns, 2 * unit.centre + 1
    row, block = tl.arange(0, GROUPS), tl.arange(0, BLOCK)[:, None]
    positions, bank, _ = _arrays(work)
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
    tl.store(work.sums + unit.first_row + row, tl.sum(squares, 0), row < unit.rows)
    tl.store(row_array(work, SCALES) + unit.first_row + row, 1.0, row < unit.rows)


@triton.jit
def narrow_gram(work: Work, SQUARES: tl.constexpr) -> None:
    REAL: tl.constexpr = work.sums.dtype.element_ty
    unit, lag = work.unit, work.item.column + tl.arange(0, BLOCK)[:, None]
    positions, bank, kept = _arrays(work)
    z = tl.zeros([BLOCK, GROUPS], REAL)
    for column in range(unit.columns):
        for tap in range(unit.taps):
            left = bank + (column * (2 * unit.centre + 1) + tl.load(positions + tap)) * GROUPS
            z += tl.load(left) * tl.load(left + lag * GROUPS, lag <= unit.centre, other=0.0)
    z = tl.where(lag == 0, 0.0, z)
    tl.store(kept + lag * GROUPS, kept_of(z, SQUARES).to(REAL), lag <= unit.centre)
    partials = array(work, unit.partials, REAL) + work.item.column // BLOCK * unit.padded
    # A plain product would be fused into the sum, and lanes that store one value would round apart.
    sizes = tl.fma(z, z, tl.zeros_like(z)) if SQUARES else tl.abs(z)
    tl.store(partials + tl.arange(0, GROUPS), 2 * tl.sum(sizes, 0))


@triton.jit
def narrow_gradient(work: Work, out: tl.tensor, SQUARES: tl.constexpr) -> None:
    unit, row = work.unit, tl.arange(0, GROUPS)[None, :]
    positions, bank, kept = _arrays(work)
    entry = work.item.column + tl.arange(0, BLOCK)[:, None]
    column, tap = entry // unit.taps, entry % unit.taps
    position = tl.load(positions + tap)
    line = bank + tl.minimum(column, unit.columns - 1) * (2 * unit.centre + 1) * GROUPS
    result = tl.zeros([BLOCK, GROUPS], work.sums.dtype.element_ty)
    for index in range(unit.taps):
        other = tl.load(positions + index)
        z = tl.load(kept + tl.abs(other - position) * GROUPS)
        result += z * tl.load(line + other * GROUPS)
    result *= 2 * of_rows(work, SLOPES, row)
    result += of_rows(work, OWNS, row) * tl.load(line + position * GROUPS)
    offsets, real = _locate(work, column, tap, unit.gradient_column, unit.gradient_phases_at)
    emit(work, out + offsets, result, real, SQUARES)
