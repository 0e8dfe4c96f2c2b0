"""Pulls the ends of each spectrum back into wide bounds, as hard as its gauge says."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from frame_kernels.training.gauge import Gauge, Reading
from frame_kernels.training.pull import Pull, work

_MOST_PASSES, _MOST_LOOKS = 16, 4  # after one look, and in one step
# Steps that cross the whole width would otherwise wind the steady pull up without end.
_STEADY_PASSES = 3
_SURPRISE, _NEAR = 0.05, 0.015  # the excess at a first and at a later look that calls for another
_LONGEST_WAIT = 8  # steps from one look to the next
_COSTLY = 2e9  # multiplications in a pass, from which looks are worth saving


class WidePull(Pull):
    """For matrices alone, or for kernels alone."""

    _gauges: Sequence[Gauge] = ()
    _factors: Sequence[Tensor] = ()
    _counts: Sequence[int] = ()  # of each layer's passes
    _wait, _waited = 1, 0

    def __call__(self, weights: list[Tensor]) -> int:
        self._waited += 1
        if self._waited < self._wait:
            return self._run(weights)
        passes = 0
        with torch.autocast(weights[0].device.type, enabled=False):
            self._gauges = self._gauges or list(map(Gauge, self._banks, self._bounds, weights))
            count = len(weights)
            for look in range(1 if self._passes else _MOST_LOOKS):
                excesses = self._look(weights[:count], look)
                passes += self._run(weights)
                count = self._covering(x > (_NEAR if look else _SURPRISE) for x in excesses)
                if not count:
                    break
        return passes

    def _look(self, weights: list[Tensor], look: int) -> list[float]:
        """Sets the passes up to the next look, and returns each layer's excess."""
        steps, most = 0 if look else self._waited, self._passes or _MOST_PASSES
        gauges, has_taps = self._gauges[: len(weights)], self._banks[0].tap_count > 1
        steady = self._passes or _STEADY_PASSES
        values = torch.cat([x.look(w, steps, steady) for x, w in zip(gauges, weights, strict=True)])
        read = None if self._passes else self._readings[look].exchange(values.nan_to_num(0))
        # A late reading may be of more layers or of fewer, and the first ones are yet to come.
        readings = [Reading(*read[i : i + 3]) for i in range(0, len(read), 3)] if read else []
        readings = (readings + [Reading(0, most, 0)] * len(gauges))[: len(gauges)]
        # One pass takes a matrix's ends just where they belong.
        needs = [max(1, math.ceil(min(x.passes, most))) if has_taps else 1 for x in readings]
        backwards = list(itertools.accumulate(reversed(needs), max))
        self._counts = [backwards[-1 - i] for i in map(self._ends.index, self._ends[: len(needs)])]
        saves = has_taps and not look and sum(map(work, self._banks)) > _COSTLY
        leisure = min(x.leisure for x in readings) if saves else 1
        self._wait, self._waited = max(1, int(min(leisure, 2 * self._wait, _LONGEST_WAIT))), 0
        pairs = zip(gauges, self._counts, strict=True)
        self._factors = [gauge.factors(passes, self._wait) for gauge, passes in pairs]
        return [x.excess for x in readings]

    def _run(self, weights: list[Tensor]) -> int:
        for done in range(self._counts[0]):
            self._pass(weights, sum(passes > done for passes in self._counts), self._factors)
        return self._counts[0]
