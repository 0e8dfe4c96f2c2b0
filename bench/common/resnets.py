"""ResNets for 32x32 images: a 3x3 stem, no pooling before the blocks."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        if bottleneck:
            width = outputs // 4
            layers = [*_convolution(inputs, width, 1), nn.ReLU(inplace=True)]
            layers += [*_convolution(width, width, 3, stride), nn.ReLU(inplace=True)]
            layers += _convolution(width, outputs, 1)
        else:
            layers = [*_convolution(inputs, outputs, 3, stride), nn.ReLU(inplace=True)]
            layers += _convolution(outputs, outputs, 3)
        self.body = nn.Sequential(*layers)
        reshapes = stride > 1 or inputs != outputs
        self.shortcut = nn.Sequential(*_convolution(inputs, outputs, 1, stride) if reshapes else [])

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


class CifarResNet(nn.Module):
    """Each stage after the first halves the image."""

    def __init__(
        self,
        stem: int,
        widths: Sequence[int],
        depths: Sequence[int],
        classes: int = 10,
        bottleneck: bool = False,
    ) -> None:
        super().__init__()
        self.stem = nn.Sequential(*_convolution(3, stem, 3), nn.ReLU(inplace=True))
        blocks, inputs = [], stem
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            for index in range(depth):
                blocks.append(Block(inputs, width, 2 if stage and not index else 1, bottleneck))
                inputs = width
        self.blocks = nn.Sequential(*blocks)
        self.classifier = nn.Linear(inputs, classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.blocks(self.stem(x)).mean((2, 3)))
        return logits


def small(width: int, classes: int = 10) -> CifarResNet:
    """Nine convolutions, which train in a minute on one core at width 16."""
    return CifarResNet(width, (width, 2 * width, 4 * width), (0, 1, 2), classes)


def resnet18(classes: int = 10) -> CifarResNet:
    return CifarResNet(64, (64, 128, 256, 512), (2, 2, 2, 2), classes)


def resnet34(classes: int = 10) -> CifarResNet:
    return CifarResNet(64, (64, 128, 256, 512), (3, 4, 6, 3), classes)


def resnet50(classes: int = 10) -> CifarResNet:
    return CifarResNet(64, (256, 512, 1024, 2048), (3, 4, 6, 3), classes, bottleneck=True)


def wide_resnet_28_10(classes: int = 10) -> CifarResNet:
    """The weights of WRN-28-10, with the normalisation after each convolution."""
    return CifarResNet(16, (160, 320, 640), (4, 4, 4), classes)
