"""Back end "torch": PyTorch operations on any device. Small layers that are alike run together."""

from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from frame_kernels.backends.pytorch.correlation import Scratch
from frame_kernels.backends.pytorch.layers import run_layers
from frame_kernels.core import reference
from frame_kernels.core.plan import Buffers, Launch, Plan

# Of the layers that run together: on the CPU they stay in cache, and elsewhere they save launches.
_CPU_ENTRIES, _DEVICE_ENTRIES = 1 << 21, 1 << 23


def check(device: torch.device) -> None:
    """It runs wherever PyTorch does."""


def prepare(plan: Plan) -> Launch:
    add = adder(plan, range(len(plan.layers)))

    def launch(weights: Sequence[Tensor], buffers: Buffers, strength: float) -> None:
        buffers.total.zero_()
        add(weights, buffers, strength)

    return launch


def adder(plan: Plan, indices: Iterable[int]) -> Launch:
    """Computes these of the plan's layers, and adds them to the total."""
    batches = _batches(plan, indices)

    def launch(weights: Sequence[Tensor], buffers: Buffers, strength: float) -> None:
        scratch = Scratch(plan.real, plan.device)
        with torch.no_grad(), torch.autocast(plan.device.type, enabled=False):
            for batch in batches:
                layers, own = [plan.layers[i] for i in batch], [weights[i] for i in batch]
                penalties = run_layers(layers, own, plan.form, buffers, strength, scratch)
                first = layers[0]
                torch.unbind_copy(penalties, out=[buffers.penalties[index] for index in batch])
                values = reference.weighted(penalties, first.share, first.pull, first.ceiling)
                buffers.total.add_(values.sum(), alpha=strength)

    return launch


def _batches(plan: Plan, indices: Iterable[int]) -> list[list[int]]:
    alike: dict[Hashable, list[list[int]]] = {}
    most = _CPU_ENTRIES if plan.device.type == "cpu" else _DEVICE_ENTRIES
    for index in indices:
        x = plan.layers[index]
        key = (x.bank, x.bounds, x.follows, x.share, x.pull, x.ceiling, x.gradient_start >= 0)
        batches = alike.setdefault(key, [])
        entries = x.bank.groups * x.bank.rows * x.bank.columns * x.bank.lags
        if not batches or (len(batches[-1]) + 1) * entries > most:
            batches.append([])
        batches[-1].append(index)
    return [batch for batches in alike.values() for batch in batches]
