"""Whether a call is being recorded into a CUDA graph, which will replay it without Python."""

import torch


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
