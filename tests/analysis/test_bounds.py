import math
import random

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import frame_kernels as fk
from frame_kernels.analysis import spectrum
from frame_kernels.analysis.bounds import read_layer
from tests.jacobians import (
    circular_matrix,
    jacobian,
    random_layer,
    roomy_grid,
    smaller_gram,
    spans,
    wrapping_size,
)


def extremes(matrix):
    squares = torch.linalg.svdvals(matrix.detach()) ** 2
    return squares.min().item(), squares.max().item()


@pytest.mark.parametrize("seed", range(40))
def test_certified_bounds_are_gershgorins_of_the_dense_gram(seed):
    layer = random_layer(seed).float()
    actual = fk.certified_bounds(layer)
    gram = smaller_gram(circular_matrix(layer.double(), roomy_grid(layer))).detach()
    radius = gram.abs().sum(1) - gram.diag()
    wanted = (gram.diag() - radius).min().item(), (gram.diag() + radius).max().item()
    assert actual == pytest.approx(wanted, rel=1e-12, abs=1e-14)


@pytest.mark.parametrize("seed", range(60))
def test_frame_bounds_on_any_grid_even_where_lags_wrap(seed, monkeypatch):
    monkeypatch.setattr(spectrum, "CHUNK_BYTES", 2000)
    layer, rng = random_layer(seed), random.Random(seed)
    grid = [rng.randint(1, 6) for _ in spans(layer)]
    size = grid
    if grid and not layer.transposed:
        size = [cells * stride for cells, stride in zip(grid, layer.stride, strict=True)]
    actual, certified = fk.frame_bounds(layer, size), fk.certified_bounds(layer)
    assert actual == pytest.approx(extremes(circular_matrix(layer, grid)), rel=1e-11, abs=1e-14)
    assert certified.lower - 1e-14 <= actual.lower <= actual.upper <= certified.upper + 1e-14


