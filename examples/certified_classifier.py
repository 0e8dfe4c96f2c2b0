"""A 1-Lipschitz CIFAR-10 classifier from plain layers, and its certified accuracy.

``python examples/certified_classifier.py`` downloads the data; ``--images FOLDER`` reads
``FOLDER/train/<class>/*`` and ``FOLDER/test/<class>/*`` instead.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import datasets

import frame_kernels as fk

RADIUS = 36 / 255  # Euclidean, for pixels from 0 to 1
BATCH = 64


class Centred(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images - 0.5


def network(
    convolution: Callable[..., nn.Module] = nn.Conv2d, linear: Callable[..., nn.Module] = nn.Linear
) -> nn.Module:
    layers: list[nn.Module] = [Centred()]
    for inputs, outputs, stride in [(3, 32, 2), (32, 64, 2), (64, 64, 1), (64, 128, 2)]:
        layers += [convolution(inputs, outputs, 3, stride, padding=1), fk.MaxMin()]
    return nn.Sequential(*layers, nn.Flatten(), linear(2048, 128), fk.MaxMin(), linear(128, 10))


def margin_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross entropy that asks for a margin, with the constants of Prach and Lampert (2022)."""
    offset = math.sqrt(2) * F.one_hot(labels, logits.shape[1])
    return F.cross_entropy(4 * (logits - offset), labels) / 4


def read(folder: Path | None, part: str) -> tuple[Tensor, Tensor]:
    found = datasets.ImageFolder(folder / part) if folder else None
    found = found or datasets.CIFAR10("data", part == "train", download=True)
    pixels = torch.from_numpy(np.stack([np.asarray(image) for image, _ in found]))
    return pixels.permute(0, 3, 1, 2), torch.tensor(found.targets)


def main(folder: Path | None, steps: int) -> None:
    (pixels, labels), (test_pixels, test_labels) = read(folder, "train"), read(folder, "test")
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps, cycle_momentum=False)

    fk.FrameConstraint(model, (1, 1), optimizer=optimizer)  # hold
    for step in range(steps):
        batch = torch.randint(len(labels), (BATCH,))
        images = (pixels[batch].flip(3) if step % 2 else pixels[batch]) / 255
        loss = margin_loss(model(images), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 500 == 0:
            print(f"step {step} of {steps}: loss {loss:.3f}", flush=True)

    print(fk.project_(model, (1, 1)))  # prove each layer
    bound = fk.lipschitz_bound(model, images[:1])  # and the network
    with torch.no_grad():
        logits = torch.cat([model.eval()(part / 255) for part in test_pixels.split(500)])
    radii = fk.certified_radius(logits, test_labels, bound)
    print(f"Lipschitz bound {bound:.4f}; accuracy {(radii > 0).float().mean():.1%}")
    print(f"certified at radius 36/255: {(radii > RADIUS).float().mean():.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, metavar="FOLDER")
    parser.add_argument("--steps", type=int, default=4000)
    options = parser.parse_args()
    main(options.images, options.steps)
