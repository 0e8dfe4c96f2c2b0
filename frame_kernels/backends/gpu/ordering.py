"""Puts a launch's items in the order that keeps a GPU busy, by simulating the launch.

The order changes no result. Any order that keeps each layer's stages in sequence is safe.
"""

import heapq
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from frame_kernels.backends.gpu.items import PRODUCTS, ItemRecord

BLOCKS = 264  # two on each multiprocessor of an H100; a smaller GPU only waits less
MOVERS = 0.3  # the share of blocks that move memory while the others have products to do
MARGIN = 4.0  # microseconds by which a stage may be late before another waits for it


class Timed(NamedTuple):
    microseconds: float  # an estimate
    item: ItemRecord


Stages = Sequence[Sequence[Timed]]


def order(layers: Sequence[Stages]) -> list[ItemRecord]:
    """Of the items that would not wait, the next is the one with the longest chain behind it."""
    layers = [[sorted(s, key=lambda timed: -timed.microseconds) for s in x] for x in layers]
    chains = [
        [*itertools.accumulate((s[0].microseconds + MARGIN for s in stages[:0:-1]), initial=0.0)]
        for stages in layers
    ]
    stage, taken = [0] * len(layers), [0] * len(layers)
    starts, ends = [0.0] * len(layers), [0.0] * len(layers)  # of each layer's present stage
    blocked = [(0.0, layer) for layer in range(len(layers))]  # until when
    movers: list[tuple[float, int]] = []
    products: list[tuple[float, int]] = []
    running = [(0.0, False)] * BLOCKS  # until when, and whether it moves memory
    moving, queue = 0, []

    def offer(layer: int) -> None:
        time, item = layers[layer][stage[layer]][taken[layer]]
        ready = products if item.kind in PRODUCTS else movers
        heapq.heappush(ready, (-time - chains[layer][-1 - stage[layer]], layer))

    while blocked or movers or products:
        now, moved = running[0]
        moving -= moved
        while blocked and (blocked[0][0] + MARGIN <= now or not (movers or products)):
            offer(heapq.heappop(blocked)[1])
        moves = bool(movers) and (not products or moving < MOVERS * BLOCKS)
        _, layer = heapq.heappop(movers if moves else products)
        items = layers[layer][stage[layer]]
        time, item = items[taken[layer]]
        queue.append(item)
        end = max(now, starts[layer]) + time
        ends[layer] = max(ends[layer], end)
        heapq.heapreplace(running, (end, moves))
        moving += moves
        taken[layer] += 1
        if taken[layer] < len(items):
            offer(layer)
        elif stage[layer] + 1 < len(layers[layer]):
            stage[layer], taken[layer], starts[layer] = stage[layer] + 1, 0, ends[layer]
            heapq.heappush(blocked, (ends[layer], layer))
    return queue
