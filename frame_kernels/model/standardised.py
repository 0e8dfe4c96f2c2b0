"""The convolutions of timm and transformers that standardise their weight in ``forward``."""

from typing import Any

import torch
from torch import Tensor, nn

from frame_kernels.core.plan import result_dtype

_CLASSES = {
    "timm": ("StdConv2d", "StdConv2dSame", "ScaledStdConv2d", "ScaledStdConv2dSame"),
    "transformers": ("WeightStandardizedConv2d",),
}


def standardises(module: nn.Module) -> bool:
    owner = next(base for base in type(module).__mro__ if "forward" in vars(base))
    return owner.__name__ in _CLASSES.get(owner.__module__.partition(".")[0], ())


def standardised(module: Any, stored: Tensor) -> Tensor:
    rows = stored.flatten(1).to(result_dtype(stored.dtype))
    variance, mean = torch.var_mean(rows, dim=1, correction=0, keepdim=True)
    weight: Tensor = ((rows - mean) * (variance + module.eps).rsqrt()).reshape(stored.shape)
    if hasattr(module, "gain"):
        weight = weight * (module.gain * module.scale)
    return weight
