"""The gradient or step: signs or entries weighed into factors, times the packed rows."""

import triton
import triton.language as tl

from frame_kernels.backends.gpu import items
from frame_kernels.backends.gpu.triton_kernel.access import (
    GAINS,
    Work,
    array,
    by_warp,
    column_terms,
    emit,
    entries,
    kept_array,
    of_rows,
    step,
    tile_sides,
)

SHALLOW = tl.constexpr(items.SHALLOW)


@triton.jit
def _of_side(work: Work, row: tl.tensor) -> tl.tuple:
    """The rows' values in the first four arrays of `RowArray`, from one load."""
    arrays = of_rows(work, tl.arange(0, 4)[None, :], row[:, None])
    even, odd = arrays.reshape(row.numel, 2, 2).split()
    scale, own = even.split()
    slope, gain = odd.split()
    return scale, slope, own, gain


@triton.jit
def _strip(
    work: Work, planes: tl.tensor, lag: tl.tensor, sides: tl.tuple, RUN: tl.constexpr
) -> tl.tensor:
    """Addresses, of which Triton gives each thread RUN neighbours at most."""
    padded = work.unit.padded // RUN * RUN
    return planes + lag * padded * padded + (sides[0][:, None] * padded + sides[1][None, :])


@triton.jit
def weigh(work: Work, TILE: tl.constexpr, OPERAND: tl.constexpr, SQUARES: tl.constexpr) -> None:
    """A strip of rows at a time, since a tile and its mirror image would spill."""
    ROWS: tl.constexpr = min(TILE, 64)
    item, unit = work.item, work.unit
    kept, factors = kept_array(work, SQUARES), array(work, unit.factors, OPERAND)
    # 16 bytes of the wider type. With more, each request would use half of its sectors.
    RUN: tl.constexpr = 128 // (kept if SQUARES else factors).dtype.element_ty.primitive_bitwidth
    other = tile_sides(work, TILE)[1]
    other_scale, other_slope, _, other_gain = _of_side(work, other)
    for first in range(item.row, item.row + TILE, ROWS):
        row = first // ROWS * ROWS + tl.arange(0, ROWS)
        # A load takes the longest run among all accesses of its shape, so it has a third axis.
        both = tl.load(_strip(work, kept, item.lag, (row, other), RUN)[None, :, :])
        both = both.reshape(ROWS, TILE)
        scale, slope, own, gain = _of_side(work, row)
        if SQUARES:  # the entries are those of the packed rows
            both = both * other_scale[None, :] * scale[:, None]
        both = both.to(slope.dtype) * (slope[:, None] + other_slope[None, :])
        if (item.lag == 0) & (item.row == item.column):
            both = tl.where(row[:, None] == other[None, :], own[:, None], both)
        else:
            mirror = (both * scale[:, None] * other_gain[None, :]).to(OPERAND).trans()
            tl.store(_strip(work, factors, unit.centre - item.lag, (other, row), 16), mirror)
        direct = (both * other_scale[None, :] * gain[:, None]).to(OPERAND)
        tl.store(_strip(work, factors, unit.centre + item.lag, (row, other), RUN), direct)


@triton.jit
def _slices(tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """A tile's columns, WIDTH at a time."""
    if tile.shape[1] == WIDTH:
        return (tile,)
    else:  # Triton would also compile code that merely followed the return
        left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        return _slices(left, WIDTH) + _slices(right, WIDTH)


@triton.jit
def _as_held(tile: tl.tensor) -> tl.tensor:
    """Flat, in the order in which tensor cores leave a product with four warps.

    A warp then holds 8 neighbouring lines of each column, a sector, and stores them as they are.
    """
    if tile.shape[0] >= 64:
        split = tile.reshape(tile.shape[0] // 64, 4, 2, 8, tile.shape[1] // 8, 4, 2)
        tile = split.permute(0, 2, 4, 6, 1, 3, 5)
    return tile.reshape(tile.numel)


@triton.jit
def _write(
    work: Work,
    out: tl.tensor,
    lines: tl.tensor,
    tile: tl.tensor,
    ALONG_LINES: tl.constexpr,
    SQUARES: tl.constexpr,
) -> None:
    """A slice of columns at a time, since addresses for the whole tile would spill."""
    WIDTH: tl.constexpr = 16 if SQUARES and lines.numel > 64 else 32  # a step holds old entries too
    ORDER: tl.constexpr = _as_held if ALONG_LINES else by_warp
    unit = work.unit
    by_line = (tl.load(lines), tl.load(lines + lines.numel))
    addressing = (unit.gradient_column, unit.gradient_phases_at, unit.columns)
    slices = _slices(tile, WIDTH)
    for index in tl.static_range(lines.numel // WIDTH):
        column = work.item.column + index * WIDTH + tl.arange(0, WIDTH)
        by_column = column_terms(work, column, addressing, not ALONG_LINES)
        at, real = entries(out, by_line, by_column, ORDER)
        emit(work, at, ORDER(slices[index]), real, SQUARES)


@triton.jit
def _product(work: Work, lines: tl.tensor, DEPTH: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    """A line's factors start at a lag that its tap sets, and move on with the other operand's."""
    REAL: tl.constexpr = work.sums.dtype.element_ty
    TILE: tl.constexpr = lines.numel
    item, unit = work.item, work.unit
    pitch, padded = unit.pitch // 16 * 16, unit.padded // 16 * 16
    plane = padded * padded
    lanes, depths = tl.arange(0, TILE), tl.arange(0, DEPTH)
    factors, packed = array(work, unit.factors, OPERAND), array(work, unit.packed, OPERAND)
    left = tl.load(lines + 3 * TILE)[:, None] * padded + depths[None, :]
    right = depths[:, None] * pitch + (item.column // TILE * TILE + lanes)[None, :]

    chunks = tl.cdiv(unit.rows, DEPTH)
    next_sheet = unit.taps_2 + (unit.taps_1 - 1) * (2 * unit.taps_2 - 1)
    back = (chunks - 1) * DEPTH
    moves = (DEPTH, plane - back, unit.taps_2 * plane - back, next_sheet * plane - back)
    at, values_at, place = 0, 0, (0, 0, 0)
    result = tl.zeros([TILE, TILE], REAL)
    turns = unit.taps * chunks
    tl.assume(turns > 0)  # or the accumulators are cleared twice
    for _ in range(turns):
        weights = tl.load(factors + at // 16 * 16 + left)
        values = tl.load(packed + values_at * pitch + right)
        result = tl.dot(weights, values, result, "ieee", out_dtype=REAL)
        place, move = step(place, (chunks, unit.taps_2, unit.taps_1), moves)
        at, values_at = at + move, values_at + tl.where(place[0] == 0, padded - back, DEPTH)
    return result


@triton.jit
def gradient(
    work: Work,
    out: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    OPERAND: tl.constexpr,
    SQUARES: tl.constexpr,
) -> None:
    item = work.item
    lines = work.words + item.lines_at + tl.arange(0, TILE)
    if DEPTH > SHALLOW and item.length == SHALLOW:
        result = _product(work, lines, SHALLOW, OPERAND)
    else:
        result = _product(work, lines, DEPTH, OPERAND)
    if tl.float16 == OPERAND:
        gain = of_rows(work, GAINS, tl.load(lines + 2 * TILE))
        result *= (1 / tl.where(gain == 0, 1.0, gain))[:, None]
    if item.along_lines:
        _write(work, out, lines, result, True, SQUARES)
    else:
        _write(work, out, lines, result, False, SQUARES)
