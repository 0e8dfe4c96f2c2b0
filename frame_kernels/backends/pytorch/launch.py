"""Back end "torch": a layer at a time on any device, with the analytic gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from frame_kernels.backends.pytorch.correlation import Scratch, correlation
from frame_kernels.backends.transforms import dead_zone
from frame_kernels.core import reference
from frame_kernels.core.job import Form
from frame_kernels.core.plan import Buffers, Launch, LayerPlan, Plan


def check(device: torch.device) -> None:
    """It runs wherever PyTorch does."""


def prepare(plan: Plan) -> Launch:
    def launch(weights: Sequence[Tensor], buffers: Buffers, strength: float) -> None:
        scratch = Scratch(plan.real, plan.device)
        with torch.no_grad(), torch.autocast(plan.device.type, enabled=False):
            buffers.total.zero_()
            for index, (layer, weight) in enumerate(zip(plan.layers, weights, strict=True)):
                penalty = _run_layer(layer, weight, plan.form, buffers, strength, scratch)
                buffers.penalties[index] = penalty
                value = reference.weighted(penalty, layer.share, layer.pull, layer.ceiling)
                buffers.total.add_(value, alpha=strength)

    return launch


def _run_layer(
    layer: LayerPlan,
    weight: Tensor,
    form: Form,
    buffers: Buffers,
    strength: float,
    scratch: Scratch,
) -> Tensor:
    """Writes the layer's row sums and its gradient or step, and returns its R."""
    distance = form != "hinge"
    correlated = correlation(layer.bank.gather(weight.to(scratch.dtype)), scratch)
    z = correlated.gram()  # [lag, group, i, j]
    centre = z[0].diagonal(dim1=1, dim2=2)
    diagonal = centre.clone()  # [group, i]
    centre.zero_()
    sizes = (torch.square if distance else torch.abs)(z, out=scratch.take("sizes", *z.shape))
    pairs = sizes[0]  # [group, i, j]: summed over all lags
    if len(z) > 1:
        later = sizes[1:].sum(0)
        pairs = (later + later.mT).add_(pairs)
    radius = pairs.sum(2)

    rows = slice(layer.row_start, layer.row_start + diagonal.numel())
    buffers.sums[:, rows] = torch.stack([diagonal, radius]).flatten(1)
    penalty, by_diagonal, by_radius = _hinge(diagonal, radius, layer, form)
    if form == "step":
        squares = reference.hinge(diagonal, radius, layer.bounds, form).sum(1, keepdim=True)
        a, b = reference.step_factors(squares, layer.bounds.lower, layer.bank.tap_count, strength)
        if buffers.coefficients is not None:
            a, b = buffers.coefficients[:, rows].to(z).unflatten(1, diagonal.shape)
        z *= -b[..., None]
        centre.copy_(a - b * diagonal)
        change = torch.empty_like(weight)
        layer.bank.scatter(correlated.adjoint(z), change)
        weight.add_(change)
        return penalty
    if buffers.gradient is None or layer.gradient_start < 0:
        return penalty
    scale: Tensor | float = 2 * strength * layer.pull * layer.share / diagonal.numel()
    if layer.ceiling:
        scale = scale / (1 + layer.share * penalty)
    if buffers.coefficients is not None:
        scale = 1.0
        by_diagonal, by_radius = buffers.coefficients[:, rows].to(z).unflatten(1, diagonal.shape)
    slopes = by_radius * (2 * scale if distance else scale)

    if not distance and len(z) > 1:
        dead = dead_zone(z.dtype)
        norms = diagonal.abs().sqrt_()
        pairs.diagonal(dim1=1, dim2=2).add_(diagonal)
        pairs.mul_(dead.sums).addcmul_(norms[..., None], norms[:, None], value=dead.norms)
        z.sign_().mul_(sizes.gt_(pairs))
    elif not distance:
        z.sign_()
    z *= torch.add(slopes[..., None], slopes[:, None], out=pairs)
    torch.mul(by_diagonal, 2 * scale, out=centre)
    layer.bank.scatter(correlated.adjoint(z), layer.gradient_in(buffers.gradient))
    return penalty


def _hinge(
    diagonal: Tensor, radius: Tensor, layer: LayerPlan, form: Form
) -> tuple[Tensor, Tensor, Tensor]:
    """R, and half the derivatives of the rows' summed penalties by each diagonal and radius."""
    bounds = layer.bounds
    if form != "hinge":
        penalty = reference.hinge(diagonal, radius, bounds, form).mean()
        return penalty, diagonal - bounds.lower, torch.full_like(radius, 0.5)
    below, above, unit = excess = reference.excess_of(diagonal, radius, bounds, layer.follows)
    penalty, by_diagonal, by_radius = excess.squares().mean(), below - above, -below - above
    if not layer.follows:
        return penalty, by_diagonal, by_radius
    by_scale = (above * bounds.upper).sub_(below, alpha=bounds.lower).mean() - penalty
    return penalty, by_diagonal.add_(by_scale, alpha=1 / bounds.middle) / unit, by_radius / unit
