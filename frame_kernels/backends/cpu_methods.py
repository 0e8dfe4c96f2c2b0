"""How the CPU kernel computes a layer: the cheapest of its methods, and the tables for it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from frame_kernels.backends.records import Table, three_axes
from frame_kernels.backends.transforms import (
    TOOM_COOK_TAPS,
    Stages,
    dead_zone,
    partners,
    point_count,
    transform,
)
from frame_kernels.core.geometry import Bank
from frame_kernels.core.plan import LAYER_LIMIT, LayerPlan, round_up

Kind = Literal["direct", "sliced", "tiled", "spectral"]  # as ``enum Kind`` of csrc/cpu/kernel.h

_LANES = 16
_PIECE = 256  # PACK_COLUMNS of csrc/cpu/values.h
_LONGEST_TRANSFORM = 128  # taps on one axis; the matrices grow with its square
_STAGED_TAPS = 6  # from here, three stages are faster than their product
_ROUNDED_SIDE = 48  # rows and columns, from which 16-bit products repay the rounding


class MethodRecord(NamedTuple):
    """``struct Method`` of ``csrc/cpu/kernel.h``."""

    cost: float
    size: int
    kind: int
    order_at: int
    dead_norms: float
    dead_sums: float
    points: int = 0  # from here on, for the tiled method
    partner_at: int = 0
    evaluate_0_at: int = 0
    evaluate_1_at: int = 0
    evaluate_2_at: int = 0
    interpolate_0_at: int = 0
    interpolate_1_at: int = 0
    interpolate_2_at: int = 0
    spread_0_at: int = 0
    spread_1_at: int = 0
    spread_2_at: int = 0
    collect_0_at: int = 0
    collect_1_at: int = 0
    collect_2_at: int = 0
    sorted_phases: int = 1
    live_phases_at: int = 0
    rounds: int = 0


class Methods:
    """Adds each layer's tables to a plan's."""

    def __init__(self, table: Table, real: torch.dtype, may_round: bool) -> None:
        self._table, self._real, self._may_round = table, real, may_round
        self._axes: dict[int, list[int]] = {}

    def of(self, layer: LayerPlan) -> MethodRecord:
        bank, size = layer.bank, math.prod(layer.shape)
        kind, cycles = _cheapest(bank)
        entries = bank.addressing(layer.gradient_strides).taps[: bank.column_phases]
        order_at = self._table.add(np.stack(np.divmod(entries.argsort(None), bank.tap_count), 1))
        common = (cycles, size, get_args(Kind).index(kind), order_at, *dead_zone(self._real))
        if kind != "tiled":
            return MethodRecord(*common)
        partner = partners(bank.taps)
        axes = zip(*map(self._axis, three_axes(bank.taps)), strict=True)
        rounds = self._may_round and min(bank.rows, bank.columns) >= _ROUNDED_SIDE
        live = _live_phases(bank)
        phases = (live.max() if live.min() < live.max() else 1, self._table.add(live))
        fields = (len(partner), self._table.add(partner), *sum(axes, ()), *phases, int(rounds))
        return MethodRecord._make((*common, *fields))

    def _axis(self, taps: int) -> list[int]:
        """Where the records are that evaluate, interpolate, spread and collect."""
        if taps not in self._axes:
            evaluate, interpolate, _ = transform(taps)
            four = (evaluate, interpolate, interpolate.transposed(), evaluate.transposed())
            self._axes[taps] = [self._record(x, taps >= _STAGED_TAPS) for x in four]
        return self._axes[taps]

    def _record(self, stages: Stages, staged: bool) -> int:
        """``struct AxisRecord``."""
        blocks = stages.blocks if staged else [stages.product()]
        at = self._table.add([(*block.shape, self._reals(block)) for block in blocks])
        sparse = [*self._sparse(stages.before), *self._sparse(stages.after)] if staged else [0] * 8
        return self._table.add(
            [len(stages.after), stages.before.shape[1], len(blocks), at, *sparse]
        )

    def _sparse(self, matrix: NDArray[np.int8]) -> Sequence[int]:
        """``struct SparseRecord``. Rows with fewer terms are filled up with zeros."""
        outputs, inputs = np.divmod(np.flatnonzero(matrix != 0), matrix.shape[1])
        terms = np.arange(len(outputs)) - np.searchsorted(outputs, outputs)
        places, factors = np.zeros((2, len(matrix), terms.max() + 1))
        places[outputs, terms], factors[outputs, terms] = inputs, matrix[outputs, inputs]
        return *places.shape, self._table.add(places), self._reals(factors)

    def _reals(self, matrix: NDArray[np.float64]) -> int:
        reals = matrix.astype(np.float64 if self._real == torch.float64 else np.float32)
        return self._table.add(np.resize(reals, round_up(matrix.size, 2)).view(np.int64))


def product_operations(bank: Bank) -> float:
    """The floating-point operations in a layer's products; for a direct layer, as if tiled."""
    if _cheapest(bank)[0] == "spectral":
        points = 4.0 * (bank.lags // 2 + 1)
    else:
        points = float(_live_phases(bank).sum()) / bank.column_phases
    return 3 * bank.groups * bank.rows**2 * bank.columns * points


def _live_phases(bank: Bank) -> NDArray[np.int64]:
    """For each point, how many column phases there are up to the last that adds to its products."""
    if bank.column_phases == 1 or _PIECE % bank.column_phases or bank.rows <= 2 * _LANES:
        return np.full(point_count(*bank.taps), bank.column_phases)
    adds = np.ones((1, 1), bool)  # [phase, point]
    for size, phases, taps in zip(bank.kernel, bank.phases, bank.taps, strict=True):
        own = np.ones((phases, point_count(taps)), bool)
        if taps <= TOOM_COOK_TAPS:  # its last point is the last tap, and the partner of its first
            own[size - phases * (taps - 1) :, [0, -1]] = False
        adds = np.kron(adds, own)
    return np.asarray(len(adds) - adds[::-1].argmax(0))


def _cheapest(bank: Bank) -> tuple[Kind, float]:
    """A method and its cycles with AVX-512: mostly within 30% of the times that were fitted."""
    return min(((kind, of(bank)) for kind, of in _COSTS.items()), key=itemgetter(1))


def _direct_cost(bank: Bank, sliced: bool) -> float:
    """A vector's lanes are groups, or with `sliced` the channels along one group's columns."""
    units, columns = math.ceil(bank.groups / _LANES), bank.columns
    if sliced:
        units, columns = bank.groups, round_up(columns, _LANES * bank.column_phases) // _LANES
    vectors = columns * bank.tap_count
    each_pair = 2.5 * vectors * bank.tap_count + (17 + 2 * sliced) * bank.lags
    return units * bank.rows * (bank.rows * each_pair + 44 * vectors)


def _tiled_cost(bank: Bank) -> float:
    """A vector's lanes are rows."""
    if max(bank.taps, default=1) > _LONGEST_TRANSFORM:
        return math.inf
    vectors, taps = math.ceil(bank.rows / _LANES), sum(bank.taps)
    lines = 0.8 * bank.rows * bank.columns + 42 * (bank.rows + bank.columns)
    transforms = taps * (0.28 * bank.rows * vectors + 0.2 * bank.columns * (vectors + 0.5))
    points = point_count(*bank.taps)
    uncached = 1 + min(points, 20_000) / 8000  # a tile has every point
    values = 4 * _LANES * points * vectors * bank.columns  # bytes
    if 2 * values > LAYER_LIMIT and points > bank.lags:  # spectra take less
        return math.inf
    return bank.groups * (points * uncached * (lines * vectors + transforms) + 500) + _fresh(values)


def _spectral_cost(bank: Bank) -> float:
    """A vector's lanes are series, and then frequencies."""
    series, pairs = bank.rows * bank.columns, bank.rows * (bank.rows + 1) // 2
    vectors = sum(_vectors(bank.groups * count) for count in (series, pairs))
    transforms = vectors * (bank.lags * (10 + 3.5 * math.log2(bank.lags)) + 1850) + 40 * bank.lags
    bands = bank.lags // (2 * _LANES) + 1
    singly = bank.row_phases * bank.column_phases > 1 or bank.tap_count < _LANES
    moved = 3.6 * singly * bank.groups * series * bank.tap_count
    products = bank.groups * bands * (8 + series * (4.5 * bank.rows + 7))
    return transforms + products + moved + _fresh(8 * _LANES * bands * series)


def _fresh(values: float) -> float:
    """With this many bytes of them, the workspace is too large to be kept."""
    return 6 * values * (values > 1 << 27)


def _vectors(series: int) -> float:
    return math.ceil(series / _LANES) if 4 * series > _LANES else 0.5


_COSTS: dict[Kind, Callable[[Bank], float]] = {
    "direct": partial(_direct_cost, sliced=False),
    "sliced": partial(_direct_cost, sliced=True),
    "tiled": _tiled_cost,
    "spectral": _spectral_cost,
}
