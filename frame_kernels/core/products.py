"""Batched matrix products by whichever of PyTorch's operations is fastest."""

import torch
import torch.nn.functional as F
from torch import Tensor

_LARGE_PRODUCT = 1 << 23  # multiplications


def product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right`` for equal batch shapes, by the fastest operation for these sizes."""
    *batch, rows, depth = left.shape
    columns = right.shape[-1]
    if depth == 1:
        return left * right
    if rows == 1 and columns * depth <= 64:
        return (left.mT * right).sum(-2, keepdim=True)
    if not (
        left.is_cpu and left.dtype == torch.float32 and rows * depth * columns > _LARGE_PRODUCT
    ):
        return left @ right
    products = list(map(_convolve, left.flatten(0, -3), right.flatten(0, -3)))
    stacked = torch.stack(products) if len(products) > 1 else products[0]
    return stacked.view(*batch, rows, columns)


def _convolve(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right`` as a 1x1 convolution: on AMD processors, oneDNN is twice as fast as MKL."""
    if right.is_contiguous():
        return F.conv2d(right[None, ..., None], left.contiguous()[..., None, None])[0, ..., 0]
    pixels = left.contiguous()[None, :, None].permute(0, 3, 1, 2)  # channels last
    return F.conv2d(pixels, right.T.contiguous()[..., None, None])[0, ..., 0].T
