"""Batched matrix products by whichever of PyTorch's operations is fastest."""

import torch
from torch import Tensor

from frame_kernels.core.torch_internals import onednn_product

_LARGE_PRODUCT = 1 << 22  # multiplications
_HALVED_ROWS = 512
_LONG_PRODUCT = 1 << 35  # past this, an interrupt would have to wait
_BATCHED_WEIGHT = 16  # of a multiplication in a batch, whose time also goes into memory


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """``left @ right`` for equal batch shapes. `out` shares no memory with them."""
    *batch, rows, depth = left.shape
    columns = right.shape[-1]
    work = left.numel() * columns * (4 if left.is_complex() else 1)
    if left.is_cpu and work * (_BATCHED_WEIGHT if len(left) > 1 else 1) > _LONG_PRODUCT:
        out = left.new_empty(*batch, rows, columns) if out is None else out
        if len(left) > 1:
            halves = zip(left.chunk(2), right.chunk(2), out.chunk(2), strict=True)
        elif rows < columns:
            halves = zip([left] * 2, right.chunk(2, -1), out.chunk(2, -1), strict=True)
        else:
            halves = zip(left.chunk(2, -2), [right] * 2, out.chunk(2, -2), strict=True)
        for half in halves:
            product(*half)
        return out
    if depth == 1:
        return torch.mul(left, right, out=out)
    if rows == 1 and columns * depth <= 64:
        return torch.sum(left.mT * right, -2, keepdim=True, out=out)
    if rows * depth * columns > _LARGE_PRODUCT and _suits_onednn(left):
        parts = list(map(onednn_product, left.flatten(0, -3), right.flatten(0, -3)))
        result = (torch.stack(parts) if len(parts) > 1 else parts[0]).view(*batch, rows, columns)
    elif out is None or out.is_contiguous():
        return torch.matmul(left, right, out=out)
    else:
        result = left @ right
    return result if out is None else out.copy_(result)


def gram(matrix: Tensor) -> Tensor:
    """``matrix @ matrix.mT``. Of a large one on the CPU, a quarter is mirrored."""
    *batch, rows, _ = matrix.shape
    if not matrix.is_cpu or rows < _HALVED_ROWS:
        return product(matrix, matrix.mT)
    matrix, half = matrix.contiguous(), rows // 32 * 16
    result = matrix.new_empty(*batch, rows, rows)
    product(matrix, matrix[..., :half, :].mT, result[..., :half])
    result[..., :half, half:] = result[..., half:, :half].mT
    result[..., half:, half:] = gram(matrix[..., half:, :])
    return result


def _suits_onednn(operand: Tensor) -> bool:
    """On AMD processors it is twice as fast as the MKL behind ``@``."""
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(usable) and operand.is_cpu and operand.dtype == torch.float32
