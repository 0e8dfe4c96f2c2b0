"""Two ways to move a bank ``x[group, row, column, *taps]`` towards an interval, by L-BFGS."""

import contextlib
import math
from collections.abc import Callable

import torch
from torch import Tensor

from frame_kernels.core.geometry import Geometry
from frame_kernels.core.job import Bounds, Interval, Job, LayerSpec
from frame_kernels.runtime.dispatch import evaluate
from frame_kernels.training.waves import Waves


class _Arrived(Exception):
    pass


def clipped(
    x: Tensor, mask: Tensor, waves: Waves, aim: Interval, slack: float, steps: int
) -> Tensor:
    """Lessens what lies outside `aim` at these frequencies, until that is within `slack` of it.

    Only those singular values move, so this is the short way; but each step takes eigenvectors.
    """

    def objective(x: Tensor) -> Tensor:
        symbols = waves.symbols(x).flatten(0, 1)
        with torch.no_grad():
            excess, least, most = _excess(symbols, aim)
        if least >= aim.lower * (1 - slack) and most <= aim.upper * (1 + slack):
            raise _Arrived
        symbols.backward(excess / waves.count)
        norm: Tensor = torch.linalg.vector_norm(_real(excess))
        return norm.square() / (2 * waves.count)

    return _minimised(x, mask, objective, steps)


def tightened(x: Tensor, mask: Tensor, centre: float, share: float, steps: int) -> Tensor:
    """Brings the Gram's distance from ``centre * I`` down to this share of itself.

    Every singular value moves, but a step is one call of the fused kernel.
    """
    ones = (1,) * (x.ndim - 3)
    spec = LayerSpec(
        "weight", Geometry(ones, ones, len(x), False, "output"), Bounds(centre, centre)
    )
    job, goal = Job((spec,), "sum", "auto", "distance"), []

    def objective(x: Tensor) -> Tensor:
        distance = evaluate(job, [x.flatten(0, 1)], x.shape[0] * x.shape[1] / (8 * centre))
        goal.append(share**2 * distance.item())
        if distance <= goal[0]:
            raise _Arrived
        distance.backward()
        return distance.detach()

    return _minimised(x, mask, objective, steps)


def outside(grams: Tensor, interval: Interval) -> Tensor:
    """Which of these matrices have an eigenvalue outside, without computing any."""
    identity = torch.eye(grams.shape[-1], dtype=grams.real.dtype, device=grams.device)
    found = torch.zeros(grams.shape[:-2], dtype=torch.bool, device=grams.device)
    for bound, sign in zip(interval, (1, -1), strict=True):
        if 0 < bound < math.inf:
            shifted = grams[~found].sub_(identity, alpha=bound).mul_(sign)
            found[~found] = torch.linalg.cholesky_ex(shifted.mT).info != 0
    return found


def _minimised(
    x: Tensor, mask: Tensor, objective: Callable[[Tensor], Tensor], steps: int
) -> Tensor:
    """`objective` also computes its gradient. Entries outside `mask` stay as they are."""
    x = x.clone(memory_format=torch.contiguous_format).requires_grad_()
    optimizer = torch.optim.LBFGS(
        [x], 1, steps, None, 0, 0, history_size=6, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = objective(x)
        assert x.grad is not None
        x.grad *= mask
        return value

    with contextlib.suppress(_Arrived):
        optimizer.step(closure)
    return x.detach()


def _excess(matrices: Tensor, aim: Interval) -> tuple[Tensor, float, float]:
    """What clipping their singular values would take off, and the extremes that it has met."""
    gram, excess = matrices @ matrices.mH, torch.zeros_like(matrices)
    chosen = outside(gram, aim)
    if not chosen.any():
        return excess, *aim
    values, vectors = torch.linalg.eigh(gram[chosen])
    values.clamp_(min=1e-6 * aim.lower or 1e-30)
    shares = 1 - (values.clamp(*aim) / values).sqrt()
    used = shares.any(0)
    vectors = vectors[..., used]
    excess[chosen] = (vectors * shares[:, None, used]) @ (vectors.mH @ matrices[chosen])
    return excess, values.min().item(), values.max().item()


def _real(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x
