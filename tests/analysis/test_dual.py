import math

import pytest
import torch
from torch import nn

import frame_kernels as fk
from frame_kernels.analysis import pseudo_inverse, spectrum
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


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(1, 3, 3, 2, 1, padding_mode="circular"),
        nn.Conv1d(1, 4, 3, 2, 1),
        nn.Conv1d(2, 1, 3),
        nn.ConvTranspose1d(1, 1, 4, 2),
        nn.Linear(4, 6),
    ],
    ids=str,
)
def test_gradients_for_the_output_and_the_layer(layer):
    layer, x = layer.double(), torch.randn(2, getattr(layer, "in_channels", 1), 4).double()
    output = (layer(x) + 0.01).detach().requires_grad_()
    inputs = [output, layer.weight, layer.bias]  # gradcheck moves the layer's own in place
    assert torch.autograd.gradcheck(
        lambda y, *_: fk.reconstruct(layer, y, 4), inputs, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(
        lambda y, *_: fk.reconstruct(layer, y, 4), inputs, fast_mode=True
    )
    assert not fk.reconstruct(layer, output.detach(), 4).requires_grad


def test_the_round_trip_has_no_gradient_for_the_weight():
    layer = nn.Linear(8, 32)
    fk.reconstruct(layer, layer(torch.randn(5, 8))).square().sum().backward()
    assert layer.weight.grad.norm() < 1e-4


def near_tight(layer):
    fk.init_tight_frame_(layer, (1, 1))
    layer.weight.data += 0.01 * torch.randn_like(layer.weight) * layer.weight.std()
    return layer.requires_grad_(False)


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (nn.Conv1d(1, 32, 32, stride=8, padding=31), [22050]),
        (nn.Conv1d(1, 32, 32, stride=8, padding=24), [22050]),
        (nn.Conv2d(3, 24, 3, 2, 1, padding_mode="circular"), [15, 15]),
        (nn.Conv2d(3, 24, 3, 2, 1, padding_mode="reflect"), [15, 13]),
        (nn.ConvTranspose2d(8, 4, 4, 2, 1), [9, 7]),
    ],
    ids=str,
)
def test_any_size_and_border_in_float32(layer, size):
    x = torch.randn(2, layer.in_channels, *size)
    x[1] *= 1e-25
    layer.bias = None
    recovered = fk.reconstruct(near_tight(layer), layer(x), size)
    assert (
        max(oracle.error(a.double(), b.double()) for a, b in zip(recovered, x, strict=True)) < 2e-6
    )


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (nn.Conv1d(1, 32, 32, stride=8, padding=24), [803]),
        (nn.Conv2d(3, 24, 3, 2, 1, padding_mode="circular"), [16, 15]),
    ],
    ids=str,
)
def test_a_size_that_was_guessed_wrongly_is_noticed(layer, size):
    x = torch.randn(layer.in_channels, *size)
    with pytest.raises(ValueError, match="pass the real one as input_size"):
        fk.reconstruct(layer, layer(x))
    with pytest.raises(ValueError, match="pass the real input_size"):
        fk.reconstruct(layer, layer(x), [n + 16 for n in size])


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1e-8), (torch.bfloat16, 1e-3)])
def test_an_answer_that_is_lost_beside_the_bias_is_refused(dtype, scale):
    layer, x = nn.Linear(8, 32, dtype=dtype), torch.randn(50, 8, dtype=dtype)
    assert oracle.error(fk.reconstruct(layer, layer(x)).float(), x.float()) < 0.01
    assert not fk.reconstruct(layer, layer(0 * x)).any()
    layer.weight.data *= scale
    with pytest.raises(fk.NotAFrameError, match="beside its bias"):
        fk.reconstruct(layer, layer(x))


def test_a_layer_that_loses_a_direction_is_refused():
    difference = nn.Conv1d(1, 1, 3, padding=1, padding_mode="circular")
    difference.weight.data = torch.tensor([[[1.0, -1.0, 0.0]]])  # blind to constants
    low_rank, zero = nn.Linear(40, 60), nn.Linear(3, 3)
    low_rank.weight.data = torch.randn(60, 39) @ torch.randn(39, 40)
    nn.init.zeros_(zero.weight)
    cropped = nn.Conv1d(1, 4, 3)
    fk.init_tight_frame_(cropped)  # on the central tap, which misses the first and the last pixel
    cases = [(difference, (1, 8)), (low_rank, (60,)), (zero, (3,)), (cropped, (4, 5000))]
    for layer, shape in cases:
        with pytest.raises(fk.NotAFrameError, match="is not a frame"):
            fk.reconstruct(layer, torch.randn(shape))


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.ConvTranspose1d(2, 4, 4, 4), (4, 3), "smaller than the kernel"),
        (nn.Conv2d(2, 4, 1), (1, 2, 5, 5), "returns 4 channels"),
        (nn.Conv2d(2, 4, 1), (4, 5), "returns 4 channels"),
    ],
)
def test_bad_arguments(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        fk.reconstruct(layer, torch.randn(shape))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(2, 40, 7, 2, 12, dilation=1, groups=2),
        nn.Conv2d(2, 9, (3, 2), padding=(4, 1), dilation=(2, 1)),
        nn.Conv2d(12, 6, 3, 2, groups=2),
        nn.ConvTranspose1d(3, 9, 5, 2, dilation=3),
    ],
    ids=str,
)
def test_the_gram_as_one_convolution(layer, monkeypatch):
    monkeypatch.delattr(pseudo_inverse, "prove")  # every other way needs it
    fk.init_tight_frame_(layer)
    layer.weight.data += 0.03 * layer.weight.std() * torch.randn_like(layer.weight)
    size = [9] * len(layer.kernel_size)
    x = torch.randn(2, layer.in_channels, *size)
    recovered = fk.reconstruct(layer, layer(x), size)
    matrix = jacobian(layer.double(), size)
    wanted = x.double().flatten(1) @ torch.linalg.pinv(matrix) @ matrix
    assert oracle.error(recovered.flatten(1), wanted) < 1e-5
