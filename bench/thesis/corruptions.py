"""Corrupted test sets in CIFAR-10-C's format: `<corruption>.npy` files and one `labels.npy`."""

from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from bench.thesis import store
from bench.thesis.data import CIFAR10_CLASSES, Data, Images, images_of

_LIBRARY = "imagecorruptions-imaug"
_SEVERITIES = 5
_OWN_GENERATOR = ("impulse_noise", "glass_blur")  # the others draw from NumPy's global one


def describe(folder: Path) -> tuple[str, list[str]]:
    """The name that results carry, and the classes. Only our own sets have an `origin.json`."""
    if not (folder / "origin.json").exists():
        return "CIFAR-10-C", CIFAR10_CLASSES
    origin = store.read_json(folder / "origin.json")
    return origin["name"], origin["classes"]


def read_corrupted(folder: Path) -> Iterator[tuple[str, Images]]:
    """One corruption at a time, with all of its severities."""
    paths = sorted(path for path in folder.glob("*.npy") if path.stem != "labels")
    if not paths:
        raise ValueError(f"{folder} has no <corruption>.npy files.")
    labels = _array(folder / "labels.npy")
    for path in paths:
        yield path.stem, images_of(_array(path), labels, path)


def _array(path: Path) -> Any:
    with store.reading(path, "download or make it again"):
        return np.load(path)


def make_corrupted(data: Data, folder: Path, per_severity: int) -> None:
    """Each severity gets other test images, which costs nothing and covers more of them."""
    import imagecorruptions  # only this command needs it, and it takes seconds to import

    count = _SEVERITIES * per_severity
    if count > data.test.size:
        raise ValueError(f"{_SEVERITIES} severities need {count} test images of {data.test.size}.")
    clean = data.test.shuffled().take(slice(count))
    np.random.seed(0)
    with store.new_folder(folder) as partial:
        for name in tqdm(imagecorruptions.get_corruption_names("all"), desc="corruptions"):
            images = []
            for index, image in enumerate(clean.pixels.numpy()):
                seed = {"seed": index} if name in _OWN_GENERATOR else {}
                images.append(
                    imagecorruptions.corrupt(image, 1 + index // per_severity, name, **seed)
                )
            np.save(partial / f"{name}.npy", images)
        np.save(partial / "labels.npy", clean.labels.numpy())
        origin = {"name": f"{_LIBRARY} {version(_LIBRARY)}", "classes": data.classes}
        store.write_json(partial / "origin.json", origin)
