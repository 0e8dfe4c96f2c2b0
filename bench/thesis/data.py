"""Reads the data sets into tensors, and splits them."""

import hashlib
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision import datasets

from bench.thesis.settings import Dataset, Settings

SIDE = 32
CIFAR10_CLASSES = [
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
]


class Images(NamedTuple):
    pixels: Tensor  # uint8 [images, SIDE, SIDE, 3]
    labels: Tensor  # int64 [images]

    @property
    def size(self) -> int:
        return len(self.labels)

    def take(self, which: Tensor | slice) -> "Images":
        return Images(self.pixels[which], self.labels[which])

    def shuffled(self) -> "Images":
        """One fixed order, so that every run and seed sees the same subsets."""
        return self.take(torch.randperm(self.size, generator=torch.Generator().manual_seed(0)))

    def to(self, device: torch.device) -> "Images":
        return Images(self.pixels.to(device), self.labels.to(device))


class Data(NamedTuple):
    train: Images
    validation: Images
    test: Images
    classes: list[str]
    fingerprint: str


def images_of(pixels: np.ndarray, labels: np.ndarray | list[int], source: Path) -> Images:
    if not len(labels):
        raise ValueError(f"{source} holds no images to use.")
    if pixels.dtype != np.uint8 or pixels.shape != (len(labels), SIDE, SIDE, 3):
        raise ValueError(
            f"{source} holds {pixels.dtype} {pixels.shape}, "
            f"not {len(labels)} uint8 images of {SIDE}x{SIDE}x3."
        )
    return Images(torch.tensor(np.ascontiguousarray(pixels)), torch.tensor(labels).long())


def fingerprint_of(*parts: Images) -> str:
    digest = hashlib.sha256()
    for pixels, labels in parts:
        digest.update(pixels.numpy().data)
        digest.update(labels.numpy().data)
    return digest.hexdigest()[:16]


def read_folder(folder: Path, skip: str = "") -> tuple[Images, list[str]]:
    """`folder/<class>/<image>`, and the classes' names. `skip` is a pattern of file names."""
    found = datasets.ImageFolder(folder)
    samples = [(path, label) for path, label in found.samples if not fnmatch(Path(path).name, skip)]
    pixels = np.empty((len(samples), SIDE, SIDE, 3), np.uint8)
    for index, (path, _) in enumerate(samples):
        image = found.loader(path)
        if image.size != (SIDE, SIDE):
            raise ValueError(f"{path} is {image.width}x{image.height}; resize it to {SIDE}x{SIDE}.")
        pixels[index] = image
    return images_of(pixels, [label for _, label in samples], folder), found.classes


def _read(dataset: Dataset, root: Path, part: str, download: bool) -> tuple[Images, list[str]]:
    if dataset == "folder":
        return read_folder(root / part)
    try:
        if dataset == "svhn":
            svhn = datasets.SVHN(root, part, download=download)
            return images_of(svhn.data.transpose(0, 2, 3, 1), svhn.labels, root), list("0123456789")
        loader = datasets.CIFAR10 if dataset == "cifar10" else datasets.CIFAR100
        cifar = loader(root, part == "train", download=download)
        return images_of(cifar.data, cifar.targets, root), cifar.classes
    except RuntimeError as error:
        raise ValueError(f"{root} holds no intact {dataset}; --download fetches it.") from error


@cache
def read(dataset: Dataset, root: Path, download: bool = False) -> Data:
    """The whole set, its training images shuffled and none of them held out."""
    train, classes = _read(dataset, root, "train", download)
    test, test_classes = _read(dataset, root, "test", download)
    if classes != test_classes:
        raise ValueError(f"{root}: train has the classes {classes}, but test has {test_classes}.")
    return Data(train.shuffled(), train.take(slice(0)), test, classes, fingerprint_of(train, test))


def split(data: Data, settings: Settings) -> Data:
    """`split_off`, with the sizes checked."""
    free = data.train.size - settings.validation_size
    size = settings.train_size or free
    if not settings.batch <= size <= free:
        raise ValueError(
            f"{data.train.size} images cannot give {settings.validation_size} to validation and "
            f"{max(size, settings.batch)} to training in batches of {settings.batch}; "
            "change --validation-size, --train-size or --batch."
        )
    return split_off(data, size, settings.validation_size)


def split_off(data: Data, train_size: int, validation_size: int) -> Data:
    """Holds out the last training images, and trains on the first."""
    held_out = data.train.take(slice(data.train.size - validation_size, None))
    return data._replace(train=data.train.take(slice(train_size)), validation=held_out)
