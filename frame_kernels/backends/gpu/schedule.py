"""A plan as a queue of the work items of `items`, which the Triton and the CUDA kernel both read.

Blocks take items in order from an atomic ticket counter. An item waits for a counter that only
earlier items raise, so the queue drains however few blocks are resident.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from frame_kernels.backends.gpu.items import (
    ALIGNMENT,
    ItemKind,
    ItemRecord,
    RowArray,
    Tiles,
    UnitRecord,
    Words,
)
from frame_kernels.backends.gpu.layer_work import LayerWork, launch_time
from frame_kernels.backends.gpu.ordering import Stages, order
from frame_kernels.backends.records import Table
from frame_kernels.core.plan import MEMORY_BUDGET, Plan, round_up

WHOLE = range(len(ItemKind))
# Two launches over one workspace, for row sums, whose coefficients come only with backward.
UP_TO_SIGNS, FROM_SIGNS = range(ItemKind.HINGE + 1), range(ItemKind.HINGE, len(ItemKind))


class Batch(NamedTuple):
    """The items of one launch."""

    items_at: int
    item_count: int
    ticket: int  # its counter


class Schedule(NamedTuple):
    words: NDArray[np.int32]  # starts with the plan's layer records, which have 64-bit fields
    batches: list[Batch]
    counters: int
    workspace: int  # bytes

    def items(self, batch: Batch) -> list[ItemRecord]:
        words = self.words[batch.items_at :][: batch.item_count * len(ItemRecord._fields)]
        return [ItemRecord(*record) for record in words.reshape(batch.item_count, -1).tolist()]

    def unit_of(self, item: ItemRecord) -> UnitRecord:
        return UnitRecord(*self.words[item.unit_at :][: len(UnitRecord._fields)].tolist())


def make_schedule(
    plan: Plan, tiles: Tiles, operand: torch.dtype, gradient: bool, kinds: range = WHOLE
) -> Schedule:
    words = Words(Table(plan).array().view(np.int32))
    reals = len(RowArray) * plan.row_count + len(plan.layers)
    start = end = workspace = round_up(reals * plan.real.itemsize, ALIGNMENT)
    whole_time = launch_time([layer.bank for layer in plan.layers])
    dtypes, squares = (operand, plan.real), plan.form != "hinge"
    launches: list[list[Stages]] = [[]]
    for index, layer in enumerate(plan.layers):
        differentiate = gradient and layer.gradient_start >= 0
        work = LayerWork(index, layer, tiles, dtypes, squares, differentiate, whole_time)
        if end + work.workspace > MEMORY_BUDGET and launches[-1]:
            launches.append([])
            end = start
        launches[-1].append(work.stages(words, end, kinds))
        end += work.workspace
        workspace = max(workspace, end)
    queues = [order(layers) for layers in launches]
    queues[-1].append(ItemRecord(ItemKind.FINISH, after=len(plan.layers)))
    batches = [
        Batch(words.add(queue), len(queue), ticket)
        for ticket, queue in enumerate(queues, 1 + len(plan.layers))
    ]
    return Schedule(words.array(), batches, batches[-1].ticket + 1, workspace)
