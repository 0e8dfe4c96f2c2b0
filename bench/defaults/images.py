"""The tasks on 32x32 images: three classifiers and a denoiser."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.common import resnets
from bench.defaults.task import Setup, Split, Task
from bench.thesis.batches import batches
from bench.thesis.data import CIFAR10_CLASSES, Data, Images, read, split_off
from bench.thesis.settings import stepped

_CLASSES = len(CIFAR10_CLASSES)
_SCORED_AT_ONCE = 125


@dataclass(frozen=True, kw_only=True)
class OnImages(Task):
    """Its loss and its score are means over images."""

    train_size: int = 2048
    validation_size: int = 5000
    scored: int = 10_000  # the most images of a split

    def loss(self, model: nn.Module, images: Images, setup: Setup) -> Tensor:
        return F.cross_entropy(self._logits(model, images, setup), images.labels)

    def merit(self, model: nn.Module, images: Images, setup: Setup) -> Tensor:
        """Of each image."""
        return 100.0 * (self._logits(model, images, setup).argmax(1) == images.labels)

    def inputs(self, pixels: Tensor) -> Tensor:
        return (pixels.permute(0, 3, 1, 2).float() - 128) / 64

    def losses(self, model: nn.Module, setup: Setup) -> Iterator[Tensor]:
        images = self._data(setup).train.to(setup.device)
        while True:
            for batch in batches(images, self.batch, flips=True, rank=0, world=1):
                yield self.loss(model, batch, setup)

    def score(self, model: nn.Module, setup: Setup, split: Split) -> float:
        images: Images = getattr(self._data(setup), split)
        images = images.shuffled().take(slice(self.scored)).to(setup.device)
        starts = range(0, images.size, _SCORED_AT_ONCE)
        parts = [images.take(slice(start, start + _SCORED_AT_ONCE)) for start in starts]
        return torch.cat([self.merit(model, part, setup) for part in parts]).double().mean().item()

    def fingerprint(self, setup: Setup) -> str:
        return self._data(setup).fingerprint

    def _data(self, setup: Setup) -> Data:
        data = read("folder", setup.data)
        needed = self.train_size + self.validation_size
        if len(data.classes) != _CLASSES or data.train.size < needed:
            raise ValueError(
                f"{setup.data} has {data.train.size} training images of {len(data.classes)} "
                f"classes, and the tasks need {needed} of {_CLASSES}; pass CIFAR-10 as --data."
            )
        return split_off(data, self.train_size, self.validation_size)

    def _logits(self, model: nn.Module, images: Images, setup: Setup) -> Tensor:
        with setup.autocast():
            logits: Tensor = model(self.inputs(images.pixels))
        return logits.float()


@dataclass(frozen=True, kw_only=True)
class SmallResNet(OnImages):
    """The network and the schedule of ``bench.thesis --model small``."""

    measure = "accuracy, %"

    def model(self) -> nn.Module:
        return resnets.small(16, _CLASSES)

    def rate_factor(self, step: int) -> float:
        return stepped(step, self.steps)


@dataclass(frozen=True, kw_only=True)
class PlainClassifier(OnImages):
    """Five convolutions and two linear layers, with no normalisation and no shortcut."""

    measure = "accuracy, %"

    def model(self) -> nn.Module:
        layers: list[nn.Module] = []
        for index, (inputs, outputs) in enumerate(itertools.pairwise([3, 16, 32, 32, 64, 64])):
            layers += [nn.Conv2d(inputs, outputs, 3, 1 + index % 2, 1), nn.ReLU()]
        head = [nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, _CLASSES)]
        model = nn.Sequential(*layers, nn.AvgPool2d(4), nn.Flatten(), *head)
        for layer in model[:-1]:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
        return model


@dataclass(frozen=True, kw_only=True)
class PretrainedResNet(OnImages):
    """With a new head, on enlarged images."""

    measure = "accuracy, %"

    side: int = 64
    frozen_norms: bool = False  # they keep their statistics, so a layer's gain is no longer free

    def model(self) -> nn.Module:
        return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=_CLASSES)

    def losses(self, model: nn.Module, setup: Setup) -> Iterator[Tensor]:
        return super().losses(model.train(not self.frozen_norms), setup)

    def inputs(self, pixels: Tensor) -> Tensor:
        x = pixels / 255
        x = (x - x.new_tensor(timm.data.IMAGENET_DEFAULT_MEAN)) / x.new_tensor(
            timm.data.IMAGENET_DEFAULT_STD
        )
        return F.interpolate(x.permute(0, 3, 1, 2), self.side, mode="bilinear")


@dataclass(frozen=True, kw_only=True)
class Denoiser(OnImages):
    """Five convolutions that predict the noise. The noisy images themselves score 20 dB."""

    measure = "PSNR, dB"

    normalised: bool
    noise: float = 0.1

    def model(self) -> nn.Module:
        layers: list[nn.Module] = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU()]
        for _ in range(3):
            layers.append(nn.Conv2d(32, 32, 3, padding=1, bias=not self.normalised))
            layers += [nn.BatchNorm2d(32), nn.ReLU()] if self.normalised else [nn.ReLU()]
        last = nn.Conv2d(32, 3, 3, padding=1)
        if self.normalised:  # its inputs are ten times the noise, and a random start costs 2 dB
            nn.init.zeros_(last.weight)
        return nn.Sequential(*layers, last)

    def loss(self, model: nn.Module, images: Images, setup: Setup) -> Tensor:
        return self.merit(model, images, setup).mean()

    def merit(self, model: nn.Module, images: Images, setup: Setup) -> Tensor:
        """The mean squared error, for pixels from 0 to 1."""
        clean = (images.pixels / 255 - 0.5).permute(0, 3, 1, 2)
        noise = self.noise * torch.randn_like(clean)
        with setup.autocast():
            predicted: Tensor = model(clean + noise)
        return (predicted.float() - noise).square().mean((1, 2, 3))

    def score(self, model: nn.Module, setup: Setup, split: Split) -> float:
        return -10 * math.log10(super().score(model, setup, split))
