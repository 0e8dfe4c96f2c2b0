"""Follows the ends of a layer's spectrum from step to step, and says how hard to pull them back.

No fixed polynomial in the Gram both leaves the inside of wide bounds alone and stops an eigenvalue
at their edge. So a power iteration at each frequency, which goes on from one step to the next,
estimates both ends, and the step is only as strong as they need.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from frame_kernels.core.geometry import Bank
from frame_kernels.core.job import Bounds
from frame_kernels.training.waves import Waves

ITERATIONS = 2
FINENESS = 3
_FIRST_ITERATIONS = 30
_LEAD = 0.1  # of the spectrum's width: the part at each end that the iteration amplifies
_STEEPEST = 1.5  # past this ratio of the two ends' factors, the step would reorder eigenvalues
_LARGEST_RISE = 1.5


class Gauge:
    """Uses matrix products alone, so ranks agree to the bit, and never waits for the device."""

    def __init__(self, bank: Bank, bounds: Bounds, weight: Tensor) -> None:
        self.bank, self.bounds, self.waves = bank, bounds, Waves(bank.taps, FINENESS, weight)
        ends = 2 if bounds.lower else 1
        dtype = weight.dtype.to_complex() if self.waves.taps else weight.dtype
        generator = torch.Generator().manual_seed(0)
        shape = (bank.groups, self.waves.count, ends, bank.rows)
        start = torch.randn(shape, generator=generator, dtype=dtype, device="cpu")
        self.start = (start / _norm(start)).to(weight.device)
        self.vectors, self.previous = self.start, torch.zeros_like(self.start)
        self._ends(weight, _FIRST_ITERATIONS)

    def factors(self, weight: Tensor) -> Tensor:
        """``[2, rows]``: the a and b of the step, which are 0 while both ends are inside.

        It multiplies a singular value by 1 + a - b times its square: the line that takes each end
        to the nearest point within the bounds.
        """
        lower, upper = self.bounds
        ends = self._ends(weight, ITERATIONS).clamp_(min=1e-6 * (lower or upper))
        least, most = ends
        low, high = (ends.clamp(lower, upper) / ends).sqrt_().clamp_(max=_LARGEST_RISE)
        low = torch.minimum(low, _STEEPEST * high)
        b = (low - high) / (most - least).clamp_(min=(upper - lower) / 4)
        factors = torch.stack([high - 1 + b * most, b])
        return factors[..., None].expand(-1, -1, self.bank.rows).flatten(1)

    def _ends(self, weight: Tensor, iterations: int) -> Tensor:
        """``[2, group]``: the least eigenvalue, or 0 if it has no bound, and the largest."""
        gram = self._gram(self.bank.gather(weight))
        for _ in range(iterations):
            residual = gram(self.vectors)
            values = (self.vectors.conj() * residual).real.sum(-1, keepdim=True)
            residual -= values * self.vectors
            # Some eigenvalue lies within the residual's norm, so that covers the iteration's lag.
            doubt = _norm(residual)
            most = (values + doubt).amax((1, 2), keepdim=True)
            least = (values - doubt).amin((1, 2), keepdim=True).clamp_(min=0) * bool(
                self.bounds.lower
            )
            # Chebyshev's recurrence damps the spectrum from the far end to just short of this one.
            far = torch.cat([least, most + _LEAD * (most - least)], 2)[:, :, : values.shape[2]]
            half = (values - far) * ((1 - _LEAD) / 2)
            ahead = (
                residual + (values - far - half) * self.vectors - half.square() / 4 * self.previous
            )
            ahead += 1e-4 * most * self.start + 1e-30 * self.start  # so that no direction dies out
            size = _norm(ahead)
            self.vectors, self.previous = ahead / size, self.vectors / size
        return torch.stack([least, most]).flatten(1)

    def _gram(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """Multiplies ``[group, frequency, end, row]`` by the Gram, or by its conjugate."""
        table = self.waves.table
        if table is None:
            symbols = self.waves.symbols(x)
            return lambda vectors: vectors @ symbols @ symbols.mH
        # The symbols are several times the weight's size, and a wave times a vector is small.
        matrix = x.flatten(3).transpose(1, 2).flatten(2)  # [group, column, row * tap]
        waves = table[:, None, None]

        def gram(vectors: Tensor) -> Tensor:
            patches = torch.view_as_real(vectors[..., None] * waves).movedim(-1, 1)
            images = patches.reshape(len(x), -1, matrix.shape[2]) @ matrix.mT @ matrix
            return (torch.complex(*images.view(patches.shape).unbind(1)) * waves.conj()).sum(-1)

        return gram


def _norm(vectors: Tensor) -> Tensor:
    real = torch.view_as_real(vectors).flatten(-2) if vectors.is_complex() else vectors
    norms: Tensor = torch.linalg.vector_norm(real, dim=-1, keepdim=True)
    return norms.clamp_(min=math.sqrt(torch.finfo(norms.dtype).tiny))
