"""The records that both GPU kernels read: ``csrc/cuda/items.h``, in 32-bit words.

A *unit* is what one Gram matrix is computed for: a group, or as many narrow groups as fill a tile,
with the entries between them masked. A *line* is one row of a unit at one tap. A layer's items come
in stages, each of which waits for the one before:

- pack: some rows of the weight, each scaled by its own power of two, as ``[tap, row, column]``
- gram: one tile at one lag, for half of the lags; partial sums of magnitudes, and int8 signs
- radius: the sum of those partial sums, for some rows
- hinge: the layer's penalty, and each row's factors
- weigh: ``(slope[i] + slope[j]) * sign`` for one tile and for its mirror image, as operands
- gradient: those factors times the packed rows, for a tile of lines by columns of the weight

A few rows of many columns would keep only a few blocks busy, so their columns are split into
*parts*. Each is packed by itself, *rescale* items bring them to one scale, and a gram item becomes
a *gram part* for each, and their *gram sum*.

Groups of a single row (depthwise layers) would waste a tile each, so *narrow* items take several
of them side by side, without tensor cores. One *finish* item adds up the layers.

The forms "distance" and "step" sum *squares*, and keep the Gram's entries in place of their signs.
In a step, gradient items add their tiles to the weight. They wait for every item that reads it, and
each entry belongs to one of them.
"""

import enum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from frame_kernels.backends.records import LayerRecord
from frame_kernels.core.plan import round_up

NARROW_GROUPS = 32
NARROW_BLOCK = 32  # lags of a gram item, or entries of a gradient item
PACK_LINES = 64  # at a time; half as many where threads run along the columns
MOST_PARTS = 32
SHALLOW = 32  # a unit of no more rows than this takes no deeper steps in its gradient
ALIGNMENT = 256  # bytes; the workspace is addressed in these
LAYERS_DONE = 0  # the counter of the layers whose hinge is done; layer i has counter 1 + i


class ItemKind(enum.IntEnum):
    PACK = 0
    RESCALE = 1
    GRAM_PART = 2
    GRAM_SUM = 3
    GRAM = 4
    NARROW_PACK = 5
    NARROW_GRAM = 6
    RADIUS = 7
    HINGE = 8
    WEIGH = 9
    GRADIENT = 10  # nothing waits for this kind or the later ones
    NARROW_GRADIENT = 11
    FINISH = 12


PRODUCTS = (ItemKind.GRAM_PART, ItemKind.GRAM, ItemKind.GRADIENT)


class RowArray(enum.IntEnum):
    """The workspace starts with these arrays of a real for each row, then one for each layer."""

    SCALES = 0  # what a packed row was divided by
    SLOPES = 1  # the total's derivative by the radius
    OWNS = 2  # twice that by the diagonal
    GAINS = 3  # what a row of factors was multiplied by
    REACHES = 4  # with squares, the radius's root: no other entry of the Gram's row is larger


class Tiles(NamedTuple):
    """The shape of a kernel's matrix products."""

    size: int  # rows and columns of a tile
    small: int  # the same, for layers that `size` would mostly pad
    depth: int  # of one step
    warps: int
    stages: int


class UnitRecord(NamedTuple):
    """``struct Unit``. Fields that end in `_at` are positions among the words."""

    first_row: int  # among the rows of all layers
    rows: int
    group_rows: int
    columns: int
    column_phases: int
    padded: int  # rows, in whole tiles
    pitch: int  # columns, in whole tiles
    span: int  # the columns of a part, in whole tiles
    parts: int
    taps: int
    taps_1: int
    taps_2: int
    centre: int  # the index of lag 0
    differentiate: int
    positions_at: int  # as in `LayerRecord`
    # Three fields for the weight and three for its gradient: see `lines.Columns`.
    weight_start: int
    weight_column: int
    weight_phases_at: int
    gradient_start: int
    gradient_column: int
    gradient_phases_at: int
    # Places in the workspace.
    packed: int  # [tap, padded, pitch] operands; narrow: [column, lag, group] reals
    kept: int  # [half of the lags, padded, padded] int8 or reals; narrow: [half, group] reals
    factors: int = 0  # [lag, padded, padded] operands
    partials: int = 0  # [lag, tile, padded] reals; narrow: [block of lags, padded]
    part_rows: int = 0  # [part, 2, padded] reals: scales and diagonals
    part_grams: int = 0  # [half of the lags, part, padded, padded] reals


class ItemRecord(NamedTuple):
    """``struct Item``."""

    kind: int
    layer: int = -1
    unit_at: int = 0
    after: int = 0  # it waits for the layer's counter to reach this, and raises it when done
    size: int = 0  # of its tile
    row: int = 0
    column: int = 0  # gram, weigh: the other row; narrow: the first lag or entry
    # Pack: blocks of lines. Gram: pairs of taps. Radius: partial sums. Gradient: a step's depth.
    length: int = 0
    lines_at: int = 0  # see `lines`
    along_lines: int = 0  # neighbouring threads take neighbouring lines, or else columns
    part: int = 0
    lag: int = 0  # counted from the centre
    # A gram item multiplies each tap in a box by the tap `shift` after it.
    first_tap: int = 0
    shift: int = 0
    extent_1: int = 1
    extent_2: int = 1


class Words:
    """Arrays of 32-bit words, each stored once and at the start of a sector."""

    def __init__(self, first: ArrayLike) -> None:
        self._positions: dict[bytes, int] = {}
        self._size = 0
        self.add(first)

    def add(self, values: ArrayLike | list[ItemRecord]) -> int:
        data = np.asarray(values, np.int32).tobytes()
        data = data.ljust(round_up(len(data), 32), b"\0")
        position = self._positions.setdefault(data, self._size)
        self._size += len(data) // 4 * (position == self._size)
        return position

    def array(self) -> NDArray[np.int32]:
        return np.frombuffer(b"".join(self._positions), np.int32)


def layout() -> str:
    """Changes whenever a record does."""
    return " ".join(LayerRecord._fields + UnitRecord._fields + ItemRecord._fields)
