"""Starts layers as tight frames."""

import math

import torch
from torch import Tensor, nn

from frame_kernels.core.geometry import Bank, bank_of
from frame_kernels.core.job import DEFAULT_BOUNDS
from frame_kernels.core.plan import result_dtype
from frame_kernels.model.selection import GivenBounds, Selection, find_layers, given_bounds


def init_tight_frame_(
    model: nn.Module,
    bounds: GivenBounds = DEFAULT_BOUNDS,
    *,
    layers: Selection = "*",
    exclude: Selection = (),
    generator: torch.Generator | None = None,
) -> None:
    """Makes every eigenvalue of each layer's Gram (A + B) / 2, so that its penalty is zero.

    Each group gets a scaled random orthogonal matrix on the taps nearest the kernel's centre, one
    per phase, and zeros elsewhere. Biases stay as they are.

    Args:
        model: one layer, or a model whose layers are chosen as in `FrameRegularizer`.
        bounds: (A, B), or a dict of them as in `FrameRegularizer`.
        layers: which layers to cover, by name pattern, type or predicate.
        exclude: which of those to leave out.
        generator: the source of randomness; PyTorch's global one by default, as in ``nn.init``.
    """
    covered = find_layers(model, layers, exclude)
    given = given_bounds(covered, bounds)
    with torch.no_grad():
        weights = [
            layer.writable_weight() for layer in covered
        ]  # a refusal leaves the model untouched
        for index, (layer, weight) in enumerate(zip(covered, weights, strict=True)):
            bank = bank_of(weight.shape, layer.geometry)
            centre = [
                slice((size - phases) // 2, (size + phases) // 2)
                for size, phases in zip(bank.kernel, bank.phases, strict=True)
            ]
            scale = math.sqrt((given.get(index) or DEFAULT_BOUNDS).middle)
            window = weight.zero_()[(slice(None), slice(None), *centre)]
            window.copy_(scale * _orthogonal(bank, weight, generator).reshape(window.shape))


def _orthogonal(bank: Bank, like: Tensor, generator: torch.Generator | None) -> Tensor:
    """``[group, filter, channel * phase]``, uniform among the semi-orthogonal matrices."""
    normal = torch.randn(
        (bank.groups, bank.columns, bank.rows),
        generator=generator,
        dtype=result_dtype(like.dtype),
        device=like.device if generator is None else generator.device,
    )
    q, r = torch.linalg.qr(normal)
    signed: Tensor = torch.where(r.diagonal(dim1=1, dim2=2)[:, None] < 0, -q, q)
    return signed if bank.rows_are_channels else signed.mT
