"""What the user's settings let PyTorch do to float32, and a product that withstands it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_ROUNDING = ("tf32", "bf16")


@functools.cache
def predates_tf32(device: torch.device) -> bool:
    """Whether it is a GPU such as the T4 or the V100, on which allowing TF32 changes nothing."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def cpu_may_round() -> bool:
    """What ``torch.set_float32_matmul_precision`` allows at "high" and at "medium"."""
    backends: Any = torch.backends
    return backends.mkldnn.matmul.fp32_precision in _ROUNDING


def products_are_rounded(device: torch.device, convolutions: bool = True) -> bool:
    """Whether PyTorch may multiply float32 matrices, or convolve them, in TF32 or bfloat16."""
    backends: Any = torch.backends
    if device.type == "cpu":
        allowed = cpu_may_round() or (
            convolutions and backends.mkldnn.conv.fp32_precision in _ROUNDING
        )
        return allowed and backends.mkldnn.is_available()
    settings = [backends.cuda.matmul, backends.cudnn.conv][: 1 + convolutions]
    allowed = device.type == "cuda" and any(x.fp32_precision in _ROUNDING for x in settings)
    return allowed and not predates_tf32(device)


def in_pieces(multiply: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor) -> Tensor:
    """A product of float32 operands, whole, by a `multiply` that may round its operands.

    The setting is global, so turning it off for a while would change other threads' products.
    Instead each operand is cut into three pieces that no rounding changes. Three of their nine
    products lie below float32's last bit.
    """
    lefts, rights = _pieces(left), _pieces(right)
    total = multiply(lefts[2], rights[0])
    for i, j in ((1, 1), (0, 2), (1, 0), (0, 1), (0, 0)):  # the smallest first
        total += multiply(lefts[i], rights[j])
    return total


def _pieces(tensor: Tensor) -> list[Tensor]:
    if tensor.is_complex():
        parts = torch.view_as_real(tensor.resolve_conj())
        return [torch.view_as_complex(piece) for piece in _pieces(parts)]
    high = tensor.bfloat16().float()
    rest = tensor - high
    middle = rest.bfloat16().float()
    return [high, middle, rest.sub_(middle)]
