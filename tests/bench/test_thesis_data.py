"""The published formats, on small files, and what is done to their images."""

import pickle

import numpy as np
import pytest
import scipy.io
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import datasets

from bench.thesis.batches import augment, batches
from bench.thesis.corruptions import describe, make_corrupted, read_corrupted
from bench.thesis.data import CIFAR10_CLASSES, Data, Images, read, read_folder, split
from bench.thesis.settings import Settings


def random_pixels(count):
    return torch.randint(256, (count, 32, 32, 3), dtype=torch.uint8)


def numbered(count):
    return Images(random_pixels(count), torch.arange(count))


def assert_holds(images, pixels):
    """Image i was written with label i."""
    assert sorted(images.labels.tolist()) == list(range(len(pixels)))
    assert torch.equal(images.pixels, pixels[images.labels])


@pytest.fixture
def no_checksums(monkeypatch):
    for module in (datasets.cifar, datasets.svhn):
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)


@pytest.mark.parametrize(
    ("dataset", "loader", "key"),
    [("cifar10", datasets.CIFAR10, "labels"), ("cifar100", datasets.CIFAR100, "fine_labels")],
)
def test_cifar_pickles(tmp_path, no_checksums, dataset, loader, key):
    folder, pixels = tmp_path / loader.base_folder, random_pixels(10)
    folder.mkdir()
    for files in (loader.train_list, loader.test_list):
        for (name, _), own in zip(files, torch.arange(10).chunk(len(files)), strict=True):
            planes = pixels[own].permute(0, 3, 1, 2).flatten(1).numpy()
            (folder / name).write_bytes(pickle.dumps({"data": planes, key: own.tolist()}))
    meta = {loader.meta["key"]: CIFAR10_CLASSES}
    (folder / loader.meta["filename"]).write_bytes(pickle.dumps(meta))
    data = read(dataset, tmp_path)
    assert_holds(data.train, pixels)
    assert_holds(data.test, pixels)
    assert data.classes == CIFAR10_CLASSES


def test_svhn_matrices_where_zero_is_labelled_ten(tmp_path, no_checksums):
    parts = {"train": random_pixels(10), "test": random_pixels(10)}
    labels = np.array([[10], *([digit] for digit in range(1, 10))], np.uint8)
    for part, pixels in parts.items():
        content = {"X": pixels.permute(1, 2, 3, 0).numpy(), "y": labels}
        scipy.io.savemat(tmp_path / f"{part}_32x32.mat", content)
    data = read("svhn", tmp_path)
    assert_holds(data.train, parts["train"])
    assert_holds(data.test, parts["test"])


@pytest.mark.parametrize("dataset", ["cifar10", "cifar100", "svhn"])
def test_a_missing_set_names_the_way_out(tmp_path, dataset):
    with pytest.raises(ValueError, match="--download"):
        read(dataset, tmp_path)


def test_a_folder_takes_grey_images_and_refuses_other_sizes(tmp_path):
    (tmp_path / "cat").mkdir()
    Image.new("L", (32, 32), 7).save(tmp_path / "cat" / "grey.png")
    assert (read_folder(tmp_path)[0].pixels == 7).all()
    Image.new("RGB", (64, 32)).save(tmp_path / "cat" / "wide.png")
    with pytest.raises(ValueError, match=r"wide\.png is 64x32"):
        read_folder(tmp_path)


def test_validation_is_apart_from_training_and_the_same_for_every_run():
    data = Data(numbered(50), numbered(0), numbered(1), [], "")
    whole = split(data, Settings.of(validation_size=10, batch=8))
    part = split(data, Settings.of(validation_size=10, batch=8, train_size=16, seed=1))
    assert sorted(whole.train.labels.tolist() + whole.validation.labels.tolist()) == [*range(50)]
    assert torch.equal(whole.validation.labels, part.validation.labels)
    assert (whole.train.size, part.train.size) == (40, 16)
    with pytest.raises(ValueError, match="50 images cannot give 10 to validation and 41"):
        split(data, Settings.of(validation_size=10, batch=8, train_size=41))


def test_augmentation_is_a_padded_crop_and_a_mirror(device):
    pixels, corners = random_pixels(3), [(0, 8), (4, 4), (7, 1)]
    flipped = torch.tensor([False, True, True], device=device)
    got = augment(pixels.to(device), torch.tensor(corners, device=device), flipped).cpu()
    for index, (top, left) in enumerate(corners):
        crop = F.pad(pixels[index], (0, 0, 4, 4, 4, 4))[top : top + 32, left : left + 32]
        assert torch.equal(got[index], crop.flip(1) if flipped[index] else crop)


def test_processes_share_the_batches_of_one():
    images = numbered(21)

    def epoch(rank, world):
        torch.manual_seed(3)
        return list(batches(images, 4, True, rank, world))

    alone = epoch(0, 1)
    assert len(torch.cat([batch.labels for batch in alone]).unique()) == 20
    for rank in (0, 1):
        for whole, share in zip(alone, epoch(rank, 2), strict=True):
            assert torch.equal(share.pixels, whole.pixels[rank::2])
            assert torch.equal(share.labels, whole.labels[rank::2])


def test_made_corruptions_repeat_and_are_not_called_cifar_10_c(tmp_path):
    data = Data(numbered(0), numbered(0), numbered(5), ["a", "b"], "")
    for name in ("first", "second"):
        make_corrupted(data, tmp_path / name, 1)
    first, second = (dict(read_corrupted(tmp_path / name)) for name in ("first", "second"))
    assert len(first) == 19
    assert all(torch.equal(first[name].pixels, second[name].pixels) for name in first)
    noisy = first["gaussian_noise"]
    noise = (noisy.pixels.float() - data.test.pixels[noisy.labels]).std((1, 2, 3))
    assert (noise.diff() > 0).all()
    assert noise[0] < 30  # against another image than the label's it would be about 100
    assert describe(tmp_path / "first")[0].startswith("imagecorruptions")
    with pytest.raises(ValueError, match="exists already"):
        make_corrupted(data, tmp_path / "first", 1)


def test_corruptions_that_do_not_match_their_labels(tmp_path):
    np.save(tmp_path / "labels.npy", np.zeros(5, np.uint8))
    np.save(tmp_path / "fog.npy", random_pixels(4).numpy())
    with pytest.raises(ValueError, match=r"fog\.npy holds uint8 \(4, 32, 32, 3\), not 5"):
        dict(read_corrupted(tmp_path))