@pytest.mark.parametrize("seed", range(40))
def test_exact_spectrum_is_that_of_the_circular_layers_jacobian(seed):
    layer = random_layer(seed, "circular")
    size = wrapping_size(layer, seed)
    matrix = jacobian(layer, size)
    values = torch.linalg.svdvals(matrix[:, matrix.any(0)]).square().flip(0)
    assert fk.frame_bounds(layer, input_size=size) == pytest.approx(values[[0, -1]].tolist())
    example = torch.zeros(1, matrix.shape[1] // math.prod(size), *size, dtype=torch.float64)
    exact = fk.frame_report(layer, example).layers[0].spectrum
    ranks = [math.ceil(percent * len(values) / 100) - 1 for percent in (5, 50, 95)]
    actual = [exact.percentile_5, exact.median, exact.percentile_95]
    assert actual == pytest.approx(values[ranks].tolist(), rel=1e-9)


def test_chunks_stay_within_their_budget():
    _, operator = read_layer(nn.Conv2d(16, 16, 3))
    sizes = [symbols.nbytes for _, symbols in operator.symbols((128, 128), (1, 1))]
    assert max(sizes) <= spectrum.CHUNK_BYTES < sum(sizes)


def test_every_guarantee_holds_for_the_layers_own_jacobian():
    """Near a tight frame the interval is narrow, so any effect of a border leaves it."""
    seen, broken = set(), set()
    for seed in range(400):
        rng = random.Random(seed)
        mode = rng.choice(["zeros", "circular", "circular", "reflect", "replicate"])
        transposed = mode == "zeros" and rng.random() < 0.5
        kernel, stride, dilation = rng.randint(1, 5), rng.randint(1, 3), rng.randint(1, 2)
        span = dilation * (kernel - 1)
        padding = rng.choice([0, span // 2, span // 2, rng.randint(0, span + 1)])
        if stride == 1 and mode == "circular" and rng.random() < 0.3:
            padding = "same"
        layer = (nn.ConvTranspose1d if transposed else nn.Conv1d)(
            *(rng.randint(1, 2), rng.randint(1, 5), kernel, stride, padding),
            dilation=dilation,
            padding_mode=mode,
            dtype=torch.float64,
        )
        fk.init_tight_frame_(layer)
        layer.weight.data = layer.weight.data.roll(rng.randint(0, 4), 2)
        layer.weight.data += 1e-3 * torch.randn_like(layer.weight)
        size = [2 * span + rng.randint(4, 9)]
        example = torch.zeros(layer.in_channels, *size, dtype=torch.float64)
        row = fk.frame_report(layer, example).layers[0]
        matrix = jacobian(layer, size)
        matrix = matrix.T if row.side == "input" else matrix
        # Pixels that no tap touches are left out; channels never are.
        rows = matrix[matrix.any(1)] if (row.side == "input") != transposed else matrix
        least, most = torch.linalg.eigvalsh(rows @ rows.T)[[0, -1]].tolist()
        lower_holds, upper_holds = least >= row.lower - 1e-12, most <= row.upper + 1e-12
        assert lower_holds or row.holds != "both", layer
        assert upper_holds or row.holds == "neither", layer
        assert row.lipschitz is None or math.sqrt(most) <= row.lipschitz + 1e-12
        assert row.condition is None or most / least <= row.condition + 1e-9
        seen.add((row.holds, row.reason))
        if not (upper_holds if row.holds == "neither" else lower_holds):
            broken.add((row.holds, row.reason))
    assert len(seen) == 10
    assert broken == {verdict for verdict in seen if verdict[0] != "both"}  # no refusal is idle


def test_no_guarantee_without_a_size_or_for_a_forward_of_its_own():
    class Doubled(nn.Conv2d):
        def forward(self, x):
            return 2 * super().forward(x)

    strided = nn.Conv2d(2, 8, 3, 2, 1, padding_mode="circular")
    for layer in (strided, Doubled(2, 2, 1)):
        row = fk.frame_report(layer).layers[0]
        assert (row.holds, row.lipschitz, row.condition) == ("neither", None, None)
    assert fk.frame_report(strided, torch.zeros(2, 8, 8)).layers[0].holds == "both"
    assert fk.frame_report(strided, torch.zeros(2, 8, 7)).layers[0].holds == "neither"


def test_pixels_beyond_the_last_window_and_padding_that_was_changed():
    patches = nn.Conv1d(1, 8, 4, 4)
    rows = [fk.frame_report(patches, torch.zeros(1, size)).layers[0] for size in (8, 9)]
    assert [(row.holds, row.skips_pixels) for row in rows] == [("both", False), ("both", True)]
    patches.padding = 1
    assert fk.frame_report(patches).layers[0].holds == "upper"


def test_a_computed_weight_is_read_without_advancing_it(device):
    layer = spectral_norm(nn.Linear(30, 20, device=device))
    assert fk.frame_bounds(layer) == fk.frame_bounds(layer)
    assert fk.frame_bounds(layer) == pytest.approx(extremes(layer.eval().weight.double()))


@pytest.mark.parametrize(
    ("layer", "size", "error", "message"),
    [
        (torch.ones(2, 2), 4, TypeError, "module, not Tensor"),
        (nn.Sequential(nn.Linear(2, 2)), 4, ValueError, "not a single layer.*'0'"),
        (nn.MultiheadAttention(4, 2), 4, ValueError, "not a single layer"),
        (nn.Conv2d(2, 2, 3), None, ValueError, "2 positive integers"),
        (nn.Conv2d(2, 2, 3), (2, 8, 8), ValueError, "without batch and channels"),
        (nn.Conv2d(2, 2, 3), 0, ValueError, "positive"),
        (nn.Conv2d(2, 2, 3, 2), (8, 7), ValueError, r"use \(8, 8\)"),
        (nn.Conv2d(2, 2, 3, device="meta"), 8, ValueError, "meta device"),
    ],
)
def test_bad_arguments(layer, size, error, message):
    with pytest.raises(error, match=message):
        fk.frame_bounds(layer, size)


@pytest.mark.parametrize("function", [fk.certified_bounds, fk.frame_bounds])
def test_a_nan_weight_has_no_bounds(function):
    layer = nn.Linear(3, 3)
    layer.weight.data[1, 1] = math.nan
    with pytest.raises(ValueError, match="NaN or infinite"):
        function(layer)
