"""The usual ways to write the penalty, under plain autograd. They use none of our back ends.

`im2col` and `self_convolution` are exact. `flattened` is what the thesis calls im2col: it ignores
the overlaps of a kernel with its own shifts, and so is a different penalty.
"""

import math
from collections.abc import Callable
from functools import partial

import scipy.fft
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frame_kernels import FrameRegularizer
from frame_kernels.core.geometry import Bank, bank_of
from frame_kernels.core.reference import hinge, weighted

Gram = Callable[[Bank, Tensor], Tensor]
"""From a weight to ``z[group, i, j, lag]``."""


def im2col(bank: Bank, weight: Tensor) -> Tensor:
    """One ``unfold`` and one matmul."""
    x = bank.gather(weight)
    if bank.tap_count == 1:
        x = x.flatten(2)
        return (x @ x.mT)[..., None]
    # F.unfold takes two axes at most, and on a GPU it launches a kernel for each row.
    if len(bank.taps) == 3 or x.is_cuda:
        axes = len(bank.taps)
        patches = F.pad(x, [taps - 1 for taps in bank.taps[::-1] for _ in range(2)])
        for axis, taps in enumerate(bank.taps):
            patches = patches.unfold(3 + axis, taps, 1)
        patches = patches.permute(0, 1, 2, *range(3 + axes, 3 + 2 * axes), *range(3, 3 + axes))
    else:
        height, width = (1, *bank.taps)[-2:]
        images = x.reshape(-1, bank.columns, height, width)
        patches = F.unfold(images, (height, width), padding=(height - 1, width - 1))
    patches = patches.reshape(bank.groups, bank.rows, -1, bank.lags)
    return torch.einsum("gic,gjcl->gijl", x.flatten(2), patches)


def self_convolution(bank: Bank, weight: Tensor, channels_last: bool = False) -> Tensor:
    """One padded, grouped convolution of the bank with itself; a matmul for a Linear layer."""
    x = bank.gather(weight)
    if not bank.taps:
        return (x @ x.mT)[..., None]
    images, filters = x.transpose(0, 1).flatten(1, 2), x.flatten(0, 1)
    if channels_last:
        images, filters = (t.movedim(1, -1).contiguous().movedim(-1, 1) for t in (images, filters))
    convolve = (F.conv1d, F.conv2d, F.conv3d)[len(bank.taps) - 1]
    z = convolve(images, filters, padding=[taps - 1 for taps in bank.taps], groups=bank.groups)
    return z.reshape(bank.rows, bank.groups, bank.rows, -1).transpose(0, 1)


def fourier(bank: Bank, weight: Tensor) -> Tensor:
    """One padded FFT, one product for each frequency, and the inverse. Lag 0 comes first."""
    x, axes = bank.gather(weight), tuple(range(3, 3 + len(bank.taps)))
    if bank.tap_count == 1:
        return im2col(bank, weight)
    sizes = [scipy.fft.next_fast_len(2 * taps - 1, real=True) for taps in bank.taps]
    values = torch.fft.rfftn(x, sizes, axes)
    products = torch.einsum("gic...,gjc...->gij...", values.conj(), values)
    z: Tensor = torch.fft.irfftn(products, sizes, axes)
    return z.flatten(3)


def flattened(bank: Bank, weight: Tensor) -> Tensor:
    """The smaller Gram of the kernel as a matrix. Not the same penalty."""
    x = weight.reshape(bank.groups, bank.filters, -1)
    return (x @ x.mT if bank.filters < x.shape[2] else x.mT @ x)[..., None]


SELF_CONVOLUTIONS = ("self-convolution", "self-convolution, channels last")
INEXACT = "flattened (inexact)"
GRAMS: dict[str, Gram] = {
    "im2col": im2col,
    SELF_CONVOLUTIONS[0]: self_convolution,
    SELF_CONVOLUTIONS[1]: partial(self_convolution, channels_last=True),
    INEXACT: flattened,
}


def row_sums(z: Tensor, wrapped: bool = False) -> tuple[Tensor, Tensor]:
    diagonal = z[..., 0 if wrapped else z.shape[3] // 2].diagonal(dim1=1, dim2=2)
    return diagonal.flatten(), (z.abs().sum((2, 3)) - diagonal).flatten()


def regularizer(model: nn.Module, gram: Gram) -> Callable[[], Tensor]:
    """What ``FrameRegularizer(model)`` computes, written with `gram`."""
    ours = FrameRegularizer(model)
    layers = [
        (weight, bank_of(weight.shape, spec.geometry), spec)
        for weight, spec in zip(ours._weights(), ours._job.specs, strict=True)
    ]

    def penalty() -> Tensor:
        terms = []
        for weight, bank, spec in layers:
            z = gram(bank, weight)
            rows = hinge(*row_sums(z, gram is fourier), spec.bounds, follows=spec.follows)
            size = bank.rows * bank.lags if gram is fourier else math.prod(z.shape[2:])
            terms.append(weighted(rows.mean(), 1 / size, spec.pull, ceiling=True))
        return ours.strength * torch.stack(terms).sum()

    return penalty
