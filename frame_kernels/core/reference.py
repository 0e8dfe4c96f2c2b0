"""The penalty as the formula reads, in ordinary differentiable PyTorch.

It serves second derivatives, ``torch.func`` and tensor subclasses. It is not fast.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from frame_kernels.core.geometry import bank_of
from frame_kernels.core.job import Bounds, Form, Job
from frame_kernels.core.plan import result_dtype, share_of

LEAST_SCALE = 0.01
"""Without it, a layer that starts at zero would get a gradient of 1 / norm. Also in plan.h."""

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)


def gram(bank: Tensor) -> Tensor:
    """``z[group, i, j, lag]`` of a bank ``[groups, rows, columns, *taps]``; lag 0 is central."""
    groups, rows, _, *taps = bank.shape
    if not taps:
        bank, taps = bank[..., None], [1]
    lagged = _CONVOLUTIONS[len(taps) - 1](
        bank.transpose(0, 1).flatten(1, 2),
        bank.flatten(0, 1),
        padding=[size - 1 for size in taps],
        groups=groups,
    )
    return lagged.reshape(rows, groups, rows, -1).permute(1, 2, 0, 3)


def row_sums(bank: Tensor, form: Form = "hinge") -> Tensor:
    """``[2, groups * rows]``: the diagonal and the radius."""
    z = gram(bank)
    _, rows, _, lags = z.shape
    centre = torch.arange(lags, device=z.device) == lags // 2
    z = z.masked_fill(torch.eye(rows, dtype=torch.bool, device=z.device)[..., None] & centre, 0)
    radius = (z.abs() if form == "hinge" else z.square()).sum((2, 3))
    return torch.stack([bank.flatten(2).square().sum(2), radius]).flatten(1)


class Excess(NamedTuple):
    """How far each Gershgorin disc leaves the bounds on either side: 0, or negative."""

    below: Tensor
    above: Tensor
    unit: Tensor | float  # that they are measured in

    def squares(self) -> Tensor:
        return self.below.square() + self.above.square()


def excess_of(diagonal: Tensor, radius: Tensor, bounds: Bounds, follows: bool = False) -> Excess:
    """Bounds that follow the layer are scaled until its mean diagonal lies midway between them.

    A layer's rows are the last axis.
    """
    scale = diagonal.mean(-1, keepdim=True) / bounds.middle if follows else 1.0
    below = (diagonal - radius - bounds.lower * scale).clamp(max=0)
    above = (bounds.upper * scale - diagonal - radius).clamp(max=0)
    if not bounds.lower:
        below = torch.zeros_like(below)
    if not follows:
        return Excess(below, above, 1.0)
    unit = scale + LEAST_SCALE
    return Excess(below / unit, above / unit, unit)


def hinge(
    diagonal: Tensor, radius: Tensor, bounds: Bounds, form: Form = "hinge", follows: bool = False
) -> Tensor:
    """Each row's penalty. R is their mean."""
    if form != "hinge":
        return (diagonal - bounds.lower).square() + radius
    return excess_of(diagonal, radius, bounds, follows).squares()


def step_factors(
    squares: Tensor, centre: float, taps: int, strength: float
) -> tuple[Tensor, Tensor]:
    """Each group's (a, b), where none are given: for a strength of 1/2, a Newton-Schulz step.

    `squares` is the squared distance of its Gram from ``centre * I``. The step applies a matrix
    whose norm is at most ``b * sqrt(taps * squares)``, so far from the centre it is shortened. At 1
    a singular value could change its sign, and at 2 diverge; with several taps the norm is seldom
    above 0.7 of that bound.
    """
    longest = (0.75 if taps == 1 else 1.375) * centre
    rate = strength / (strength * (taps * squares).sqrt() / longest).clamp(min=1)
    return rate, rate / centre


def weighted(penalty: Tensor, share: float, pull: float, ceiling: bool) -> Tensor:
    """A layer's part in the total at strength 1, from its R."""
    shared = share * penalty
    return pull * (shared.log1p() if ceiling else shared)


def evaluate(job: Job, weights: Sequence[Tensor], strength: float) -> Tensor:
    """The result of `job`, for weights that share a device and a dtype."""
    results = []
    with torch.autocast(weights[0].device.type, enabled=False):
        for spec, weight in zip(job.specs, weights, strict=True):
            bank = bank_of(weight.shape, spec.geometry)
            sums = row_sums(bank.gather(weight.to(result_dtype(weight.dtype))), job.form)
            if job.output != "rows":
                penalty = hinge(sums[0], sums[1], spec.bounds, job.form, spec.follows).mean()
                sums = weighted(penalty, *share_of(job, spec, bank))
            results.append(sums)
    if job.output == "rows":
        return torch.cat(results, 1)
    return torch.stack(results) if job.output == "layers" else strength * torch.stack(results).sum()


def gradients(
    job: Job, weights: Sequence[Tensor], strength: float, wanted: Sequence[bool], upstream: Tensor
) -> list[Tensor | None]:
    """The backward of `evaluate`; itself differentiable while grad mode is on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view per use, or a tensor that is passed twice would get both gradients twice.
        weights = [weight.view_as(weight) for weight in weights]
        result = evaluate(job, weights, strength)
    inputs = list(itertools.compress(weights, wanted))
    found = iter(torch.autograd.grad(result, inputs, upstream, create_graph=create_graph))
    return [next(found) if want else None for want in wanted]
