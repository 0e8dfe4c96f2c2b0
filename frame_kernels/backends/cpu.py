"""Back end "cpu": plans the fused C++ kernel and calls it once for all layers."""

import math
import os
import threading
from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from frame_kernels.backends import native
from frame_kernels.backends.records import Addresses, Table, buffer_addresses, three_axes, words
from frame_kernels.backends.transforms import dead_zone, point_count, transform
from frame_kernels.core.geometry import Bank
from frame_kernels.core.job import Form
from frame_kernels.core.plan import Buffers, Launch, LayerPlan, Plan, check_workspace, round_up

_KEPT_WORKSPACE = 256 << 20  # bytes for every 8 threads; a larger one is freed after each call
_LONGEST_TRANSFORM = 1024  # taps on one axis; the matrices grow with its square
_LANES = 16

_local = threading.local()


class MethodRecord(NamedTuple):
    """``struct Method`` of ``csrc/cpu/kernel.h``."""

    cost: float
    size: int
    points_0: int = 0  # no points: the direct method
    points_1: int = 0
    points_2: int = 0
    evaluate_0_at: int = 0
    evaluate_1_at: int = 0
    evaluate_2_at: int = 0
    interpolate_0_at: int = 0
    interpolate_1_at: int = 0
    interpolate_2_at: int = 0
    partner_at: int = 0
    dead_norms: float = 0.0
    dead_sums: float = 0.0


def check(device: torch.device) -> None:
    if device.type != "cpu":
        raise native.Unavailable("it needs weights on the CPU")
    native.load("_cpu")


def instruction_set() -> str:
    """The build of the kernel that runs: the best one, or the one in FRAME_KERNELS_ISA."""
    supported: list[str] = native.load("_cpu").instruction_sets()
    name = os.environ.get("FRAME_KERNELS_ISA", supported[0])
    if name not in supported:
        raise ValueError(f"FRAME_KERNELS_ISA is {name!r}; this processor can run {supported}.")
    return name


def prepare(plan: Plan) -> Launch:
    copied = [plan.dtype != plan.real or _needs_dense_copy(layer) for layer in plan.layers]
    plan, copies = plan.cloned([i for i, copy in enumerate(copied) if copy]), any(copied)
    table = Table(plan)
    methods_at = table.add(words([_method(layer, plan.real, table) for layer in plan.layers]))
    kernel = native.load("_cpu").Kernel(
        table.array().tobytes(),
        len(plan.layers),
        methods_at,
        plan.row_count,
        plan.gradient_size * plan.real.itemsize,
        plan.real == torch.float64,
        get_args(Form).index(plan.form),
        instruction_set(),
    )
    for index, layer in enumerate(plan.layers):
        check_workspace(layer.label, kernel.layer_workspace(index))
    addresses = Addresses(plan)

    def launch(weights: Sequence[Tensor], buffers: Buffers, strength: float) -> None:
        if copies:
            weights = [w.to(plan.real, copy=copy) for w, copy in zip(weights, copied, strict=True)]
        threads = torch.get_num_threads()  # also gives a new thread torch's OpenMP settings
        workspace = _workspace(kernel.workspace(threads), threads)
        kernel.run(
            addresses.of(weights),
            buffer_addresses(buffers),
            strength,
            workspace.data_ptr(),
            threads,
        )

    return launch


def _needs_dense_copy(layer: LayerPlan) -> bool:
    """Where following bounds couple groups, the kernel reads weight and gradient side by side."""
    return layer.follows and layer.bank.groups > 1 and layer.strides != layer.gradient_strides


def _workspace(size: int, threads: int) -> Tensor:
    workspace: Tensor | None = getattr(_local, "workspace", None)
    if workspace is None or workspace.numel() < size:
        workspace = torch.empty(size, dtype=torch.uint8, device="cpu")
        if size <= _KEPT_WORKSPACE * math.ceil(threads / 8):
            _local.workspace = workspace
    return workspace


def _method(layer: LayerPlan, real: torch.dtype, table: Table) -> MethodRecord:
    """The cheaper of the direct and the tiled method, with the tables that it needs."""
    bank, size = layer.bank, math.prod(layer.shape)
    direct, tiled = _direct_cost(bank), _tiled_cost(bank)
    if direct <= tiled or max(bank.taps, default=1) > _LONGEST_TRANSFORM:
        return MethodRecord(direct, size)
    axes = [transform(taps) for taps in three_axes(bank.taps)]
    points = [len(axis.partner) for axis in axes]
    partner = np.ravel_multi_index(np.ix_(*(axis.partner for axis in axes)), points)
    dtype = np.float64 if real == torch.float64 else np.float32
    matrices = [axis.evaluate for axis in axes] + [axis.interpolate for axis in axes]
    positions = [
        table.add(np.resize(matrix.astype(dtype), round_up(matrix.size, 2)).view(np.int64))
        for matrix in matrices
    ]
    return MethodRecord._make(
        (tiled, size, *points, *positions, table.add(partner), *dead_zone(real))
    )


def _direct_cost(bank: Bank) -> float:
    """Rough cycles with one group in each vector lane."""
    entries = bank.rows * bank.columns * bank.tap_count
    products = 2 * entries * bank.rows * (bank.tap_count + 1)
    return float(math.ceil(bank.groups / _LANES) * (products + 3 * _LANES * entries))


def _tiled_cost(bank: Bank) -> float:
    """Rough cycles with one row in each vector lane."""
    points = math.prod(point_count(taps) for taps in bank.taps)
    vectors = math.ceil(bank.rows / _LANES)
    products = 0.8 * points * bank.rows * bank.columns * vectors
    transforms = points * (sum(bank.taps) + 8) * (bank.rows + bank.columns) * (vectors + 1)
    moves = 3 * bank.rows * bank.columns * bank.tap_count
    return bank.groups * (products + transforms + moves + 500)
