"""Builds a run's network, and scores images with it."""

import torch
from torch import Tensor, nn

from bench.common import resnets
from bench.thesis.data import Images
from bench.thesis.settings import Settings

_EVALUATION_BATCH = 125


class Classifier(nn.Module):
    """Takes [images, rows, columns, 3] from 0 to 255, and returns float32 logits."""

    def __init__(self, settings: Settings, classes: int) -> None:
        super().__init__()
        if settings.model == "small":
            self.net = resnets.small(settings.width, classes)
        else:
            self.net = getattr(resnets, settings.model)(classes)
        self.net.to(memory_format=torch.channels_last)
        self.dtype: torch.dtype = getattr(torch, settings.precision)

    def forward(self, pixels: Tensor) -> Tensor:
        x = (pixels.permute(0, 3, 1, 2).float() - 128) / 64
        with torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32):
            logits: Tensor = self.net(x)
        return logits.float()


@torch.no_grad()
def logits_of(model: nn.Module, pixels: Tensor) -> Tensor:
    """In evaluation mode, on the device of `pixels`."""
    device = next(model.eval().parameters()).device
    logits = [model(part.to(device)) for part in pixels.split(_EVALUATION_BATCH)]
    return torch.cat(logits).to(pixels.device)


def accuracy(model: nn.Module, images: Images) -> float:
    """In percent."""
    return (
        100 * int((logits_of(model, images.pixels).argmax(1) == images.labels).sum()) / images.size
    )
