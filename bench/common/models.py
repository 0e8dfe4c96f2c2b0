"""The models that the benchmarks cover, with random weights."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import timm
import torchvision
from torch import nn

from bench.common import resnets


def unet() -> nn.Module:
    """The layers of the original U-Net."""
    layers: list[nn.Module] = []
    for inputs, width in pairwise([3, 64, 128, 256, 512, 1024]):
        layers += [nn.Conv2d(inputs, width, 3), nn.Conv2d(width, width, 3)]
    for inputs, width in pairwise([1024, 512, 256, 128, 64]):
        layers += [nn.ConvTranspose2d(inputs, width, 2, stride=2)]
        layers += [nn.Conv2d(inputs, width, 3), nn.Conv2d(width, width, 3)]
    return nn.ModuleList([*layers, nn.Conv2d(64, 2, 1)])


def audio() -> nn.Module:
    """Long 1-D kernels: a waveform filter bank, strided blocks, a grouped positional layer."""
    return nn.Sequential(
        nn.Conv1d(1, 80, 251),
        nn.Conv1d(80, 128, 64, stride=2),
        nn.Conv1d(128, 128, 41, dilation=3),
        nn.Conv1d(128, 256, 31, stride=2),
        nn.Conv1d(256, 256, 15),
        nn.Conv1d(256, 768, 8, stride=4),
        nn.Conv1d(768, 768, 128, groups=16),
    )


def tiny() -> nn.Module:
    return nn.Sequential(*(nn.Conv2d(16, 16, 3) for _ in range(4)))


def vocoder() -> nn.Module:
    """The layers of a HiFi-GAN generator."""
    layers: list[nn.Module] = [nn.Conv1d(80, 512, 7)]
    for (inputs, width), rate in zip(pairwise([512, 256, 128, 64, 32]), [8, 8, 2, 2], strict=True):
        layers += [nn.ConvTranspose1d(inputs, width, 2 * rate, stride=rate)]
        layers += [
            nn.Conv1d(width, width, size, dilation=dilation)
            for size in (3, 7, 11)
            for dilation in (1, 1, 3, 1, 5, 1)
        ]
    return nn.ModuleList([*layers, nn.Conv1d(32, 1, 7)])


TUNED: dict[str, Callable[[], nn.Module]] = {
    "ResNet-18": resnets.resnet18,
    "ResNet-34": resnets.resnet34,
    "ResNet-50": resnets.resnet50,
    "WRN-28-10": resnets.wide_resnet_28_10,
    "VGG-16": torchvision.models.vgg16,
    "ResNeXt-50": torchvision.models.resnext50_32x4d,
    "MobileNetV3": torchvision.models.mobilenet_v3_large,
    "EfficientNet-B0": torchvision.models.efficientnet_b0,
    "ConvNeXt-T": torchvision.models.convnext_tiny,
    "ViT-B16": partial(timm.create_model, "vit_base_patch16_224"),
    "U-Net": unet,
    "Audio": audio,
    "ResNet3D-18": torchvision.models.video.r3d_18,
    "Tiny": tiny,
}

HELD_OUT: dict[str, Callable[[], nn.Module]] = {
    "DenseNet-121": torchvision.models.densenet121,
    "Inception-v3": partial(timm.create_model, "inception_v3"),
    "Vocoder": vocoder,
}
"""Never used to tune a kernel."""

MODELS = TUNED | HELD_OUT

LAYERS: dict[str, Callable[[], nn.Module]] = {
    "conv64": partial(nn.Conv2d, 64, 64, 3),
    "conv256": partial(nn.Conv2d, 256, 256, 3),
    "conv512": partial(nn.Conv2d, 512, 512, 3),
    "strided": partial(nn.Conv2d, 128, 256, 3, stride=2),
    "pointwise": partial(nn.Conv2d, 512, 2048, 1),
    "depthwise": partial(nn.Conv2d, 384, 384, 7, groups=384),
    "linear": partial(nn.Linear, 768, 3072),
    "head": partial(nn.Linear, 768, 50257),
    "thin": partial(nn.Linear, 25088, 10),
}
