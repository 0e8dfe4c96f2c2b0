"""Follows the ends of a layer's spectrum from step to step, and says how hard to pull them back.

No fixed polynomial in the Gram both leaves the inside of wide bounds alone and stops an eigenvalue
at their edge. So a power iteration at each frequency, which goes on from one step to the next,
estimates both ends, and the step is only as strong as they need.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from frame_kernels.core.geometry import Bank
from frame_kernels.core.job import Bounds
from frame_kernels.core.products import product
from frame_kernels.training.waves import Waves

_ITERATIONS, _MATRIX_ITERATIONS, _FIRST_ITERATIONS = 2, 4, 30  # a matrix has but one frequency
_FINENESS, _SMALL = 4, 256
_LEAD = 0.1  # of the spectrum's width: the part at each end that the iteration amplifies
_DIP = 0.06  # of the mean: how far the least eigenvalue may fall between two frequencies
# The pull is this times the excess, plus the sum of all earlier excesses. With no sum, or with the
# last correction repeated, it overshot and spectra left the bounds by 15% or more.
_GAIN = 2
_FASTEST_RELEASE, _FASTEST_GRIP, _NEAR = 0.2, 0.15, 0.05  # as shares of a singular value
_DEEPEST = 0.9  # the share of a singular value that one pass may take, so that it keeps its sign
_WIDE = 4  # B / A
_SHARE = 1 / 6  # of a singular value: what one pass is counted on to take
_SLACK = 0.015  # of a singular value: how far it may get outside before the next look


class Reading(NamedTuple):
    excess: float  # the share of a singular value by which the spectrum is outside
    passes: float  # that the pull needs
    leisure: float  # steps until it could be outside by `_SLACK`, at its present speed


class Gauge:
    """Uses matrix products alone, so ranks agree to the bit, and never waits for the device."""

    def __init__(self, bank: Bank, bounds: Bounds, weight: Tensor) -> None:
        # A small layer has few eigenvalues near its ends, so a missed peak shows, and costs little.
        small = bank.rows * bank.columns <= _SMALL and len(bank.taps) < 3
        fineness = _FINENESS * (1 + small)
        self.bank, self.bounds, self.waves = bank, bounds, Waves(bank.taps, fineness, weight)
        ends = 2 if bounds.lower else 1
        dtype = weight.dtype.to_complex() if self.waves.taps else weight.dtype
        generator = torch.Generator().manual_seed(0)
        frequencies = self.waves.count if bank.rows > 1 else 0  # one row needs no iteration
        shape = (bank.groups, frequencies, ends, bank.rows)
        start = torch.randn(shape, generator=generator, dtype=dtype, device="cpu")
        self.start = (start / _norm(start)).to(weight.device)
        # These three are written in place, so that a CUDA graph carries them from step to step.
        self.vectors, self.previous = self.start.clone(), torch.zeros_like(self.start)
        self.sums = weight.new_zeros(2, bank.groups)  # the pull in a step that holds the ends still
        self._measure(weight, _FIRST_ITERATIONS)

    def look(self, weight: Tensor, steps: int, steady_passes: int) -> Tensor:
        """A `Reading`, so many optimizer steps after the last. At 0, `sums` has been spent.

        `sums` grows to what `steady_passes` can pull.
        """
        before = self.excess
        self._measure(weight, _ITERATIONS if self.waves.taps else _MATRIX_ITERATIONS)
        self.steady, share = torch.zeros_like(self.sums), self.steepest.clamp(max=_SHARE)
        if steps and self.waves.taps:
            summand = self.excess.clamp(-_FASTEST_RELEASE, _FASTEST_GRIP) / steps
            sums = (self.sums + summand).clamp_(min=0).clamp_(max=share * steady_passes)
            self.steady = self.sums.copy_(sums.nan_to_num_(0))
        # One pass takes a matrix's high end just where it belongs.
        passes = self._pulls(1)[: 2 if self.waves.taps else 1] / share
        speed = (self.excess - before).abs_() / max(steps, 1)
        leisure = (_SLACK - self.excess) / speed
        return torch.stack([self.excess.max(), passes.max(), leisure.min()]).nan_to_num_(0)

    def factors(self, passes: int, steps: int) -> Tensor:
        """``[2, rows]``: the a and b for each pass of each step. They are 0 while it is inside.

        A step multiplies a singular value by 1 + a - b times its square. That line raises the low
        end and lowers the high one as each needs, and is never steeper than a Newton-Schulz step's.
        """
        (lower, upper), low, high, most = self.bounds, self.low, self.high, self.most
        rise, fall = self._pulls(steps) / passes
        rise = rise.minimum(self.steepest)  # or the inside would be thrown past the high end
        fall = fall.minimum(self.steepest) if self.waves.taps else fall
        # Where the low end is far, lowering all but that would starve the layer: its mean stays.
        pivot = low.maximum(self.means.minimum(0.75 * high)) if upper > _WIDE * lower else low
        up = rise / (high - low)
        end = high if self.waves.taps else most.maximum(high)
        down = (fall / (end - pivot)).minimum(0.5 / pivot)
        a, b = up * high + down * pivot, up + down
        factors: Tensor = torch.stack([a, b]) / ((b * most - a) / _DEEPEST).clamp_(min=1)
        return factors[..., None].expand(-1, -1, self.bank.rows).flatten(1)

    def _measure(self, weight: Tensor, iterations: int) -> None:
        lower, upper = self.bounds
        least, self.most = self._ends(weight, iterations)
        norms = _norm(weight.unflatten(0, (self.bank.groups, -1)).flatten(1))[:, 0]
        self.means = norms.square() / self.bank.rows
        if lower and self.waves.taps:
            least = (least - _DIP * (self.means - least)).clamp_(min=0)
        self.low = low = least.clamp(lower, (lower + upper) / 2)
        high = torch.maximum(self.most.clamp(max=upper), torch.clamp(2 * low, max=upper))
        self.high = high.clamp_(min=1e-6 * upper)
        self.steepest = (high - low) / (high + low) / 2
        rise = 1 - (least / lower).sqrt_() if lower else torch.full_like(least, -1)
        self.excess = torch.stack([rise, 1 - (upper / self.most).sqrt_()]).nan_to_num_(0, 0, -1)

    def _pulls(self, steps: int) -> Tensor:
        """``[2, group]``: by what share each of so many steps is to move the two ends."""
        if not self.waves.taps:  # a matrix gets all of a pull
            return self.excess.clamp(min=0)
        present = self.excess.clamp(min=-_FASTEST_RELEASE) * (_GAIN / steps)
        pulls = (self.steady + present).clamp_(min=0)
        if not self.bounds.lower:
            return pulls
        # A kernel cannot move one end alone, so where the other is near, both are pulled.
        other = pulls.flip(0)
        return torch.maximum(pulls, other * (1 + self.excess / other.clamp(min=_NEAR)).clamp_(0, 1))

    def _ends(self, weight: Tensor, iterations: int) -> Tensor:
        """``[2, group]``: the least eigenvalue, or 0 if it has no bound, and the largest."""
        if self.bank.rows == 1:
            powers = self.waves.powers(self.bank.gather(weight))
            least = powers.amin(1) if self.bounds.lower else powers.new_zeros(len(powers))
            return torch.stack([least, powers.amax(1)])
        gram = self._gram(self.bank.gather(weight))
        for _ in range(iterations):
            residual = gram(self.vectors)
            values = (self.vectors.conj() * residual).real.sum(-1, keepdim=True)
            residual -= values * self.vectors
            # Some eigenvalue lies within the residual's norm, so that covers the iteration's lag.
            doubt = _norm(residual)
            most = (values + doubt).amax((1, 2), keepdim=True)
            least = (values - doubt).amin((1, 2), keepdim=True)
            least = least.clamp_(min=0) if self.bounds.lower else least.zero_()
            # Chebyshev's recurrence damps the spectrum from the far end to just short of this one.
            far = torch.cat([least, most + _LEAD * (most - least)], 2)[:, :, : values.shape[2]]
            half = (values - far) * ((1 - _LEAD) / 2)
            ahead = residual + (values - far - half) * self.vectors
            ahead -= half.square() / 4 * self.previous
            # No direction may die out, and a run that diverged may go on from a checkpoint.
            fresh = 1e-4 * most.nan_to_num(0, 0).clamp_(min=1e-8 * self.bounds.upper) * self.start
            size = _norm(ahead := ahead.nan_to_num_(0, 0, 0) + fresh)
            torch.div(self.vectors, size, out=self.previous)
            torch.div(ahead, size, out=self.vectors)
        return torch.stack([least, most]).flatten(1)

    def _gram(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """Multiplies ``[group, frequency, end, row]`` by the Gram, or by its conjugate."""
        table = self.waves.table
        if self.bank.rows * self.bank.columns < self.bank.tap_count:
            symbols = self.waves.symbols(x)
            grams = (symbols[:, :, :, None] * symbols[:, :, None].conj()).sum(-1)[:, :, None]
            return lambda vectors: (vectors[..., None] * grams).sum(-2)
        if table is None:
            symbols = self.waves.symbols(x)
            return lambda vectors: vectors @ symbols @ symbols.mH
        # The symbols are several times the weight's size, and a wave times a vector is small.
        matrix = x.flatten(3).transpose(1, 2).flatten(2)  # [group, column, row * tap]
        waves = table[:, None, None]

        def gram(vectors: Tensor) -> Tensor:
            patches = torch.view_as_real(vectors[..., None] * waves).movedim(-1, 1)
            images = product(patches.reshape(len(x), -1, matrix.shape[2]), matrix.mT)
            images = product(images, matrix)
            return (torch.complex(*images.reshape(patches.shape).unbind(1)) * waves.conj()).sum(-1)

        return gram


def _norm(vectors: Tensor) -> Tensor:
    real = torch.view_as_real(vectors).flatten(-2) if vectors.is_complex() else vectors
    norms: Tensor = torch.linalg.vector_norm(real, dim=-1, keepdim=True)
    return norms.clamp_(min=math.sqrt(torch.finfo(norms.dtype).tiny))
