import math
import random

import pytest
import torch
from timm.layers import StdConv2d
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.parametrizations import spectral_norm

import frame_kernels as fk
from frame_kernels.analysis import spectrum
from frame_kernels.analysis.running import read_layer
from tests.analysis import claims
from tests.jacobians import (
    circular_matrix,
    jacobian,
    random_layer,
    spans,
    wrapping_size,
)


def extremes(matrix):
    squares = torch.linalg.svdvals(matrix.detach()) ** 2
    return squares.min().item(), squares.max().item()


@pytest.mark.parametrize("seed", range(60))
def test_frame_bounds_on_any_grid_even_where_lags_wrap(seed, monkeypatch):
    monkeypatch.setattr(spectrum, "CHUNK_BYTES", 2000)
    layer, rng = random_layer(seed), random.Random(seed)
    grid = [rng.randint(1, 6) for _ in spans(layer)]
    size = grid
    if grid and not layer.transposed:
        size = [cells * stride for cells, stride in zip(grid, layer.stride, strict=True)]
    actual, certified = fk.frame_bounds(layer, size), fk.unbounded_grid_bounds(layer)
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
    operator = read_layer(nn.Conv2d(16, 16, 3)).operator
    sizes = [symbols.nbytes for _, symbols in operator.symbols((128, 128), (1, 1))]
    assert max(sizes) <= spectrum.CHUNK_BYTES < sum(sizes)


def test_every_claim_holds_for_the_layers_own_jacobian():
    results = [claims.check(seed) for seed in range(500)]
    seen = {result[:2] for result in results}
    assert len(seen) == 12
    broken = {(holds, why) for holds, why, low, high in results if (low, high)[holds == "neither"]}
    assert broken == {verdict for verdict in seen if verdict[0] != "both"}  # no refusal is idle


def with_hook(register):
    layer = nn.Conv2d(8, 16, 3, padding=1)
    getattr(layer, register)(lambda module, *args: None)
    return layer


def with_forward():
    layer = nn.Conv2d(8, 16, 3, padding=1)
    layer.forward = lambda x: 10 * nn.Conv2d.forward(layer, x)
    return layer


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (StdConv2d(8, 16, 3, padding=1), "its own forward"),
        (with_hook("register_forward_hook"), "a forward hook"),
        (with_hook("register_forward_pre_hook"), "a forward pre-hook"),
        (with_forward(), "has been replaced"),
    ],
)
def test_what_cannot_be_vouched_for_is_refused_everywhere(layer, reason):
    x = torch.zeros(1, 8, 4, 4)
    for call in (fk.certified_bounds, fk.frame_bounds):
        with pytest.raises(ValueError, match=reason):
            call(layer, 4)
    with pytest.raises(ValueError, match=reason):
        fk.reconstruct(layer, layer(x))
    row = fk.frame_report(layer, x, bounds=(0, 1e9), method="gershgorin").layers[0]
    assert (row.holds, row.lipschitz, row.condition, row.inside) == ("neither", None, None, False)
    assert reason in row.reason
    grid, bare = fk.unbounded_grid_bounds(layer), fk.unbounded_grid_bounds(layer.weight)
    assert grid.upper > 100 * bare.upper if isinstance(layer, StdConv2d) else grid == bare


def test_a_global_hook_is_a_doubt_and_hooks_that_compute_the_weight_are_not():
    layer = prune.l1_unstructured(nn.Linear(5, 9), "weight", 0.3)
    assert fk.certified_bounds(layer) == pytest.approx(extremes(layer.weight.double()))
    with nn.modules.module.register_module_forward_hook(lambda *args: None):  # noqa: SIM117
        with pytest.raises(ValueError, match="global forward hook"):
            fk.certified_bounds(layer)


