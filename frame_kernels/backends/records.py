"""A plan as one array of 64-bit words, in the layout of ``csrc/plan.h``, for compiled kernels."""

from collections.abc import Sequence
from typing import NamedTuple, get_type_hints

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from frame_kernels.core.geometry import Bank
from frame_kernels.core.plan import Buffers, LayerPlan, Plan


class LayerRecord(NamedTuple):
    """``struct LayerRecord``. Fields that end in `_at` are positions in the table."""

    groups: int
    rows: int
    columns: int
    taps_0: int
    taps_1: int
    taps_2: int
    row_phases: int
    column_phases: int
    weight_group: int
    weight_row: int
    weight_column: int
    weight_taps_at: int
    gradient_group: int
    gradient_row: int
    gradient_column: int
    gradient_taps_at: int
    gradient_start: int
    row_start: int
    positions_at: int  # [taps]: the lag from tap t to tap u is centre + positions[u] - positions[t]
    lower: float
    upper: float
    share: float
    pull: float
    ceiling: int
    follows: int


def words(records: Sequence[NamedTuple]) -> NDArray[np.int64]:
    """Records of one type as C structs: an int64_t for each int, and a double for each float."""
    types = get_type_hints(type(records[0]))
    layout = [(name, {int: np.int64, float: np.float64}[kind]) for name, kind in types.items()]
    return np.array(list(records), layout).view(np.int64)


class Table:
    """Starts with a plan's layer records; a back end appends arrays of its own."""

    def __init__(self, plan: Plan) -> None:
        self._arrays: list[NDArray[np.int64]] = []
        self._positions: dict[bytes, int] = {}
        self._size = len(plan.layers) * len(LayerRecord._fields)
        self._layers = words([self._record(layer) for layer in plan.layers])

    def add(self, values: ArrayLike) -> int:
        """Appends `values`, unless an equal array is there, and returns its position."""
        array = np.asarray(values, np.int64).ravel()
        position = self._positions.setdefault(array.tobytes(), self._size)
        if position == self._size:
            self._arrays.append(array)
            self._size += array.size
        return position

    def array(self) -> NDArray[np.int64]:
        return np.concatenate([self._layers, *self._arrays])

    def _record(self, layer: LayerPlan) -> LayerRecord:
        bank = layer.bank
        taps = three_axes(bank.taps)
        weight = bank.addressing(layer.strides)
        gradient = bank.addressing(layer.gradient_strides)
        return LayerRecord(
            *(bank.groups, bank.rows, bank.columns, *taps, bank.row_phases, bank.column_phases),
            *(weight.group, weight.row, weight.column, self.add(weight.taps)),
            *(gradient.group, gradient.row, gradient.column, self.add(gradient.taps)),
            *(layer.gradient_start, layer.row_start, self.add(positions(bank))),
            *(layer.bounds.lower, layer.bounds.upper, layer.share, layer.pull),
            *(int(layer.ceiling), int(layer.follows)),
        )


def positions(bank: Bank) -> NDArray[np.int64]:
    """Each tap's place on the grid of lags."""
    taps = three_axes(bank.taps)
    return np.ravel(np.ravel_multi_index(tuple(np.indices(taps)), [2 * t - 1 for t in taps]))


def three_axes(taps: Sequence[int]) -> tuple[int, int, int]:
    first, second, third = (1, 1, 1, *taps)[-3:]
    return first, second, third


class Addresses:
    """The addresses of a plan's weights, checked against their storage whenever they move."""

    def __init__(self, plan: Plan) -> None:
        self._layers = plan.layers
        self._checked: list[int] = []

    def of(self, weights: Sequence[Tensor]) -> list[int]:
        addresses = [weight.data_ptr() for weight in weights]
        if addresses != self._checked:
            for layer, weight in zip(self._layers, weights, strict=True):
                _check_storage(layer, weight)
            self._checked = addresses
        return addresses


def buffer_addresses(buffers: Buffers) -> list[int]:
    """``struct Buffers``."""
    return [0 if buffer is None else buffer.data_ptr() for buffer in buffers[:5]]


def _check_storage(layer: LayerPlan, weight: Tensor) -> None:
    end = weight.storage_offset() + layer.last_offset + 1
    if end * weight.itemsize > weight.untyped_storage().nbytes():
        raise ValueError(
            f"the memory of {layer.label} has been freed, as sharding and offloading do; "
            "call the regularizer while the weight is in place."
        )
