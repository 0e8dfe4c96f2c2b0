"""Cuts one layer into the units, tiles and items of `items`.

Times are estimates in microseconds, for one of two blocks on an H100's multiprocessor.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch

from frame_kernels.backends.gpu.items import (
    ALIGNMENT,
    MOST_PARTS,
    NARROW_BLOCK,
    NARROW_GROUPS,
    PACK_LINES,
    SHALLOW,
    ItemKind,
    ItemRecord,
    Tiles,
    UnitRecord,
    Words,
)
from frame_kernels.backends.gpu.lines import Lines
from frame_kernels.backends.gpu.ordering import BLOCKS, Stages, Timed
from frame_kernels.backends.records import positions, three_axes
from frame_kernels.core.geometry import Bank
from frame_kernels.core.plan import LayerPlan, check_workspace, round_up

_NARROW_COLUMNS = 16
PART_COLUMNS = 512  # at least
PART_TIME = 30.0  # at least

_ITEM = 4.0  # to take an item, start on it and finish it
_PACK_TURN = 1.3
_STEP, _SMALL_STEP = 0.8, 0.32  # of a product, on the larger tile and on the smaller


def is_narrow(bank: Bank) -> bool:
    return bank.rows == 1 and bank.columns <= _NARROW_COLUMNS


def multiplications(bank: Bank) -> float:
    """For value and gradient, with no padding."""
    return 1.5 * bank.groups * bank.rows**2 * bank.columns * bank.tap_count**2


def launch_time(banks: Sequence[Bank]) -> float:
    """Of the products of all layers, if they kept every block busy."""
    return sum(map(multiplications, banks)) / (128 * 128 * 64) * _STEP / BLOCKS


class LayerWork:
    def __init__(
        self,
        index: int,
        layer: LayerPlan,
        tiles: Tiles,
        dtypes: tuple[torch.dtype, torch.dtype],
        squares: bool,
        differentiate: bool,
        whole_time: float,
    ) -> None:
        """`dtypes` are those of operands and of sums. `whole_time` is the plan's `launch_time`."""
        self.index, self.layer, self.tiles, self.differentiate = index, layer, tiles, differentiate
        self.bank = bank = layer.bank
        self.weight, self.gradient = Lines(bank, layer.strides), Lines(bank, layer.gradient_strides)
        bundle = NARROW_GROUPS if is_narrow(bank) else max(1, tiles.small // bank.rows)
        self.bundle = min(bundle, bank.groups)
        self.units, rows = -(-bank.groups // self.bundle), self.bundle * bank.rows
        self.product_tile = self._tile_for(lambda size: _gram_tiles(bank, -(-rows // size)))
        self.gradient_tile = self._tile_to_cover(rows * bank.tap_count, bank.columns)
        self.padded = round_up(rows, self.product_tile)
        self.pitch = round_up(bank.columns, self.gradient_tile)
        self.span = self._span(whole_time)
        self.parts = -(-self.pitch // self.span)
        self.gram_tile = self.product_tile if self.parts == 1 else tiles.small
        self.weigh_tile = tiles.small if squares else self.gram_tile  # more reals would spill

        arrays = self._arrays(*dtypes, kept=dtypes[1] if squares else torch.int8)
        self.sizes = [round_up(count * dtype.itemsize, ALIGNMENT) for count, dtype in arrays]
        self.workspace = sum(self.sizes) * self.units
        # Counted as 4 bytes an entry, the limit also keeps each array within 32-bit offsets.
        check_workspace(layer.label, max(self.workspace, *(4 * count for count, _ in arrays)))

    def stages(self, words: Words, start: int, kinds: range) -> Stages:
        """The items of these kinds, for arrays from byte `start` of the workspace on."""
        by_kind = defaultdict(list)
        by_rows: dict[int, list[Timed]] = {}  # units of one size differ only in their records
        for group in range(0, self.bank.groups, self.bundle):
            *arrays, start = itertools.accumulate(self.sizes, initial=start)
            unit = self._unit(words, group, arrays)
            unit_at = words.add(unit)
            if unit.rows not in by_rows:
                by_rows[unit.rows] = list(self._items(words, unit))
            for time, item in by_rows[unit.rows]:
                by_kind[item.kind].append((time, unit_at, item))
        hinge = _ITEM + self.bank.groups * self.bank.rows / 300
        by_kind[ItemKind.HINGE].append((hinge, unit_at, ItemRecord(ItemKind.HINGE)))
        stages, after = [], 0
        for kind, entries in sorted(x for x in by_kind.items() if x[0] in kinds):
            stages.append(
                [Timed(t, ItemRecord(kind, self.index, at, after, *x[4:])) for t, at, x in entries]
            )
            after += len(entries)
        return stages

    def _tile_for(self, count: Callable[[int], int]) -> int:
        """The size that is quicker, given how many it takes; in a tie, the one that pads less."""

        def time(size: int) -> float:
            return round(count(size) * self._product_time(size, 1), 6)

        return min(self.tiles.small, self.tiles.size, key=time)

    def _tile_to_cover(self, lines: int, columns: int) -> int:
        return self._tile_for(lambda size: -(-lines // size) * -(-columns // size))

    def _product_time(self, size: int, depth: int) -> float:
        return -(-depth // self.tiles.depth) * (_STEP if size == self.tiles.size else _SMALL_STEP)

    def _pack_time(self, columns: int) -> float:
        return -(-columns // (self.tiles.size * (2 - self.weight.along_lines))) * _PACK_TURN

    def _span(self, whole_time: float) -> int:
        """Columns are split where one pack item and one gram item would hold up the launch."""
        bank, size = self.bank, self.product_tile
        chain = self._pack_time(self.pitch) + bank.tap_count * self._product_time(size, self.pitch)
        tiles = self.units * _gram_tiles(bank, self.padded // size)
        parts = int(chain / max(PART_TIME, whole_time / 3))
        parts = min(parts, bank.columns // PART_COLUMNS, BLOCKS // tiles, MOST_PARTS)
        return round_up(-(-self.pitch // parts), self.tiles.size) if parts > 2 else self.pitch

    def _arrays(
        self, operand: torch.dtype, real: torch.dtype, kept: torch.dtype
    ) -> list[tuple[int, torch.dtype]]:
        """The length and type of each of a unit's arrays, in the order of `UnitRecord`."""
        bank, half, square = self.bank, self.bank.lags // 2 + 1, self.padded**2
        if is_narrow(bank):
            lengths = [NARROW_GROUPS * bank.columns * bank.lags, NARROW_GROUPS * half]
            return [(n, real) for n in (*lengths, 0, -(-half // NARROW_BLOCK) * self.padded)]
        parts = self.parts * (self.parts > 1)
        return [
            (bank.tap_count * self.padded * self.pitch, operand),
            (self.differentiate * half * square, kept),
            (self.differentiate * bank.lags * square, operand),
            (bank.lags * square // self.gram_tile, real),
            (parts * 2 * self.padded, real),
            (parts * half * square, real),
        ]

    def _unit(self, words: Words, group: int, arrays: list[int]) -> UnitRecord:
        bank = self.bank
        tensors = [
            (group * lines.group_stride, lines.columns.stride, words.add(lines.columns.table))
            for lines in (self.weight, self.gradient)
        ]
        return UnitRecord(
            self.layer.row_start + group * bank.rows,
            min(self.bundle, bank.groups - group) * bank.rows,
            *(bank.rows, bank.columns, bank.column_phases),
            *(self.padded, self.pitch, self.span, self.parts),
            *(bank.tap_count, *three_axes(bank.taps)[1:], bank.lags // 2),
            *(self.differentiate, words.add(positions(bank)), *tensors[0], *tensors[1]),
            *(offset // ALIGNMENT for offset in arrays),
        )

    def _items(self, words: Words, unit: UnitRecord) -> Iterator[Timed]:
        if is_narrow(self.bank):
            yield from self._narrow_items(words, unit)
            return
        yield from self._pack_items(words, unit)
        yield from self._gram_items(unit)
        if self.differentiate:
            yield from self._gradient_items(words, unit)

    def _narrow_items(self, words: Words, unit: UnitRecord) -> Iterator[Timed]:
        entries, lags = unit.columns * unit.taps, range(0, unit.centre + 1, NARROW_BLOCK)
        at = words.add(self.weight.by_tap(unit.rows, NARROW_GROUPS))
        yield Timed(_ITEM + entries / 30, ItemRecord(ItemKind.NARROW_PACK, lines_at=at))
        for lag in lags:
            yield Timed(_ITEM + entries / 10, ItemRecord(ItemKind.NARROW_GRAM, column=lag))
        yield Timed(_ITEM, ItemRecord(ItemKind.RADIUS, length=len(lags)))
        at = words.add(self.gradient.by_tap(unit.rows, NARROW_GROUPS))
        for entry in range(0, entries * self.differentiate, NARROW_BLOCK):
            item = ItemRecord(ItemKind.NARROW_GRADIENT, column=entry, lines_at=at)
            yield Timed(_ITEM + unit.taps / 10, item)

    def _pack_items(self, words: Words, unit: UnitRecord) -> Iterator[Timed]:
        along, time = self.weight.along_lines, self._pack_time(unit.span)
        for table in self.weight.to_pack(unit.rows, unit.padded, PACK_LINES // (2 - along)):
            at, blocks = words.add(table), len(table)
            for part in range(unit.parts):
                item = ItemRecord(ItemKind.PACK, length=blocks, lines_at=at, along_lines=along)
                yield Timed(_ITEM + blocks * time, item._replace(part=part))
        if unit.parts > 1:
            for row, part in itertools.product(self._small_starts(unit), range(unit.parts)):
                item = ItemRecord(ItemKind.RESCALE, row=row, part=part)
                yield Timed(_ITEM + unit.taps * time, item)

    def _gram_items(self, unit: UnitRecord) -> Iterator[Timed]:
        size = self.product_tile
        per_pair = self._product_time(size, min(unit.span, unit.columns))
        kind = ItemKind.GRAM if unit.parts == 1 else ItemKind.GRAM_PART
        for tile, part in itertools.product(self._tiles(kind, size), range(unit.parts)):
            yield Timed(_ITEM + tile.length * per_pair, tile._replace(part=part))
        if unit.parts > 1:
            for tile in self._tiles(ItemKind.GRAM_SUM, self.gram_tile):
                yield Timed(_ITEM + unit.parts / 2, tile)
        slots = self.bank.lags * unit.padded // self.gram_tile
        for row in self._small_starts(unit):
            yield Timed(_ITEM + slots / 50, ItemRecord(ItemKind.RADIUS, row=row, length=slots))

    def _gradient_items(self, words: Words, unit: UnitRecord) -> Iterator[Timed]:
        for tile in self._tiles(ItemKind.WEIGH, self.weigh_tile):
            yield Timed(_ITEM + 1, tile)
        depth = min(self.tiles.depth, SHALLOW) if unit.rows <= SHALLOW else self.tiles.depth
        item = ItemRecord(ItemKind.GRADIENT, length=depth, along_lines=self.gradient.along_lines)
        tables = functools.cache(functools.partial(self.gradient.to_store, unit.rows, unit.padded))
        lines_at = functools.cache(lambda size, line: words.add(tables(size)[line // size]))
        for size, line, column in self._gradient_tiles(unit):
            time, at = _ITEM + unit.taps * self._product_time(size, unit.rows), lines_at(size, line)
            yield Timed(time, item._replace(size=size, column=column, lines_at=at))

    def _gradient_tiles(self, unit: UnitRecord) -> Iterator[tuple[int, int, int]]:
        """Each one's size, first line and first column. At an edge, small ones may be quicker."""
        whole = self.gradient_tile
        for lines in _pieces(unit.rows * unit.taps, whole):
            for columns in _pieces(unit.columns, whole):
                size = self._tile_to_cover(len(lines), len(columns))
                yield from itertools.product([size], lines[::size], columns[::size])

    def _small_starts(self, unit: UnitRecord) -> range:
        return range(0, unit.rows, self.tiles.small)

    def _tiles(self, kind: ItemKind, size: int) -> Iterator[ItemRecord]:
        """Half of the Gram's tiles; the others are their mirror images."""
        starts = range(0, self.padded, size)
        for (lag, pairs, *box), row, other in itertools.product(_boxes(self.bank), starts, starts):
            if lag or row <= other:
                yield ItemRecord(kind, 0, 0, 0, size, row, other, pairs, 0, 0, 0, lag, *box)


def _gram_tiles(bank: Bank, across: int) -> int:
    return (bank.lags * across**2 + across) // 2


def _pieces(count: int, size: int) -> list[range]:
    return [range(count)[start : start + size] for start in range(0, count, size)]


def _boxes(bank: Bank) -> Iterator[tuple[int, ...]]:
    """For lag 0 and each later one: the lag, its pairs of taps, and `ItemRecord`'s last fields."""
    taps = three_axes(bank.taps)
    steps = (taps[1] * taps[2], taps[2], 1)
    lags = list(itertools.product(*(range(1 - size, size) for size in taps)))
    for index, lag in enumerate(lags[bank.lags // 2 :]):
        extents = [size - abs(offset) for size, offset in zip(taps, lag, strict=True)]
        first = sum(max(-offset, 0) * step for offset, step in zip(lag, steps, strict=True))
        shift = sum(offset * step for offset, step in zip(lag, steps, strict=True))
        yield index, math.prod(extents), first, shift, *extents[1:]
