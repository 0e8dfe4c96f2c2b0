"""Tiles of the Gram matrix, kept only as signs or entries, and as sums of their sizes."""

import triton
import triton.language as tl

from frame_kernels.backends.gpu.triton_kernel.access import (
    REACHES,
    SCALES,
    Work,
    array,
    kept_array,
    kept_of,
    of_rows,
    part_columns,
    row_array,
    step,
    tile_sides,
)


@triton.jit
def _part_tile(work: Work, part: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    unit = work.unit
    rows, others = tile_sides(work, TILE)
    padded = unit.padded // 16 * 16
    grams = array(work, unit.part_grams, work.sums.dtype.element_ty)
    grams += (work.item.lag * unit.parts + part) * padded * padded
    return grams + (rows[:, None] * padded + others[None, :])


@triton.jit
def _sum(scaled: tl.tensor, AXIS: tl.constexpr, SQUARES: tl.constexpr) -> tl.tensor:
    return tl.sum(scaled * scaled if SQUARES else scaled, AXIS)


@triton.jit
def _reduce(work: Work, z: tl.tensor, SQUARES: tl.constexpr) -> None:
    TILE: tl.constexpr = z.shape[0]
    item, unit = work.item, work.unit
    rows, others = tile_sides(work, TILE)
    padded = unit.padded // 16 * 16
    mirrored = (item.lag != 0) | (item.row != item.column)
    if ~mirrored | (unit.rows > unit.group_rows):
        own = tl.where(mirrored, -1, rows)[:, None]
        group_start = (rows // unit.group_rows * unit.group_rows)[:, None]
        within = (others[None, :] - group_start).to(tl.uint32) < unit.group_rows.to(tl.uint32)
        z = tl.where(within & (others[None, :] != own), z, 0.0)

    partials = array(work, unit.partials, z.dtype)
    slot = (unit.centre + item.lag) * (padded // TILE) + item.column // TILE
    size = z if SQUARES else tl.abs(z)
    sizes = _sum(size * of_rows(work, SCALES, others)[None, :], 1, SQUARES)
    tl.store(partials + slot * padded + rows, sizes)
    if mirrored:
        slot = (unit.centre - item.lag) * (padded // TILE) + item.row // TILE
        sizes = _sum(size * of_rows(work, SCALES, rows)[:, None], 0, SQUARES)
        tl.store(partials + slot * padded + others, sizes)

    if unit.differentiate:  # last, since the tile and its copy for the store would spill
        kept = kept_array(work, SQUARES) + item.lag * padded * padded
        kept += rows[:, None] * padded + others[None, :]
        tl.store(kept, kept_of(z, SQUARES))


@triton.jit
def _load_right(start: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """A product's ``[depth, others]`` operand.

    Without tensor cores, shared memory holds it unpadded and in the order of its load. By depth, a
    warp would read it all from one bank, so float32 is loaded with the others innermost, in fours.
    """
    if tl.float32 == start.dtype.element_ty:
        DEPTH: tl.constexpr = offsets.shape[0]
        RUNS: tl.constexpr = offsets.shape[1] // 4
        flat = offsets.reshape(DEPTH, RUNS, 4).permute(1, 0, 2).reshape(offsets.numel)
        return tl.load(start + flat).reshape(RUNS, DEPTH, 4).permute(1, 0, 2).reshape(offsets.shape)
    else:
        return tl.load(start + offsets)


@triton.jit
def gram(
    work: Work,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    OPERAND: tl.constexpr,
    SQUARES: tl.constexpr,
) -> None:
    REAL: tl.constexpr = work.sums.dtype.element_ty
    item, unit = work.item, work.unit
    pitch, padded = unit.pitch // 16 * 16, unit.padded // 16 * 16
    plane = padded * pitch
    rows, others = tile_sides(work, TILE)
    first_column, end = part_columns(work)
    depths = tl.arange(0, DEPTH)
    packed = array(work, unit.packed, OPERAND)
    left = rows[:, None] * pitch + depths[None, :]
    right = (item.shift * padded + others[None, :]) * pitch + depths[:, None]

    chunks = tl.cdiv(tl.minimum(end, unit.columns) - first_column, DEPTH)
    next_line = unit.taps_2 - item.extent_2 + 1
    next_sheet = next_line + (unit.taps_1 - item.extent_1) * unit.taps_2
    back = (chunks - 1) * DEPTH
    moves = (DEPTH, plane - back, next_line * plane - back, next_sheet * plane - back)
    at, place = item.first_tap * plane + first_column, (0, 0, 0)
    # Both operands come straight from memory: one computed in the loop would be passed to wgmma in
    # registers, which ptxas can overwrite too early (triton issue 9433).
    z = tl.zeros([TILE, TILE], REAL)
    turns = item.length * chunks
    tl.assume(turns > 0)  # or the accumulators are cleared twice
    for _ in range(turns):
        start = packed + at // 16 * 16
        z = tl.dot(tl.load(start + left), _load_right(start, right), z, "ieee", out_dtype=REAL)
        place, move = step(place, (chunks, item.extent_2, item.extent_1), moves)
        at += move

    if unit.parts > 1:
        tl.store(_part_tile(work, item.part, TILE), z)
    else:
        _reduce(work, z, SQUARES)


@triton.jit
def gram_sum(work: Work, TILE: tl.constexpr, SQUARES: tl.constexpr) -> None:
    z = tl.zeros([TILE, TILE], work.sums.dtype.element_ty)
    for part in range(work.unit.parts):
        z += tl.load(_part_tile(work, part, TILE))
    _reduce(work, z, SQUARES)


@triton.jit
def radius(work: Work, ROWS: tl.constexpr, SQUARES: tl.constexpr) -> None:
    REAL: tl.constexpr = work.sums.dtype.element_ty
    SLOTS: tl.constexpr = 64
    item, unit = work.item, work.unit
    rows, padded = item.row // ROWS * ROWS + tl.arange(0, ROWS), unit.padded // 16 * 16
    partials = array(work, unit.partials, REAL) + rows[None, :]
    sizes = tl.zeros([SLOTS, ROWS], REAL)
    for start in range(0, item.length, SLOTS):
        slot = start + tl.arange(0, SLOTS)[:, None]
        sizes += tl.load(partials + slot * padded, slot < item.length, other=0.0)
    radii = work.sums + work.row_count + unit.first_row
    total, scale = tl.sum(sizes, 0), of_rows(work, SCALES, rows)
    if SQUARES:  # the root is taken before the row's scale can make the sum underflow
        total = tl.where(rows < unit.rows, total, 0.0)
        reaches = row_array(work, REACHES) + unit.first_row
        reach = tl.sqrt(tl.maximum(total, 2.0**-120))  # the root flushes subnormals to 0
        tl.store(reaches + rows, reach * scale, rows < unit.rows)
        total *= scale
    tl.store(radii + rows, total * scale, rows < unit.rows)
