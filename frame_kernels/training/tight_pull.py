"""Pulls every eigenvalue to the middle of tight bounds."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from frame_kernels.core.geometry import Bank
from frame_kernels.core.job import Bounds
from frame_kernels.training.pull import Pull, work

_TIGHT = 1.1  # up to this B / A, every eigenvalue is pulled to the middle, which needs no gauge
_MOST_PASSES = 32
# A kernel cannot follow most of a Newton-Schulz step, as that would widen it. A long step makes up
# for that in the slow directions, and the usual one after it takes out the overshoot in the others.
# At 2, the pair can cycle for ever.
_LONG = 1.5
_STALLED = 0.98  # of the last reading's R: more passes will not help, as with a filter of zeros
# Where the passes aim to leave the spectrum's ends, as a share of the middle. Past the tolerance of
# `project_` it may move a depthwise layer far, and up to this work a pass costs next to nothing.
_NEAR, _NEARER, _SLIGHT = 0.04, 0.015, 1e6
# An optimizer with momentum pushes the same way again. Under Adam at 3e-3, repeating this much of
# the last correction took a small ResNet's spectra from within 24% of a tight frame to within 9%.
_REPEATED = 0.9
_CALM = 20  # steps of a single pass, after which repeating is not worth a copy of the weights


def is_tight(bounds: Bounds) -> bool:
    return bounds.upper <= _TIGHT * bounds.lower


class TightPull(Pull):
    _undoings: Sequence[Tensor] = ()  # each weight before its last correction, less after
    _calm = _CALM

    def _step(self, weights: list[Tensor]) -> int:
        before, self._undoings = list(self._undoings), ()  # an interrupt leaves none
        if before:
            torch._foreach_mul_(before, _REPEATED)
            torch._foreach_sub_(weights, before)
            torch._foreach_add_(before, weights)
        elif self._has_taps and self._calm < _CALM:
            before = [weight.clone() for weight in weights]
        passes = self._converge(weights)
        self._calm = self._calm + 1 if passes == 1 else 0
        if before and self._calm < _CALM:
            torch._foreach_sub_(before, weights)
            # A run that diverged may go on from a checkpoint.
            self._undoings = [undoing.nan_to_num_(0, 0, 0) for undoing in before]
        return passes

    def _converge(self, weights: list[Tensor]) -> int:
        count, passes, most = len(weights), 0, self._passes or _MOST_PASSES
        last = [math.inf] * count
        while count and passes < most:
            if self._has_taps and 2 <= passes < most - 1:
                distances, passes = self._pass(weights, count, strength=_LONG), passes + 2
                self._pass(weights, count)
            else:
                distances, passes = self._pass(weights, count), passes + 1
            if not self._passes:
                read = self._readings[passes].exchange(distances, self._steps)
                # A late reading may be of more layers or of fewer. The rest need the pass.
                read = read[:count] + [math.inf] * (count - len(read))
                layers = zip(self._banks, self._bounds, read, last, strict=False)
                needs = itertools.starmap(_needs_more, layers)
                count, last = self._covering(needs), read
        return passes


def _needs_more(bank: Bank, bounds: Bounds, distance: float, last: float) -> bool:
    """Whether the spectrum's ends may still be far after a pass that started at this R."""
    if distance > _STALLED * last:
        return False
    rows, spread = bank.groups * bank.rows, distance**0.5 / bounds.middle  # a root mean square
    aim = _NEAR if work(bank) > _SLIGHT else _NEARER
    if bank.tap_count == 1:  # a matrix converges quadratically
        return bool(rows * spread**2 > aim)
    return bool(1.5 * rows ** (1 / 3) * spread > aim)  # as measured under Adam and SGD
