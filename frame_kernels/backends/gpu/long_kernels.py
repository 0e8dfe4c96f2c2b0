"""Leaves a GPU kernel's long layers to torch's FFT, whose cost is n log n in the taps."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from frame_kernels.backends.pytorch.correlation import takes_fft
from frame_kernels.backends.pytorch.launch import adder
from frame_kernels.core.geometry import Bank
from frame_kernels.core.plan import Buffers, Launch, Plan, round_up


def short_layers(plan: Plan) -> list[int]:
    """Those that are for the kernel."""
    banks = [layer.bank for layer in plan.layers]
    return [i for i, bank in enumerate(banks) if not (takes_fft(bank.taps) and _is_long(bank))]


def only(plan: Plan, short: list[int]) -> Plan:
    """Its layers keep their places in the row sums and the gradient."""
    return replace(plan, layers=tuple(plan.layers[index] for index in short))


def joined(plan: Plan, short: list[int], kernel: Launch) -> Launch:
    """From a `kernel` for the `short` layers alone."""
    long = sorted(set(range(len(plan.layers))) - set(short))
    if not long:
        return kernel
    add_long = adder(plan, long)
    # Slices, since a tensor of indices would have to be uploaded, and kept for a CUDA graph.
    gaps = enumerate(itertools.pairwise([-1, *long, len(plan.layers)]))
    runs = [(slice(a + 1, b), slice(a + 1 - n, b - n)) for n, (a, b) in gaps if a + 1 < b]

    def launch(weights: Sequence[Tensor], buffers: Buffers, strength: float) -> None:
        penalties = buffers.penalties.new_empty(len(short))
        kernel([weights[index] for index in short], buffers._replace(penalties=penalties), strength)
        for place, own in runs:
            buffers.penalties[place] = penalties[own]
        add_long(weights, buffers, strength)

    return launch


def _is_long(bank: Bank) -> bool:
    """In seconds, from an H100's data sheet; not measured. A tile's padding is multiplied too."""
    rows = round_up(bank.groups * bank.rows, 64) * round_up(bank.rows, 64)
    kernel = 1.5 * rows * round_up(bank.columns, 32) * bank.tap_count**2 / 2e14
    entries = bank.groups * bank.rows * bank.lags
    moved = 100 * entries * (bank.rows + bank.columns) / 2e12
    return 4e-4 + moved + 4 * entries * bank.rows * bank.columns / 2e13 < kernel
