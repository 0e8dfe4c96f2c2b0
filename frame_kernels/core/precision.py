"""What the user's settings let PyTorch do to float32."""

from typing import Any

import torch


def products_are_rounded(device: torch.device, convolutions: bool = True) -> bool:
    """Whether PyTorch may multiply float32 matrices, or convolve them, in TF32 or bfloat16."""
    backends: Any = torch.backends
    settings = {
        "cuda": [backends.cuda.matmul, backends.cudnn.conv],
        "cpu": [backends.mkldnn.matmul, backends.mkldnn.conv],
    }.get(device.type, [])
    return any(x.fp32_precision in ("tf32", "bf16") for x in settings[: 1 + convolutions])
