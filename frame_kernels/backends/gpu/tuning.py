"""Which kernel and tiles a plan gets: those of a fixed table, or the fastest on its weights."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from frame_kernels.backends.gpu import launch as gpu
from frame_kernels.backends.gpu.items import Tiles
from frame_kernels.backends.gpu.self_check import self_check
from frame_kernels.backends.native import Unavailable
from frame_kernels.core import timing
from frame_kernels.core.graphs import is_capturing
from frame_kernels.core.job import Form
from frame_kernels.core.plan import Launch, Plan

BUDGET = 10.0  # seconds for one plan, beyond compiling
ROUNDS = 7
_SPREAD = 4  # between candidates' first calls: tiles of half the size make four times the items
_NOISE = 1.5  # between one candidate's calls
_GAIN = 0.97  # a smaller one is noise, for which the table's choice is not given up

# For Triton.
LARGE = Tiles(size=128, small=64, depth=64, warps=4, stages=3)  # two blocks fit an H100's SM
SMALL = Tiles(size=64, small=64, depth=64, warps=4, stages=3)
FULL_PRECISION = Tiles(size=64, small=64, depth=16, warps=8, stages=2)
INTERPRETED = Tiles(size=64, small=32, depth=16, warps=1, stages=1)

TRITON_TILES = [LARGE, SMALL]  # for float16 operands

CUDA_TILES = {
    torch.float16: [Tiles(128, 64, 32, 8, 4), Tiles(128, 64, 32, 4, 4)],
    torch.float32: [Tiles(64, 64, 32, 4, 3)],
    torch.float64: [Tiles(64, 64, 16, 4, 3)],
}
"""What ``launch.cu`` is built for, by operand; the first is the default, and the only one for
the forms "distance" and "step".
"""


def triton_tiles(platform: str, architecture: int | str, operand: torch.dtype) -> Tiles:
    if platform == "interpreter":
        return INTERPRETED
    if operand != torch.float16:
        return FULL_PRECISION
    return LARGE if architecture in (90, 100) else SMALL  # elsewhere LARGE spills


class Candidate(NamedTuple):
    """A GPU back end that takes `tiles` for this type of operand."""

    module: ModuleType
    operand: torch.dtype
    tiles: Tiles

    def prepare(self, plan: Plan) -> Launch:
        def tiles_for(device: torch.device, operand: torch.dtype) -> Tiles:
            # The precision can change between a forward and its backward.
            usual: Tiles = self.module.tile_choices(device, operand, plan.form)[0]
            return self.tiles if operand == self.operand else usual

        return gpu.prepare(plan, tiles_for, self.module.run)


def is_on() -> bool:
    """Not among ranks: a gradient that they do not average must be the same on each, to the bit."""
    return torch.backends.cudnn.benchmark and not (
        dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    )


def applies_to(plan: Plan) -> bool:
    return is_on() and plan.form != "step" and not is_capturing(plan.device)


def candidates(module: ModuleType, plan: Plan) -> list[Candidate]:
    """Those that compile and pass the self-check, the table's first."""
    operand, found = gpu.operand_dtype(plan.real, plan.device), []
    usual, *others = module.tile_choices(plan.device, operand, plan.form)
    for candidate in (Candidate(module, operand, tiles) for tiles in others):
        with suppress(torch.OutOfMemoryError):
            found += [candidate] * _works(candidate, plan.device, plan.dtype, plan.form)
    return [Candidate(module, operand, usual), *found]


def fastest(
    launches: Sequence[Launch], plan: Plan, weights: Sequence[Tensor], gradient: bool
) -> int | None:
    """Its index, if any was timed. They take turns, after a first call that builds their tables."""
    buffers = plan.buffers(gradient)
    calls = {i: functools.partial(x, weights, buffers, 1.0) for i, x in enumerate(launches)}
    best = _best_times(calls, plan.device)
    return min(best, key=lambda index: best[index] * (_GAIN if index == 0 else 1), default=None)


def _best_times(
    calls: Mapping[int, Callable[[], object]], device: torch.device
) -> dict[int, float]:
    """A first call is slow with its tables, so it says little of how many turns will fit."""
    best: dict[int, float] = {}
    last: dict[int, float] = {}
    calls = dict(calls)
    spent = untried = 0.0  # the second is what the first call of any candidate might take
    for turn in range(ROUNDS):
        for index, call in list(calls.items()):
            try:
                for _ in range(1 if turn else 2):
                    if spent + (_NOISE * last[index] if index in last else untried) > BUDGET:
                        del calls[index]
                        break
                    last[index] = timing.seconds(call, device)
                    spent, untried = spent + last[index], untried or _SPREAD * last[index]
                else:
                    best[index] = min(best.get(index, math.inf), last[index])
            except (torch.OutOfMemoryError, ValueError):  # other tiles can need a larger workspace
                del calls[index]
                best.pop(index, None)
    return best


@functools.cache
def _works(candidate: Candidate, device: torch.device, dtype: torch.dtype, form: Form) -> bool:
    try:
        self_check(candidate, device, dtype, form)
    except Unavailable:
        return False
    return True
