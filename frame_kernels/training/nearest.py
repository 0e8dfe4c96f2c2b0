"""Finds a weight near a given one, whose spectrum on the unbounded grid is proved within bounds."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from frame_kernels.analysis.certificate import Effort, Proof, prove
from frame_kernels.analysis.spectrum import Operator
from frame_kernels.core.job import Bounds, Interval
from frame_kernels.training import descent
from frame_kernels.training.waves import Waves

_BLENDS = (0.0, 0.3, 0.5, 0.75, 1.0)
_ROUNDS = 6  # of descent and proof, from one start
_MARGIN = 0.02  # of a bound; a proof takes longer the nearer the spectrum is
_NARROW = 0.9  # from this A / B on, every eigenvalue has to move anyway
_CLIP_WORK = 2e9  # multiplications for one step, past which clipping is too slow


class Found(NamedTuple):
    weight: Tensor  # in float64, with values that the layer's dtype has
    proof: Proof
    inside: bool


def nearest(operator: Operator, bounds: Bounds, dtype: torch.dtype) -> Found:
    """The operator's own weight if that is inside; and the last try, if no try is."""
    if (own := _judged(operator, bounds)).inside:
        return own
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        search = _Search(operator, bounds, dtype)
        return search.by_svd() if operator.bank.tap_count == 1 else search.by_descent(own)


def _judged(operator: Operator, bounds: Bounds) -> Found:
    for effort in (Effort("gershgorin"), Effort()):
        proof = prove(operator, effort, goal=bounds)
        if inside := bounds.lower <= proof.proved.lower and proof.proved.upper <= bounds.upper:
            break
    return Found(operator.weight, proof, inside)


