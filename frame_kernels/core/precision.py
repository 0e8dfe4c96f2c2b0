"""What the user's settings let PyTorch do to float32."""

import torch


def products_are_rounded(device: torch.device) -> bool:
    """Whether PyTorch may multiply float32 in TF32 or bfloat16."""
    settings = {
        "cuda": [torch.backends.cuda.matmul, torch.backends.cudnn.conv],  # type: ignore[attr-defined]
        "cpu": [torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv],  # type: ignore[attr-defined]
    }
    return any(s.fp32_precision in ("tf32", "bf16") for s in settings.get(device.type, []))
