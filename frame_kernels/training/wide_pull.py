"""Pulls the ends of each spectrum back into wide bounds, as hard as its gauge says."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from frame_kernels.core.graphs import is_capturing
from frame_kernels.training.gauge import Gauge, Reading
from frame_kernels.training.pull import Pull, work

_MOST_PASSES, _MOST_LOOKS = 16, 4  # after one look, and in one step
# Steps that cross the whole width would otherwise wind the steady pull up without end.
_STEADY_PASSES = 3
_SURPRISE, _NEAR = 0.05, 0.015  # the excess at a first and at a later look that calls for another
_STALLED = 0.98  # an excess above this at two looks: more will not help, as with a filter of zeros
_LONGEST_WAIT = 8  # steps from one look to the next
_COSTLY = 2e9  # multiplications in a pass, from which looks are worth saving


class _Orders(NamedTuple):
    """What a look has decided. They change together, also under an interrupt."""

    factors: Sequence[Tensor] = ()
    passes: Sequence[int] = ()  # of each layer
    step: int = 0  # of the look
    wait: int = 1  # steps until the next


class WidePull(Pull):
    _gauges: Sequence[Gauge] = ()
    _orders = _Orders()

    def _step(self, weights: list[Tensor]) -> int:
        if self._rests(weights[0].device):
            return self._run(weights)
        passes, count, last = 0, len(weights), [0.0] * len(weights)
        with torch.autocast(weights[0].device.type, enabled=False):
            self._gauges = self._gauges or list(map(Gauge, self._banks, self._bounds, weights))
            for look in range(1 if self._passes else _MOST_LOOKS):
                excesses = self._look(weights[:count], look)
                passes += self._run(weights)
                enough = _SURPRISE if self._has_taps and not look else _NEAR
                pairs = zip(excesses, last, strict=False)
                count = self._covering(x > enough and min(x, then) < _STALLED for x, then in pairs)
                last = excesses
                if not count:
                    break
        return passes

    def _rests(self, device: torch.device) -> bool:
        """A reading that comes late may cut the wait short."""
        waited = self._steps - self._orders.step
        if waited >= self._orders.wait or is_capturing(device):
            return False
        return all(waited < x.leisure for x in _split(self._readings[0].latest(self._steps)))

    def _look(self, weights: list[Tensor], look: int) -> list[float]:
        """Gives new orders, and returns each layer's excess."""
        steps, most = self._steps - self._orders.step, self._passes or _MOST_PASSES
        gauges, steady = self._gauges[: len(weights)], self._passes or _STEADY_PASSES
        values = torch.cat([x.look(w, steps, steady) for x, w in zip(gauges, weights, strict=True)])
        read = [] if self._passes else self._readings[look].exchange(values, self._steps)
        # A late reading may be of more layers or of fewer, and the first ones are yet to come.
        readings = (_split(read) + [Reading(0, most, 0)] * len(gauges))[: len(gauges)]
        needs = [max(1, math.ceil(min(x.passes, most))) for x in readings]
        passes = [max(needs[self._ends.index(end) :]) for end in self._ends[: len(needs)]]
        saves = self._has_taps and not look and sum(map(work, self._banks)) > _COSTLY
        leisure = min(x.leisure for x in readings) if saves else 1
        wait = max(1, int(min(leisure, 2 * self._orders.wait, _LONGEST_WAIT)))
        factors = [gauge.factors(own, wait) for gauge, own in zip(gauges, passes, strict=True)]
        self._orders = _Orders(factors, passes, self._steps, wait)
        return [x.excess for x in readings]

    def _run(self, weights: list[Tensor]) -> int:
        factors, passes, *_ = self._orders
        for done in range(passes[0]):
            self._pass(weights, sum(own > done for own in passes), factors)
        return passes[0]


def _split(read: list[float]) -> list[Reading]:
    return [Reading(*read[i : i + 3]) for i in range(0, len(read), 3)]
