"""Back end "cpu": plans the fused C++ kernel and calls it once for all layers."""

import math
import os
import threading
from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor

from frame_kernels.backends import native
from frame_kernels.backends.cpu_methods import Methods
from frame_kernels.backends.records import Addresses, Table, buffer_addresses, words
from frame_kernels.core.job import Form
from frame_kernels.core.plan import MEMORY_BUDGET, Buffers, Launch, LayerPlan, Plan, check_workspace
from frame_kernels.core.precision import cpu_may_round

_KEPT_WORKSPACE = 256 << 20  # bytes for every 8 threads; a larger one is freed after each call

_local = threading.local()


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
    module, build = native.load("_cpu"), instruction_set()
    rounds = plan.dtype == torch.float32 and cpu_may_round() and module.multiplies_pairs(build)
    methods = Methods(table, plan.real, rounds)
    methods_at = table.add(words([methods.of(layer) for layer in plan.layers]))
    kernel = module.Kernel(
        table.array().tobytes(),
        len(plan.layers),
        methods_at,
        plan.row_count,
        plan.gradient_size * plan.real.itemsize,
        plan.real == torch.float64,
        get_args(Form).index(plan.form),
        build,
    )
    for index, layer in enumerate(plan.layers):
        check_workspace(layer.label, kernel.layer_workspace(index))
    addresses = Addresses(plan)
    keeps = kernel.sign_bytes() <= MEMORY_BUDGET

    def launch(weights: Sequence[Tensor], buffers: Buffers, strength: float) -> None:
        if copies:
            weights = [w.to(plan.real, copy=copy) for w, copy in zip(weights, copied, strict=True)]
        threads = torch.get_num_threads()  # also gives a new thread torch's OpenMP settings
        signs = buffers.signs if keeps else None
        if signs is not None and buffers.gradient is None:
            signs.append(torch.empty(kernel.sign_bytes(), dtype=torch.uint8, device="cpu"))
        # Taken away meanwhile, since a signal handler may run, and call the kernel too.
        workspace, size = vars(_local).pop("workspace", None), kernel.workspace(threads)
        if workspace is None or workspace.numel() < size:
            del workspace
            workspace = torch.empty(size, dtype=torch.uint8, device="cpu")
        kernel.run(
            addresses.of(weights),
            buffer_addresses(buffers),
            strength,
            workspace.data_ptr(),
            threads,
            signs[0].data_ptr() if signs else 0,
            threading.current_thread() is threading.main_thread(),  # which alone handles signals
        )
        if workspace.numel() <= _KEPT_WORKSPACE * math.ceil(threads / 8):
            _local.workspace = workspace

    return launch


def _needs_dense_copy(layer: LayerPlan) -> bool:
    """Where following bounds couple groups, the kernel reads weight and gradient side by side."""
    return layer.follows and layer.bank.groups > 1 and layer.strides != layer.gradient_strides
