"""Where a unit's entries lie in a weight or its gradient, as tables for the GPU kernels.

An entry's offset is the sum of a term for its line and a term for its column. The host lists the
lines in the order in which memory holds them, so a kernel moves whole runs of any layout.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from frame_kernels.backends.records import positions
from frame_kernels.core.geometry import Bank

Integers = NDArray[np.int64]


class Columns(NamedTuple):
    """Column c adds ``c // phases * stride + table[0, c % phases]`` to an offset.

    ``table[1]`` has one bit for each phase. An entry is padding unless its line's mask has it.
    """

    stride: int
    table: Integers


class Lines:
    """One tensor's lines, counted from the start of a unit."""

    def __init__(self, bank: Bank, strides: tuple[int, ...]) -> None:
        self._bank = bank
        self._addressing = addressing = bank.addressing(strides)
        self.group_stride = addressing.group
        real = addressing.taps >= 0  # [phase, tap]
        if bank.column_phases > 1:
            # Phases differ only in the axes on which their last tap is padding: 8 kinds at most.
            kinds, kind = np.unique(real, axis=0, return_inverse=True)
            self._masks = (kinds << np.arange(len(kinds))[:, None]).sum(0, keepdims=True)
            table = np.stack([addressing.taps[:, 0], 1 << kind.ravel()])
        else:
            self._masks, table = real.astype(np.int64), np.array([[0], [1]])
        self.columns = Columns(addressing.column * (bank.columns > bank.column_phases), table)

        def nearest(size: int, stride: int) -> float:
            return stride if size > 1 else np.inf

        by_row = min(nearest(bank.rows, addressing.row), nearest(bank.groups, addressing.group))
        by_tap = nearest(bank.tap_count, addressing.taps[0, min(1, bank.tap_count - 1)])
        by_column = nearest(bank.columns, addressing.column)
        self._taps_inside = by_tap <= by_row
        self.along_lines = bool(bank.column_phases == 1 and min(by_row, by_tap) < by_column)

    def to_pack(self, rows: int, padded: int, width: int) -> list[Integers]:
        """For each pack item, ``[block, 4, width]``. A lane keeps its row from block to block.

        Rows up to `padded` are listed, so that they are filled with zeros.
        """
        taps = self._bank.tap_count
        if self._taps_inside:
            across = min(taps, width)
            row, tap = np.divmod(np.arange(width), across)
            down = width // across
        else:
            down = max(width // taps, min(width, 16))  # 16 rows fill two sectors
            across = width // down
            tap, row = np.divmod(np.arange(width), down)
        unused = (row >= down) | (tap >= across)
        tap = np.where(unused, taps, tap) + np.arange(0, taps, across)[:, None]
        row = np.where(unused, padded, row) + np.arange(0, padded, down)[:, None, None]
        row, tap = np.broadcast_arrays(row, tap)
        listed = (row < padded) & (tap < taps)
        table = self._table(rows, row, tap, np.where(listed, tap * padded + row, -1))
        return list(table)

    def to_store(self, rows: int, padded: int, width: int) -> Integers:
        """For each tile of the gradient, ``[4, width]``; the place is a line's first factors."""
        taps = self._bank.tap_count
        line = np.arange(-(-rows * taps // width) * width).reshape(-1, width)
        row, tap = np.divmod(line, taps) if self._taps_inside else np.divmod(line, rows)[::-1]
        inside = line < rows * taps
        lag = self._bank.lags // 2 - positions(self._bank)[tap * inside]
        return self._table(rows, np.where(inside, row, rows), tap, lag * padded + row * inside)

    def by_tap(self, rows: int, width: int) -> Integers:
        """``[tap, 4, width]``, for groups of one row."""
        tap, row = np.indices((self._bank.tap_count, width))
        return self._table(rows, row, tap, positions(self._bank)[tap])

    def _table(self, rows: int, row: Integers, tap: Integers, place: Integers) -> Integers:
        """Four words for each line: its offset, its mask, its row, and a place in the workspace."""
        bank, addressing = self._bank, self._addressing
        real = (row < rows) & (tap < bank.tap_count)
        group, within = np.divmod(row, bank.rows)
        channel, phase = np.divmod(within, bank.row_phases)
        mask = self._masks[phase, tap * real] * real
        offset = group * addressing.group + channel * addressing.row
        offset = (offset + addressing.taps[phase, tap * real]) * (mask != 0)
        return np.stack([offset, mask, row, place], -2)
