import math

import pytest
import torch
from torch import nn

import frame_kernels as fk
from frame_kernels.analysis import spectrum
from tests import oracle
from tests.jacobians import jacobian, random_layer, wrapping_size


def assert_is_the_pseudo_inverse(layer, size):
    matrix = jacobian(layer, size)
    x = torch.randn(3, matrix.shape[1] // math.prod(size), *size, dtype=torch.float64)
    noise = torch.randn_like(layer(x))  # off the range, where only the canonical dual agrees
    wanted = (x.flatten(1) @ matrix.T + noise.flatten(1)) @ torch.linalg.pinv(matrix).T
    assert oracle.error(fk.reconstruct(layer, layer(x) + noise), wanted.view_as(x)) < 1e-10


@pytest.mark.parametrize("seed", range(60))
def test_is_the_pseudo_inverse_of_the_jacobian(seed, monkeypatch):
    monkeypatch.setattr(spectrum, "CHUNK_BYTES", 2000)
    layer = random_layer(seed, "circular")
    assert_is_the_pseudo_inverse(layer, wrapping_size(layer, seed))


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (nn.Conv2d(2, 9, 2, 2), (4, 6)),
        (nn.Conv2d(3, 5, 1, 2), (4, 6)),
        (nn.Conv1d(2, 5, 2, 2, dilation=3), (8,)),
        (nn.Conv2d(2, 3, (4, 2), padding="same", padding_mode="circular"), (5, 4)),
        (nn.Conv2d(1, 5, (3, 2), (1, 2), (1, 0), padding_mode="circular"), (5, 4)),
        (nn.ConvTranspose2d(4, 6, 2, 2, groups=2), (3, 2)),
        (nn.ConvTranspose1d(7, 2, 2, 3, output_padding=1, dilation=2), (4,)),
    ],
    ids=str,
)
def test_windows_that_do_not_overlap_and_uneven_padding(layer, size):
    assert_is_the_pseudo_inverse(layer.double(), size)


def test_keeps_the_dtype_device_and_batch_shape(device):
    convolution = nn.Conv2d(3, 20, 3, 2, 1, padding_mode="circular")
    for layer, shape in [
        (nn.Linear(4, 9), (2, 3, 4)),
        (nn.Linear(4, 9), (4,)),
        (convolution, (3, 6, 8)),
    ]:
        x = torch.randn(shape, device=device)
        output = layer.cpu()(x.cpu()).to(device)
        torch.testing.assert_close(fk.reconstruct(layer.to(device), output), x)


def test_is_differentiable_in_the_output():
    layer = nn.Conv1d(1, 3, 3, 2, 1, padding_mode="circular", dtype=torch.float64)
    output = torch.randn(1, 3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda y: fk.reconstruct(layer, y), [output])


def test_a_layer_that_loses_a_direction_is_refused():
    difference = nn.Conv1d(1, 1, 3, padding=1, padding_mode="circular")
    difference.weight.data = torch.tensor([[[1.0, -1.0, 0.0]]])  # blind to constants
    low_rank, zero = nn.Linear(40, 60), nn.Linear(3, 3)
    low_rank.weight.data = torch.randn(60, 39) @ torch.randn(39, 40)
    nn.init.zeros_(zero.weight)
    for layer, shape in [(difference, (1, 8)), (low_rank, (60,)), (zero, (3,))]:
        with pytest.raises(fk.NotAFrameError, match="is not a frame"):
            fk.reconstruct(layer, torch.randn(shape))


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.Conv2d(2, 4, 3, padding=1), (4, 5, 5), "zero padding.*circular"),
        (nn.Conv2d(4, 2, 3), (2, 5, 5), "no padding"),
        (nn.Conv1d(2, 4, 3, padding=2, padding_mode="circular"), (4, 5), "more than once"),
        (nn.ConvTranspose1d(2, 4, 4, 2), (4, 8), "no dual frame"),
        (nn.ConvTranspose1d(2, 4, 4, 4), (4, 3), "smaller than the kernel"),
        (nn.Conv2d(2, 4, 1), (1, 2, 5, 5), "returns 4 channels"),
        (nn.Conv2d(2, 4, 1), (4, 5), "returns 4 channels"),
    ],
)
def test_bad_arguments(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        fk.reconstruct(layer, torch.randn(shape))