def test_padding_that_copies_pixels_gets_a_true_bound_and_no_circular_one():
    layer = nn.Conv2d(2, 8, 3, padding=1, padding_mode="reflect")
    bounds, grid = fk.certified_bounds(layer, 64), fk.unbounded_grid_bounds(layer)
    assert bounds.lower == 0 and bounds.upper == pytest.approx(4 * grid.upper, rel=0.1)
    assert "4 times the upper one: reflect padding" in bounds.note
    with pytest.raises(ValueError, match="reflect padding"):
        fk.frame_bounds(layer, 8)
    assert "zero padding" in fk.frame_bounds(nn.Conv2d(2, 8, 3, padding=1), 8).note


@pytest.mark.parametrize(
    ("layer", "sizes"),
    [
        (nn.Conv1d(1, 128, 32, stride=8, padding=24), {None: 0, 64: 1, 65: 0}),
        (nn.Conv1d(1, 128, 32, stride=8, padding=31), {None: 1, 65: 1}),
        (nn.Conv1d(1, 8, 4, 4), {None: 0, 8: 1, 9: 0}),
        (nn.Conv1d(2, 8, 3, 2, 1, padding_mode="circular"), {None: 0, 8: 1, 7: 0}),
        (nn.Conv1d(2, 8, 2, stride=2, dilation=3), {None: 0, 10: 0}),
        (nn.ConvTranspose1d(8, 2, 2, 2), {None: 1, 5: 1}),
        (nn.ConvTranspose1d(8, 2, 2, 2, output_padding=1), {None: 0, 5: 0}),
        (nn.Conv1d(4, 4, 3), {None: 1}),
        (nn.Conv1d(1, 64, 512, stride=128), {None: 1}),
    ],
    ids=str,
)
def test_the_lower_bound_is_there_just_where_the_border_keeps_it(layer, sizes):
    fk.init_tight_frame_(layer, (1, 1))
    for size, lower in sizes.items():
        bounds = fk.certified_bounds(layer, size)
        assert bounds.lower == pytest.approx(lower, abs=1e-5) and bool(bounds.note) != lower


def test_a_small_input_tightens_the_upper_bound():
    layer = nn.Conv2d(1, 1, 3, padding=1, dtype=torch.float64)
    nn.init.ones_(layer.weight)
    most = extremes(jacobian(layer, (7, 7)))[1]
    assert most <= fk.certified_bounds(layer, 7).upper < 1.02 * most < 81


def test_the_report_follows_the_call_and_padding_that_was_changed():
    patches, up = nn.Conv1d(1, 8, 4, 4), nn.ConvTranspose1d(8, 2, 2, 2)
    rows = [fk.frame_report(patches, torch.zeros(1, size)).layers[0] for size in (8, 9)]
    rows += [fk.frame_report(up, (torch.zeros(8, 3), [size])).layers[0] for size in (6, 7)]
    assert [(row.holds, row.skips_pixels) for row in rows] == [("both", False), ("upper", True)] * 2
    narrow = nn.Conv1d(1, 2, 4, 4)
    assert fk.frame_report(narrow).layers[0].holds == "both"
    narrow.padding = 1
    assert fk.frame_report(narrow).layers[0].holds == "upper"


def test_a_layer_past_the_size_limit_is_refused_before_it_is_copied():
    layer = nn.Linear(1, 1)
    layer.weight.data = torch.ones(1).expand(200_000, 200_000)
    for call in (fk.certified_bounds, fk.frame_bounds, lambda x: fk.reconstruct(x, torch.ones(1))):
        with pytest.raises(ValueError, match="above the limit"):
            call(layer)


def test_a_computed_weight_is_read_without_advancing_it(device):
    layer = spectral_norm(nn.Linear(30, 20, device=device))
    assert fk.frame_bounds(layer) == fk.frame_bounds(layer)
    assert fk.frame_bounds(layer) == pytest.approx(extremes(layer.eval().weight.double()))


@pytest.mark.parametrize(
    ("layer", "size", "error", "message"),
    [
        ("weight", 4, TypeError, "tensor, not str"),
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