class _Search:
    """Works on the bank, in units in which the upper bound is 1."""

    def __init__(self, operator: Operator, bounds: Bounds, dtype: torch.dtype) -> None:
        self.operator, self.bounds, self.dtype = operator, bounds, dtype
        self.bank = bank = operator.bank
        self.unit, self.lower = math.sqrt(bounds.upper), bounds.lower / bounds.upper
        self.margin = min(_MARGIN, (1 - self.lower) / 8)
        self.first = bank.gather(operator.weight).contiguous() / self.unit

    def by_svd(self) -> Found:
        """Clipping the singular values gives the very nearest matrix."""
        x = self.first.flatten(2)
        left, values, right = torch.linalg.svd(x, full_matrices=False)
        margin, widest = 2 * max(torch.finfo(self.dtype).eps, 1e-7), (1 - self.lower) / 2
        while True:
            margin = min(margin, widest)
            kept = values.clamp(math.sqrt(self.lower * (1 + margin)), math.sqrt(1 - margin))
            found = self._tried(((left * kept[:, None]) @ right).view(self.first.shape))
            if found.inside or margin == widest:
                return found
            margin *= 2

    def by_descent(self, own: Found) -> Found:
        bank, (least, most) = self.bank, self._reached(own)
        if most > 1e6:  # so far out that float32 would lose the result
            self.first *= 1e2 / self.first.abs().max() / math.sqrt(self.first[0].numel())
        x = self.first.float() if self.lower > 1e-4 or not self.lower else self.first
        if self.lower >= _NARROW and (found := self._rescaled(x, own, 2 * _MARGIN)).inside:
            return found
        self.mask = bank.gather(torch.ones_like(self.operator.weight, dtype=x.dtype))
        work = bank.groups * bank.rows**2 * (bank.columns + 8 * bank.rows)
        fine, coarse = (Waves(bank.taps, fineness, x) for fineness in (8, 4))
        self.waves = fine if fine.count * work < _CLIP_WORK / 4 else coarse
        if not self.lower:
            return self._clipped(x)
        near = least > min(self.lower / 4, most / 8)
        near = near and not self._outside(x, least / 2, math.inf).any()
        square, wide = bank.rows == bank.columns, self.lower < _NARROW
        cheap = self.waves.count * work < _CLIP_WORK
        if wide and cheap and (near or not square) and (found := self._clipped(x)).inside:
            return found
        # The determinant of a square layer's symbol cannot pass through zero, so descent stalls
        # unless it starts nearer to a frame that has one tap.
        blends = _BLENDS[square and not near and bank.groups == 1 :]
        if near and most < 8 * least and bank.rows > 1:  # a frame is better refused than replaced
            blends = _BLENDS[:1]
        end, stalled = x.clone(), torch.ones(bank.groups, dtype=torch.bool, device="cpu")
        for blend in blends:
            end[stalled] = self._blended(x[stalled], blend, rescaled=not near or most > 4)
            end, found = self._tightened(end, _ROUNDS * (1 + 2 * near))
            if found.inside:
                return (
                    self._retreated(end, found) if wide and (cheap or self.lower < 0.2) else found
                )
            if bank.groups > 1:
                stalled = self._outside(end, self.lower, 1)
                stalled = stalled if stalled.any() else ~stalled
        return found

    def _clipped(self, x: Tensor) -> Found:
        lower, upper = self.lower * (1 + self.margin), 1 - self.margin
        for _ in range(_ROUNDS):
            x = descent.clipped(
                x, self.mask, self.waves, Interval(lower, upper), self.margin / 2, 30
            )
            if (found := self._rescaled(x, self._tried(x), 2 * _MARGIN)).inside:
                return found
            least, most = self._reached(found)
            if least < self.lower / 10:
                break
            # Between its frequencies the spectrum goes beyond what clipping sees.
            if self.lower:
                lower *= min(1.5, max(1, self.lower * (1 + self.margin) / least))
            upper *= max(0.8, min(1, (1 - self.margin) / most))
            lower, upper = min(lower, math.sqrt(self.lower)), max(upper, math.sqrt(self.lower))
        return self._rescaled(x, found, math.inf)

    def _tightened(self, x: Tensor, rounds: int) -> tuple[Tensor, Found]:
        centre = self._centre(x)
        lower, upper = max(self.lower, centre / 4), min(1, 4 * centre)
        for done in range(rounds):
            if (found := self._rescaled(x, self._tried(x), 2 * _MARGIN)).inside:
                break
            least, most = self._reached(found)
            if done >= 2 and least < lower / 10:
                break
            excess = max((most - centre) / (upper - centre), (centre - least) / (centre - lower), 1)
            share = min(0.9 / excess, 0.3 if least < lower / 10 else 1)
            x = descent.tightened(x, self.mask, centre, share, 100)
        return x, found

    def _retreated(self, end: Tensor, found: Found) -> Found:
        """Takes each group back towards where it started, as far as it stays inside."""
        way = self.first.to(end) - end
        # What the spectrum may do between the frequencies.
        room = 2 * min(1 - self.lower, 2 * self._centre(end)) / self.waves.fineness**2
        shares, step = end.new_zeros(len(end), *[1] * (end.ndim - 1)), 1.0
        for _ in range(7):
            farther = (shares + step).clamp(max=1)
            inside = ~self._outside(end + farther * way, self.lower + room, 1 - room)
            shares[inside], step = farther[inside], step / 2
        for caution in (1, 0.9, 0.7) if shares.any() else ():
            if (nearer := self._tried(end + caution * shares * way)).inside:
                return nearer
        return found

    def _rescaled(self, x: Tensor, found: Found, most_change: float) -> Found:
        """If `found` is outside: the nearest multiple of `x` that is inside, if one is so near."""
        least, most = self._reached(found)
        too_far = most > 1 + most_change or (self.lower and self.lower > least * (1 + most_change))
        if found.inside or too_far or least < self.lower * most:
            return found
        margin = self.margin / 4 + torch.finfo(self.dtype).eps
        least, most = (value / self.bounds.upper for value in found.proof.proved)
        reached = self._reached(found).upper
        if most > (1 + self.margin) * reached or least < self.lower * most * (1 + 2 * margin):
            operator = self.operator._replace(weight=found.weight)
            proof = prove(operator, Effort(tolerance=self.margin), lower=bool(self.lower))
            least, most = (value / self.bounds.upper for value in proof.proved)
        if not most or least < self.lower * most * (1 + 2 * margin):
            return found
        raised = max(1, self.lower * (1 + margin) / least) if self.lower else 1
        return self._tried(x * math.sqrt(min(raised, (1 - margin) / most)))

    def _centre(self, x: Tensor) -> float:
        """The eigenvalue to tighten towards: the layer's mean, kept well inside the bounds."""
        mean = x.square().sum().item() / (len(x) * self.bank.rows)
        return min(max(mean, 3 * self.lower), (1 + self.lower) / 2)

    def _blended(self, x: Tensor, blend: float, rescaled: bool) -> Tensor:
        """Each group with that share of the nearest frame that has only its largest tap."""
        flat, size = x.flatten(3).clone(), math.sqrt(self._centre(x))
        if rescaled:
            norms = torch.linalg.vector_norm(flat, dim=(1, 2, 3), keepdim=True)
            flat *= size * math.sqrt(self.bank.rows) / norms.clamp(min=1e-18)
        if blend:
            sizes = (flat.square().sum((1, 2)) + 1e-30) * self.mask[0].flatten(2).all(0).all(0)
            if all(taps % 2 for taps in self.bank.taps):
                sizes[:, self.bank.tap_count // 2] *= 1.5  # so that the image seldom shifts
            at = torch.arange(len(x), device="cpu"), slice(None), slice(None), sizes.argmax(1)
            left, _, right = torch.linalg.svd(flat[at], full_matrices=False)
            flat *= 1 - blend
            flat[at] += blend * size * left @ right
        return flat.view(x.shape)

    def _outside(self, x: Tensor, lower: float, upper: float) -> Tensor:
        """Which groups are, at the sampled frequencies."""
        symbols = self.waves.symbols(x)
        return descent.outside(symbols @ symbols.mH, Interval(lower, upper)).any(1)

    def _reached(self, found: Found) -> Interval:
        return Interval(*(value / self.bounds.upper for value in found.proof.reached))

    def _tried(self, x: Tensor) -> Found:
        weight = torch.empty_like(self.operator.weight, memory_format=torch.contiguous_format)
        self.bank.scatter(x.double() * self.unit, weight)
        return _judged(self.operator._replace(weight=weight.to(self.dtype).double()), self.bounds)
