"""The row sums, penalties and gradients or steps of like layers, as the groups of one bank."""

import torch
from torch import Tensor

from frame_kernels.backends.pytorch.correlation import Correlation, Scratch, correlation, takes_fft
from frame_kernels.backends.transforms import dead_zone
from frame_kernels.core import reference
from frame_kernels.core.job import Form
from frame_kernels.core.plan import MEMORY_BUDGET, Buffers, LayerPlan


def run_layers(
    layers: list[LayerPlan],
    weights: list[Tensor],
    form: Form,
    buffers: Buffers,
    strength: float,
    scratch: Scratch,
) -> Tensor:
    """Writes the layers' row sums and their gradients or steps, and returns each one's R."""
    layer, distance = layers[0], form != "hinge"
    bank = _joined([layer.bank.gather(weight.to(scratch.dtype)) for weight in weights], 0)
    correlated = correlation(bank, scratch)
    given = None
    if buffers.coefficients is not None:
        given = _joined([buffers.coefficients[:, x.rows] for x in layers], 1)
        given = given.to(scratch.dtype).unflatten(1, bank.shape[:2])
    if buffers.signs and buffers.gradient is not None and given is not None:
        signs = buffers.signs[0].to(scratch.dtype)
        _differentiate(correlated, signs, given[0], given[1], layers, buffers.gradient)
        return signs.new_zeros(1)
    z = correlated.gram()  # [lag, group, i, j]
    centre = z[0].diagonal(dim1=1, dim2=2)
    diagonal = centre.clone()  # [group, i]
    centre.zero_()
    out = scratch.take("sizes", *z.shape) if z.is_contiguous() else None
    sizes = (torch.square if distance else torch.abs)(z, out=out)
    pairs = sizes[0]  # [group, i, j]: summed over all lags
    if len(z) > 1:
        later = sizes[1:].sum(0)
        pairs = (later + later.mT).add_(pairs)
    radius = pairs.sum(2)

    sums = torch.stack([diagonal, radius]).view(2, len(layers), -1)
    torch.unbind_copy(sums, 1, out=[buffers.sums[:, x.rows] for x in layers])
    penalties, by_diagonal, by_radius = _hinge(sums[0], sums[1], layer, form)
    if form == "step":
        squares = reference.hinge(diagonal, radius, layer.bounds, form).sum(1, keepdim=True)
        a, b = reference.step_factors(squares, layer.bounds.lower, layer.bank.tap_count, strength)
        if given is not None:
            a, b = given
        z *= -b[..., None]
        centre.copy_(a - b * diagonal)
        for weight, part in zip(weights, correlated.adjoint(z).chunk(len(layers)), strict=True):
            change = torch.empty_like(weight)
            layer.bank.scatter(part, change)
            weight.add_(change)
        return penalties
    if layer.gradient_start < 0 or (buffers.gradient is None and buffers.signs is None):
        return penalties
    if not distance and len(z) > 1:
        z.sign_().mul_(sizes.gt_(_dead_zone(bank, diagonal, sizes, pairs)))
    elif not distance:
        z.sign_()
    if buffers.gradient is None:
        if buffers.signs is not None and z.numel() <= MEMORY_BUDGET:
            buffers.signs.append(z.to(torch.int8))
        return penalties
    if given is None:
        scale: Tensor | float = 2 * strength * layer.pull * layer.share / sums.shape[2]
        if layer.ceiling:
            scale = scale / (1 + layer.share * penalties[:, None])
        given = (torch.stack([by_diagonal, by_radius]) * scale).view(2, *diagonal.shape)
    own, slopes = given
    _differentiate(correlated, z, own, 2 * slopes if distance else slopes, layers, buffers.gradient)
    return penalties


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


def _dead_zone(bank: Tensor, diagonal: Tensor, sizes: Tensor, pairs: Tensor) -> Tensor:
    """``[group, i, j]``, in place of `pairs`: see `transforms.DeadZone`."""
    dead, norms, by_fft = dead_zone(bank.dtype), diagonal.abs().sqrt_(), takes_fft(bank.shape[3:])
    if by_fft:  # its noise grows with the peak, not with the sum over so many lags
        peaks = sizes.amax(0)
        pairs = 2 * torch.maximum(peaks, peaks.mT)
    pairs.diagonal(dim1=1, dim2=2).add_(diagonal, alpha=1 + by_fft)
    pairs.mul_(dead.sums).addcmul_(norms[..., None], norms[:, None], value=dead.norms)
    if not by_fft:
        return pairs
    # Many true entries are that small here. Only zeros and short mantissas make exact zeros.
    rows = bank.flatten(2)
    bits = rows.view(torch.int32 if rows.itemsize == 4 else torch.int64)
    coarse = ~rows.all(2) | ((bits[..., :256] & 0xFFF).amax(2) == 0)
    return pairs.mul_(coarse[..., None] | coarse[:, None])


def _differentiate(
    correlated: Correlation,
    signs: Tensor,
    by_diagonal: Tensor,
    slopes: Tensor,
    layers: list[LayerPlan],
    gradient: Tensor,
) -> None:
    """Overwrites `signs`, which in the form "distance" are the Gram's entries themselves."""
    signs *= slopes[..., None] + slopes[:, None]
    torch.mul(by_diagonal, 2, out=signs[0].diagonal(dim1=1, dim2=2))
    for layer, part in zip(layers, correlated.adjoint(signs).chunk(len(layers)), strict=True):
        layer.bank.scatter(part, layer.gradient_in(gradient))


def _hinge(
    diagonal: Tensor, radius: Tensor, layer: LayerPlan, form: Form
) -> tuple[Tensor, Tensor, Tensor]:
    """From ``[layer, row]``: R, and half the derivatives of the rows' summed penalties by each."""
    bounds = layer.bounds
    if form != "hinge":
        penalty = reference.hinge(diagonal, radius, bounds, form).mean(1)
        return penalty, diagonal - bounds.lower, torch.full_like(radius, 0.5)
    below, above, unit = excess = reference.excess_of(diagonal, radius, bounds, layer.follows)
    penalty, by_diagonal, by_radius = excess.squares().mean(1), below - above, -below - above
    if not layer.follows:
        return penalty, by_diagonal, by_radius
    by_scale = (above * bounds.upper).sub_(below, alpha=bounds.lower).mean(1).sub_(penalty)[:, None]
    return penalty, by_diagonal.add_(by_scale, alpha=1 / bounds.middle) / unit, by_radius / unit
