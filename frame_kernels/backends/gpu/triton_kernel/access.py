"""How items reach their records, the workspace, and the entries of a weight or its gradient."""

from typing import NamedTuple

import triton
import triton.language as tl

from frame_kernels.backends.gpu import items
from frame_kernels.backends.gpu.items import ItemRecord, RowArray, UnitRecord

SCALES, SLOPES, OWNS, GAINS, REACHES = (tl.constexpr(int(array)) for array in RowArray)
TERMS = tl.constexpr(len(RowArray))
ALIGNMENT = tl.constexpr(items.ALIGNMENT)
LEAST = tl.constexpr(2.0**-126)  # normal float32; an entry of half of this or less has no sign


class Work(NamedTuple):
    """An item, with the memory that it may need."""

    item: ItemRecord
    unit: UnitRecord
    words: tl.tensor
    workspace: tl.tensor
    sums: tl.tensor
    row_count: tl.tensor
    steps: tl.tensor  # read only by a kernel for squares


@triton.jit
def fields(record: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The compiler drops the loads of those that are not used."""
    values = ()
    for index in tl.static_range(COUNT):
        values = values + (tl.load(record + index),)  # noqa: RUF005
    return values


@triton.jit
def array(work: Work, place: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    start = (work.workspace + place.to(tl.int64) * ALIGNMENT).to(tl.pointer_type(DTYPE))
    return tl.multiple_of(start, 16)  # a cast loses the alignment


@triton.jit
def row_array(work: Work, which: tl.tensor) -> tl.tensor:
    return work.workspace.to(work.sums.dtype) + work.row_count.to(tl.int64) * which


@triton.jit
def of_rows(work: Work, which: tl.tensor, row: tl.tensor) -> tl.tensor:
    """An array's values for rows of the unit; zero in its padding."""
    start = row_array(work, which) + work.unit.first_row
    return tl.load(start + row, row < work.unit.rows, other=0.0)


@triton.jit
def kept_array(work: Work, SQUARES: tl.constexpr) -> tl.tensor:
    """Of a unit that is not narrow."""
    return array(work, work.unit.kept, work.sums.dtype.element_ty if SQUARES else tl.int8)


@triton.jit
def kept_of(z: tl.tensor, SQUARES: tl.constexpr) -> tl.tensor:
    """What the gradient needs of the Gram's entries: themselves, or their signs as int8."""
    if SQUARES:
        return z
    elif tl.float64 == z.dtype:  # Triton fails to compile its clamp for sm_90
        return tl.where(z > 0, 1, tl.where(z < 0, -1, 0)).to(tl.int8)
    else:
        # Half as many instructions. The sum's last bit is worth LEAST, so its low byte is the sign.
        counted = tl.clamp(z, -LEAST, LEAST) + LEAST * 1.5 * 2**23
        return counted.to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def emit(
    work: Work, at: tl.tensor, values: tl.tensor, real: tl.tensor, SQUARES: tl.constexpr
) -> None:
    """Stores entries of a gradient, or adds those of a step."""
    if SQUARES:
        old = tl.load(at, real & (work.steps != 0), other=0.0)
        values = tl.where(values == 0, old, old + values)  # adding 0 would change -0
    tl.store(at, values, real)


@triton.jit
def tile_sides(work: Work, TILE: tl.constexpr) -> tl.tuple:
    """The rows of a tile of the Gram, and the other rows that are its columns."""
    lanes = tl.arange(0, TILE)
    return work.item.row // TILE * TILE + lanes, work.item.column // TILE * TILE + lanes


@triton.jit
def part_columns(work: Work) -> tl.tuple:
    """Where the item's part of the padded columns starts and ends."""
    first = work.item.part * work.unit.span
    return first // 16 * 16, tl.minimum(first + work.unit.span, work.unit.pitch) // 16 * 16


@triton.jit
def column_terms(
    work: Work, column: tl.tensor, addressing: tl.tuple, PHASED: tl.constexpr
) -> tl.tuple:
    """What columns add to an offset, and their bits: see `lines.Columns`."""
    stride, phases_at, end = addressing
    offset, bit = column * stride, tl.full(column.shape, 1, tl.int32)
    if PHASED:  # noqa: SIM102
        if work.unit.column_phases > 1:
            phases = work.unit.column_phases
            table = work.words + phases_at + column % phases
            offset, bit = column // phases * stride + tl.load(table), tl.load(table + phases)
    return offset, tl.where(column < end, bit, 0)


@triton.jit
def entries(start: tl.tensor, first: tl.tuple, second: tl.tuple, ORDER: tl.constexpr) -> tl.tuple:
    """A tile's addresses from the terms of its two sides, and which entries are not padding.

    Added in turn, the terms take one instruction an entry. AMD's compiler cannot reorder pointers.
    """
    down, across = tl.broadcast(first[0][:, None], second[0][None, :])
    return start + ORDER(down) + ORDER(across), ORDER((first[1][:, None] & second[1][None, :]) != 0)


@triton.jit
def by_warp(tile: tl.tensor) -> tl.tensor:
    """A tile in the order in which to load or store it, with each warp along its second axis.

    Where Triton cannot see that addresses are adjacent, its versions lay threads along different
    axes. They agree on a flat tensor.
    """
    RUN: tl.constexpr = 32 if tile.shape[1] > 32 else tile.shape[1]
    split = tile.reshape(tile.shape[0], tile.shape[1] // RUN, RUN)
    return split.permute(1, 0, 2).reshape(tile.numel)


@triton.jit
def from_warps(held: tl.tensor) -> tl.tensor:
    """The inverse of `by_warp`, from ``[runs, first axis, 32]``."""
    return held.permute(1, 0, 2).reshape(held.shape[1], held.shape[0] * 32)


@triton.jit
def step(place: tl.tuple, extents: tl.tuple, moves: tl.tuple) -> tl.tuple:
    """Counts through a box of four axes with no division: the next place, and the move to it.

    `place` and `extents` leave out the outermost axis. All three start with the innermost. It has
    no branch, which would stop Triton from loading operands ahead.
    """
    following, move, carry = (), moves[0], 1
    for axis in tl.static_range(3):
        index = place[axis] + carry
        wraps = index == extents[axis]
        following = following + (tl.where(wraps, 0, index),)  # noqa: RUF005
        move, carry = tl.where(wraps, moves[axis + 1], move), wraps.to(tl.int32)
    return following, move
