"""Batched matrix products by whichever of PyTorch's operations is fastest."""

import torch
import torch.nn.functional as F
from torch import Tensor

_LARGE_PRODUCT = 1 << 22  # multiplications
_HALVED_ROWS = 512
_LONG_PRODUCT = 1 << 35  # past this, an interrupt would have to wait


def product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right`` for equal batch shapes, by the fastest operation for these sizes."""
    *batch, rows, depth = left.shape
    columns = right.shape[-1]
    work = left.numel() * columns * (4 if left.is_complex() else 1)
    if left.is_cpu and work > _LONG_PRODUCT and max(len(left), rows, columns) > 1:
        if len(left) > 1:
            return torch.cat(list(map(product, left.chunk(2), right.chunk(2))))
        if rows < columns:
            return torch.cat([product(left, half) for half in right.chunk(2, -1)], -1)
        return torch.cat([product(half, right) for half in left.chunk(2, -2)], -2)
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


def gram(matrix: Tensor) -> Tensor:
    """``matrix @ matrix.mT``. Of a large one on the CPU, a quarter is mirrored."""
    *batch, rows, _ = matrix.shape
    if not matrix.is_cpu or rows < _HALVED_ROWS:
        return product(matrix, matrix.mT)
    matrix, half = matrix.contiguous(), rows // 32 * 16
    result = matrix.new_empty(*batch, rows, rows)
    result[..., :half] = left = product(matrix, matrix[..., :half, :].mT)
    result[..., :half, half:] = left[..., half:, :].mT
    result[..., half:, half:] = gram(matrix[..., half:, :])
    return result


def _convolve(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right`` as a 1x1 convolution: on AMD processors, oneDNN is twice as fast as MKL."""
    pixels = left.contiguous()[None, :, None].permute(0, 3, 1, 2)  # channels last
    # The dilation changes no value. Without it, a single thread is not given oneDNN.
    if right.is_contiguous():
        return F.conv_transpose2d(pixels, right[..., None, None], dilation=2)[0, ..., 0].T
    return F.conv2d(pixels, right.T.contiguous()[..., None, None], dilation=2)[0, ..., 0].T
