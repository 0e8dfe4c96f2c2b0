"""The proof on the unbounded grid, against fine circular grids."""

import math
import random

import pytest
import torch
from torch import nn

import frame_kernels as fk
from frame_kernels.analysis import controls
from tests.jacobians import circular_matrix, random_layer, roomy_grid, smaller_gram, spans


def geometry_of(layer):
    names = ("stride", "dilation", "groups", "transposed")
    return {name: getattr(layer, name) for name in names if hasattr(layer, name)}


def finely(layer):
    """Just inside the unbounded grid's extremes. The cells are a prime, as dilation repeats."""
    cells = [1, 2003, 101, 29][len(spans(layer))]
    strides = getattr(layer, "stride", ())
    size = [cells * (1 if layer.transposed else stride) for stride in strides]
    return fk.frame_bounds(layer.weight, size, **geometry_of(layer))


@pytest.mark.parametrize("seed", range(60))
def test_the_interval_holds_the_spectrum_and_is_within_the_tolerance(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(controls, "CHUNK_BYTES", 4000)
    if seed % 3 == 0:
        monkeypatch.setattr(controls, "_FFT_LAGS", 3)
    layer, tolerance = random_layer(seed), random.Random(seed).choice([0.1, 0.1, 0.02])
    (lower, upper), (least, most) = (
        fk.unbounded_grid_bounds(layer, tolerance=tolerance),
        finely(layer),
    )
    assert lower <= least and most <= upper <= (1 + tolerance) * most * 1.005
    if most < 9 * least:
        assert lower >= (1 - tolerance) * least * 0.98
    elif most < 100 * least:
        assert lower >= 0.45 * least


@pytest.mark.parametrize("taps", [2, 3, 8, 200])
def test_a_peak_between_the_samples_is_not_missed(taps):
    """A windowed cosine has the sharpest peak that so many taps allow."""
    for frequency in torch.linspace(0, math.pi, 23, dtype=torch.float64):
        angles = frequency * torch.arange(taps)
        weight = torch.stack([angles.cos(), angles.sin()])[:, None]
        weight[..., 1:-1] *= 0.1
        most = fk.frame_bounds(weight, 40_009).upper
        assert most <= fk.unbounded_grid_bounds(weight).upper <= 1.1001 * most


@pytest.mark.parametrize("seed", range(30))
def test_the_cheap_method_is_gershgorins_of_the_dense_gram(seed):
    layer = random_layer(seed).float()
    actual = fk.unbounded_grid_bounds(layer.weight, **geometry_of(layer), method="gershgorin")
    gram = smaller_gram(circular_matrix(layer.double(), roomy_grid(layer))).detach()
    radius = gram.abs().sum(1) - gram.diag()
    least, most = (gram.diag() - radius).min().item(), (gram.diag() + radius).max().item()
    assert actual.lower <= max(0, least) and most <= actual.upper
    assert actual == pytest.approx((max(0, least), most), abs=1e-10 * most)


def test_past_its_budget_it_is_true_and_loose_and_says_so():
    for layer in (nn.Conv2d(8, 24, 3), nn.Linear(30, 30)):
        close, cheap = (fk.unbounded_grid_bounds(layer, method=x) for x in ("tight", "gershgorin"))
        assert not close.note and not cheap.note and 1.5 * close.upper < cheap.upper
        with pytest.warns(RuntimeWarning, match="true but loose"):
            loose = fk.unbounded_grid_bounds(layer, budget=1)
        assert loose == pytest.approx(cheap) and "budget" in repr(loose)
    with pytest.warns(RuntimeWarning, match="true but loose"):
        between = fk.unbounded_grid_bounds(layer := nn.Conv2d(8, 24, 3), tolerance=1e-9, budget=1e9)
    assert finely(layer).upper <= between.upper <= 1.01 * finely(layer).upper


@pytest.mark.parametrize("scale", [0, 1e-170, 1e-100, 1e100, 1e170])
def test_weights_whose_squares_leave_the_range_of_float64(scale):
    weight = torch.randn(12, 3, 3, dtype=torch.float64)
    usual, scaled = fk.unbounded_grid_bounds(weight), fk.unbounded_grid_bounds(scale * weight)
    assert scaled.upper == pytest.approx(usual.upper * scale * scale, rel=1e-6, abs=1e-323)
    assert (scaled.upper > 0) == (scale > 0) and scaled.lower < math.inf


@pytest.mark.parametrize(
    "options", [{"tolerance": 0}, {"budget": math.nan}, {"method": "exact"}, {"stride": 2}]
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=r"must be|own geometry"):
        fk.unbounded_grid_bounds(nn.Conv1d(2, 2, 3), **options)
