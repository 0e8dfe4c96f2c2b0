"""From a weight in any layout to operands, with each row's diagonal on the way."""

import triton
import triton.language as tl

from frame_kernels.backends.gpu import items
from frame_kernels.backends.gpu.triton_kernel.access import (
    SCALES,
    Work,
    array,
    by_warp,
    column_terms,
    entries,
    from_warps,
    part_columns,
    row_array,
)

MOST_PARTS = tl.constexpr(items.MOST_PARTS)
PEAK_EXPONENT = tl.constexpr(6)  # far from float16's subnormals, with room for larger entries
NORM_EXPONENT = tl.constexpr(12)  # of a row on the next try
SAFE_SQUARES = tl.constexpr(65504.0**2)  # a row with a smaller sum has no entry that overflows
BLIND_EXPONENT = tl.constexpr(127 - 52)  # at which any usual row has a finite, non-zero sum
LAST_EXPONENT = tl.constexpr(253)  # its inverse is still normal


@triton.jit
def _exponent(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True) >> 23 & 255


@triton.jit
def _power(exponent: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    return (exponent << 23).to(tl.float32, bitcast=True).to(REAL)


@triton.jit
def _read(
    work: Work,
    weight: tl.tensor,
    lines: tl.tensor,
    column: tl.tensor,
    end: tl.tensor,
    ALONG_LINES: tl.constexpr,
) -> tl.tensor:
    """A tile from a block of the item's table, as its threads hold it: see `by_warp`."""
    unit = work.unit
    by_line = (tl.load(lines), tl.load(lines + lines.numel))
    end = tl.minimum(end, unit.columns)
    addressing = (unit.weight_column, unit.weight_phases_at, end)
    by_column = column_terms(work, column, addressing, not ALONG_LINES)
    if ALONG_LINES:
        # With no phases, one comparison does; the compiler would pack and unpack a mask's bits.
        at = entries(weight, by_column, by_line, by_warp)[0]
        real = by_warp(column[:, None] < tl.where(by_line[1] != 0, end, 0)[None, :])
    else:
        at, real = entries(weight, by_line, by_column, by_warp)
    DOWN: tl.constexpr = column.numel if ALONG_LINES else lines.numel
    x = tl.load(at, real, other=0.0)
    return x.reshape(at.numel // DOWN // 32, DOWN, 32).to(work.sums.dtype.element_ty)


@triton.jit
def _of_lines(held: tl.tensor, REDUCE: tl.constexpr, ALONG_LINES: tl.constexpr) -> tl.tensor:
    """Reduced before the tile is transposed, while most of a line is in one thread."""
    if ALONG_LINES:
        return REDUCE(held, 1).reshape(held.shape[0] * 32)
    else:
        return REDUCE(REDUCE(held, 0), 1)


@triton.jit
def _to_lines(values: tl.tensor, ALONG_LINES: tl.constexpr) -> tl.tensor:
    if ALONG_LINES:
        return values.reshape(values.numel // 32, 1, 32)
    else:
        return values[None, :, None]


@triton.jit
def pack(
    work: Work,
    weight: tl.tensor,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
    ALONG_LINES: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """Each row has its own scale, as dead rows are 1e15 times smaller than live ones.

    The first tile sets it, so that the weight is read once. If a later entry might have overflowed,
    or that tile was zero, the item starts again with a scale from the row's norm.
    """
    REAL: tl.constexpr = work.sums.dtype.element_ty
    item, unit = work.item, work.unit
    pitch = unit.pitch // 16 * 16
    first_column, end = part_columns(work)
    table = work.words + item.lines_at + tl.arange(0, LINES)
    packed = array(work, unit.packed, OPERAND)
    row = tl.load(table + 2 * LINES)
    same_row = row[:, None] == row[None, :]

    exponent, squares = tl.full([LINES], 127, tl.int32), tl.zeros([LINES], REAL)
    scaled, again = 0, 1
    while again > 0:
        squares = tl.zeros([LINES], REAL)
        for block in range(item.length):
            lines = table + block * 4 * LINES
            for start in range(first_column, end, WIDTH):
                column = start // 16 * 16 + tl.arange(0, WIDTH)
                x = _read(work, weight, lines, column, end, ALONG_LINES)
                if tl.float16 == OPERAND:
                    if scaled == 0:
                        top = _of_lines(tl.abs(x), tl.max, ALONG_LINES)
                        top = tl.max(tl.where(same_row, top[:, None], 0.0), 0)
                        exponent = tl.maximum(_exponent(top) - PEAK_EXPONENT, 1)
                        exponent, scaled = tl.where(top == 0, BLIND_EXPONENT, exponent), 1
                    x *= _to_lines(_power(254 - exponent, REAL), ALONG_LINES)
                squares += _of_lines(x * x, tl.sum, ALONG_LINES)
                tile = from_warps(x.to(OPERAND))
                if ALONG_LINES:
                    tile = tile.trans()
                place = tl.load(lines + 3 * LINES)[:, None]  # outside the loop, it would spill
                inside = (place >= 0) & (column < end)[None, :]
                tl.store(packed + (place * pitch + column[None, :]), tile, inside)
        squares = tl.sum(tl.where(same_row, squares[:, None], 0.0), 0)
        again = 0
        if tl.float16 == OPERAND:
            unsafe = (squares >= SAFE_SQUARES) & (exponent < LAST_EXPONENT)
            unsafe |= (squares < 1) & (exponent > 1) & (row < unit.rows)
            better = exponent + (_exponent(squares) - 127 >> 1) - NORM_EXPONENT
            exponent = tl.where(unsafe, tl.minimum(tl.maximum(better, 1), LAST_EXPONENT), exponent)
            again = tl.max(unsafe.to(tl.int32))

    scale = _power(exponent, REAL)
    first = (row < unit.rows) & (tl.load(table + 3 * LINES) == row)  # the lanes of tap 0
    diagonal = squares * scale * scale
    if unit.parts > 1:  # AMD's compiler fails on a branch that chooses a pointer
        part_rows = array(work, unit.part_rows, REAL) + item.part * 2 * unit.padded
        tl.store(part_rows + row, scale, first)
        tl.store(part_rows + unit.padded + row, diagonal, first)
    else:
        tl.store(row_array(work, SCALES) + unit.first_row + row, scale, first)
        tl.store(work.sums + unit.first_row + row, diagonal, first)


@triton.jit
def rescale(work: Work, ROWS: tl.constexpr, WIDTH: tl.constexpr, OPERAND: tl.constexpr) -> None:
    """Brings a part of some rows to the largest scale among their parts."""
    REAL: tl.constexpr = work.sums.dtype.element_ty
    item, unit = work.item, work.unit
    pitch = unit.pitch // 16 * 16
    first_column, end = part_columns(work)
    row, part = item.row + tl.arange(0, ROWS), tl.arange(0, MOST_PARTS)[:, None]
    scales = array(work, unit.part_rows, REAL) + row
    inside = (part < unit.parts) & (row < unit.rows)[None, :]
    by_part = scales[None, :] + part * 2 * unit.padded
    scale = tl.max(tl.load(by_part, inside, other=0.0), 0)
    if item.part == 0:
        diagonal = tl.sum(tl.load(by_part + unit.padded, inside, other=0.0), 0)
        tl.store(work.sums + unit.first_row + row, diagonal, row < unit.rows)
        tl.store(row_array(work, SCALES) + unit.first_row + row, scale, row < unit.rows)
    if tl.float16 == OPERAND:
        own = tl.load(scales + item.part * 2 * unit.padded, row < unit.rows, other=0.0)
        ratio = _power(tl.maximum(_exponent(own) - _exponent(scale) + 127, 0), REAL)[:, None]
        for tap in range(unit.taps):
            lines = array(work, unit.packed, OPERAND) + (tap * unit.padded + row[:, None]) * pitch
            for start in range(first_column, end, WIDTH):
                column = start // 16 * 16 + tl.arange(0, WIDTH)[None, :]
                x = tl.load(lines + column, column < end, other=0.0).to(REAL)
                tl.store(lines + column, (x * ratio).to(OPERAND), column < end)
