"""One step of the constraint, for layers that are treated alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from frame_kernels.core.geometry import Bank, bank_of
from frame_kernels.core.job import BackendName, Bounds, Job, LayerSpec
from frame_kernels.model.layer import Layer
from frame_kernels.runtime.step import prepare, step
from frame_kernels.training.gauge import Gauge

_TIGHT = 1.1  # up to this B / A, every eigenvalue is pulled to the middle, which needs no gauge
_SMALL_PASSES, _MOST_PASSES = 4, 12
_PASSES_PER_PUSH = 6  # for a step as large as the bound's root, were all of it in one direction
_WORK = 2e9  # multiplications in one step, up to which more passes are the default
# An optimizer with momentum pushes the same way again. Under Adam at 3e-3, repeating this much of
# the last correction took a small ResNet's spectra from within 24% of a tight frame to within 9%.
_REPEATED = 0.9


class Treatment(NamedTuple):
    tight: bool
    passes: int
    predicts: bool

    @classmethod
    def of(cls, bank: Bank, bounds: Bounds, passes: int) -> "Treatment":
        tight, predicts = bounds.upper <= _TIGHT * bounds.lower, passes > 1
        if bank.tap_count == 1 and not tight:  # one pass takes its ends just where they belong
            return cls(tight, 1, False)
        # A matrix converges quadratically, and a bank far from square nearly as fast.
        if bank.tap_count == 1 or (tight and bank.columns >= 2 * bank.rows):
            passes = -(-passes // 2)
        return cls(tight, passes, tight and bank.tap_count > 1 and predicts)


def default_passes(banks: Sequence[Bank], bounds: Sequence[Bounds], entry_step: float) -> int:
    """All that a small model can afford; for a large one, what steps of this size need."""
    work = sum(x.groups * x.rows**2 * x.columns * x.lags for x in banks)
    affordable = max(1, int(_WORK / max(work, 1)))
    if affordable >= _SMALL_PASSES:
        return _SMALL_PASSES
    sizes = [
        x.rows * x.columns * x.tap_count / pair.upper for x, pair in zip(banks, bounds, strict=True)
    ]
    needed = math.ceil(_PASSES_PER_PUSH * entry_step * math.sqrt(max(sizes)))
    return max(affordable, min(needed, _MOST_PASSES))


class Pull:
    def __init__(
        self,
        layers: Sequence[Layer],
        bounds: Sequence[Bounds],
        treatment: Treatment,
        backend: BackendName,
    ) -> None:
        specs = [
            LayerSpec(layer.label, layer.geometry, Bounds(pair.middle, pair.middle))
            for layer, pair in zip(layers, bounds, strict=True)
        ]
        self._job, self._bounds = Job(tuple(specs), "layers", backend, "step"), bounds
        self._treatment = treatment
        self._gauges: list[Gauge] = []
        self._undoings: list[Tensor] = []  # each weight before its last correction, less after

    def check(self, weights: Sequence[Tensor]) -> None:
        prepare(self._job, weights)

    def __call__(self, weights: list[Tensor]) -> None:
        tight, passes, predicts = self._treatment
        if not predicts:
            step(self._job, weights, [] if tight else self._factors(weights), passes)
            return
        before, self._undoings = self._undoings, []  # an interrupt leaves none
        if before:
            torch._foreach_mul_(before, _REPEATED)
            torch._foreach_sub_(weights, before)
            torch._foreach_add_(before, weights)
        else:
            before = [weight.clone() for weight in weights]
        step(self._job, weights, passes=passes)
        torch._foreach_sub_(before, weights)
        # A run that diverged may go on from a checkpoint.
        self._undoings = [undoing.nan_to_num_(0, 0, 0) for undoing in before]

    def _factors(self, weights: Sequence[Tensor]) -> list[Tensor]:
        factors = []
        for index, (spec, weight) in enumerate(zip(self._job.specs, weights, strict=True)):
            with torch.autocast(weight.device.type, enabled=False):
                if index == len(self._gauges):
                    bank = bank_of(weight.shape, spec.geometry)
                    self._gauges.append(Gauge(bank, self._bounds[index], weight))
                factors.append(self._gauges[index].factors(weight, self._treatment.passes))
        return factors
