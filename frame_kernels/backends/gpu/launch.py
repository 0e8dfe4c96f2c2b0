"""What the two GPU back ends share: the choice of operands, the tables, and memory for a launch."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from frame_kernels.backends.gpu.items import Tiles
from frame_kernels.backends.gpu.schedule import (
    FROM_SIGNS,
    UP_TO_SIGNS,
    WHOLE,
    Batch,
    Schedule,
    make_schedule,
)
from frame_kernels.backends.native import Unavailable
from frame_kernels.backends.records import Addresses
from frame_kernels.core.plan import MEMORY_BUDGET, Buffers, Launch, LayerPlan, Plan
from frame_kernels.core.precision import predates_tf32

OFFSET_LIMIT = 1 << 31
_KEPT_UPLOADS = 32  # per plan


class Arguments(NamedTuple):
    """Everything that one launch needs."""

    plan: Plan
    schedule: Schedule
    batch: Batch
    tiles: Tiles
    operand: torch.dtype
    words: Tensor
    addresses: Tensor
    workspace: Tensor
    counters: Tensor
    buffers: Buffers
    strength: float
    stream: int


def check_capability(device: torch.device) -> None:
    if torch.cuda.get_device_capability(device) < (7, 0):
        raise Unavailable("it needs compute capability 7.0 or later")


def precision() -> str:
    """The setting that chooses the GPU kernels' operands. Each has its own self-check."""
    return torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined, no-any-return]


def operand_dtype(real: torch.dtype, device: torch.device) -> torch.dtype:
    """Scaled float16 has TF32's mantissa, so it is used where cuDNN may use TF32."""
    rounds = real == torch.float32 and precision() == "tf32" and not predates_tf32(device)
    return torch.float16 if rounds else real


def current_stream(device: torch.device) -> int:
    """Simulated kernels run on the CPU, which has none."""
    return torch.cuda.current_stream(device.index).cuda_stream if device.type == "cuda" else 0


def prepare(
    plan: Plan,
    tiles_for: Callable[[torch.device, torch.dtype], Tiles],
    run: Callable[[Arguments], object],
) -> Launch:
    device = plan.device
    index = device.index if device.type == "cuda" else -1
    addresses, uploads = Addresses(plan), _Uploads(device)
    # The kernels' offsets have 32 bits. Only a sparse view can pass that, and it is copied.
    far = [i for i, layer in enumerate(plan.layers) if layer.last_offset >= OFFSET_LIMIT]
    layers = [_as_cloned(layer) if i in far else layer for i, layer in enumerate(plan.layers)]
    plan, steps = replace(plan, layers=tuple(layers)), plan.form == "step"

    @functools.cache
    def scheduled(operand: torch.dtype, gradient: bool, kinds: range) -> tuple[Tiles, Schedule]:
        tiles = tiles_for(device, operand)
        return tiles, make_schedule(plan, tiles, operand, gradient, kinds)

    @functools.cache
    def may_keep(operand: torch.dtype) -> bool:
        try:
            schedule = scheduled(operand, True, UP_TO_SIGNS)[1]
        except ValueError:  # too large to differentiate, which only a backward need hear
            return False
        return len(schedule.batches) == 1 and schedule.workspace <= MEMORY_BUDGET

    def launch(weights: Sequence[Tensor], buffers: Buffers, strength: float) -> None:
        operand, gradient = operand_dtype(plan.real, device), steps or buffers.gradient is not None
        kinds, kept = WHOLE, buffers.signs
        if kept and gradient:  # the workspace, the sums, and an empty operand
            kinds, operand, buffers = FROM_SIGNS, kept[2].dtype, buffers._replace(sums=kept[1])
        elif kept is not None and not gradient and may_keep(operand):
            kinds, gradient = UP_TO_SIGNS, True
        tiles, schedule = scheduled(operand, gradient, kinds)
        pointers = tuple(addresses.of(weights))
        clones = {i: weights[i].detach().clone() for i in far}
        if clones:
            pointers = tuple(clones.get(i, w).data_ptr() for i, w in enumerate(weights))
        with torch.cuda.device(index):
            stream = current_stream(device)
            capturing = index >= 0 and torch.cuda.is_current_stream_capturing()
            if kept and kinds is FROM_SIGNS:
                workspace = kept[0]
            else:
                workspace = torch.empty(schedule.workspace, dtype=torch.uint8, device=device)
            # It and the counters come from torch's allocator, so no two streams share them, and a
            # graph clears the counters at every replay.
            memory = (
                uploads.get((operand, gradient, kinds), schedule.words, stream, capturing),
                uploads.get(pointers, pointers, stream, capturing),
                workspace,
                torch.zeros(schedule.counters, dtype=torch.int32, device=device),
            )
            for batch in schedule.batches:
                run(
                    Arguments(
                        plan, schedule, batch, tiles, operand, *memory, buffers, strength, stream
                    )
                )
        if kept is not None and kinds is UP_TO_SIGNS:
            kept += [workspace, buffers.sums.clone(), workspace.new_empty(0, dtype=operand)]
        if steps:
            for i, clone in clones.items():
                weights[i].detach().copy_(clone)

    return launch


def _as_cloned(layer: LayerPlan) -> LayerPlan:
    """Not `Plan.cloned`, as a step's gradient strides are those of the sparse view."""
    dense = torch.empty_strided(layer.shape, layer.strides, device="meta").clone().stride()
    return layer._replace(strides=dense, gradient_strides=dense)


_captured: dict[int, Tensor] = {}
"""Tables that a CUDA graph reads. Nothing tells us when a graph dies, so they stay for good."""


class _Uploads:
    """Tables on the device, copied without a host sync and only when they are new.

    Each stream has its own copy, which is then ordered with its launches and safe to free.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tables: dict[tuple[Hashable, int], Tensor] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, values: ArrayLike, stream: int, capturing: bool) -> Tensor:
        with self._lock:
            if capturing:
                return self._for_graph(key, values)
            table = self._tables.pop((key, stream), None)
            if table is None:
                table = self._upload(values)[0]
                if len(self._tables) >= _KEPT_UPLOADS:
                    del self._tables[next(iter(self._tables))]  # the least recently used
            self._tables[key, stream] = table
            return table

    def _for_graph(self, key: Hashable, values: ArrayLike) -> Tensor:
        """A copy from the warm-up, which ``torch.cuda.graph`` waits for; or the graph's own."""
        warm = [table for (other, _), table in self._tables.items() if other == key]
        tensors = warm[-1:] or self._upload(values)
        _captured.update({id(tensor): tensor for tensor in tensors})
        return tensors[0]

    def _upload(self, values: ArrayLike) -> list[Tensor]:
        host = torch.from_numpy(np.array(values))
        if self._device.type == "cuda":
            host = host.pin_memory()
        return [host.to(self._device, non_blocking=True), host]
