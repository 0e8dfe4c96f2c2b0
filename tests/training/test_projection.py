import copy
import math

import pytest
import torch
from timm.layers import StdConv2d
from torch import nn
from torch.nn.utils import parametrizations

import frame_kernels as fk
from frame_kernels.training import projection
from tests.analysis.test_certificate import finely
from tests.jacobians import random_layer
from tests.networks import Network


def assert_unchanged(model, before):
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


def check(layer, bounds):
    old = layer.weight.detach().clone()
    (found,) = fk.project_(layer, bounds).values()
    least, most = finely(layer)
    lower = 0.98 * bounds[0] if bounds[0] == bounds[1] else bounds[0]
    assert lower <= found.lower <= least and most <= found.upper <= bounds[1]
    if old.any():
        moved = (layer.weight.double() - old).norm() / old.double().norm()
        assert found.moved == pytest.approx(moved.item())
    before = copy.deepcopy(layer.state_dict())
    assert fk.project_(layer, bounds)[""].moved == 0
    assert_unchanged(layer, before)
    return found


@pytest.mark.parametrize("seed", range(60))
def test_a_new_layer_of_any_geometry_ends_inside_and_then_stays(seed):
    check(random_layer(seed).float(), [(1, 1), (0.25, 0.5), (0, 0.1), (0.01, 100)][seed % 4])


@pytest.mark.parametrize("bounds", [(1, 1), (0.25, 0.5), (0.01, 100)], ids=str)
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Conv2d(6, 6, 3),
        lambda: nn.Conv2d(12, 12, 3, groups=12),
        lambda: nn.Conv2d(2, 8, 3, 2),
        lambda: nn.Conv1d(2, 2, 70),
    ],
    ids=["square", "depthwise", "square by its stride", "long"],
)
def test_layers_with_no_frame_nearby(build, bounds):
    check(build(), bounds)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_the_proof_is_of_the_rounded_weight(dtype):
    for layer in (nn.Linear(9, 14), nn.Conv1d(3, 9, 3)):
        for bounds in [(0, 0.3), (1, 1)]:
            check(layer.to(dtype), bounds)


@pytest.mark.parametrize("scale", [0, 1e-20, 1e20])
@pytest.mark.parametrize("bounds", [(0, 2), (1, 2)], ids=str)
def test_weights_of_any_size_and_rank(scale, bounds):
    for layer in (nn.Linear(5, 5), nn.Conv1d(3, 4, 3)):
        layer.weight.data = scale * layer.weight.data[:1].expand_as(layer.weight).contiguous()
        check(layer, bounds)


def test_a_matrix_moves_to_the_very_nearest_one():
    layer = nn.Linear(12, 20)
    values = torch.linalg.svdvals(layer.weight.detach())
    least = (values - values.clamp(0.5, 0.8)).norm() / values.norm()
    assert check(layer, (0.25, 0.64)).moved == pytest.approx(least.item(), rel=1e-4)


def test_a_peak_is_cut_off_and_the_rest_stays():
    layer = nn.Conv2d(16, 16, 3)
    layer.weight.data += 0.02
    half = fk.unbounded_grid_bounds(layer, tolerance=1e-3).upper / 2
    assert check(layer, (0, half)).moved < 0.5 * (1 - math.sqrt(0.5))


def test_the_result_says_what_padding_voids_and_what_was_left():
    model = Network()
    model.body[1].requires_grad_(False)
    before = copy.deepcopy(model)
    result = fk.project_(model, {"stem": (1, 2), "body*": (1, 2)})
    assert list(result) == ["stem"] and result["stem"][3:] == ("upper", "zero padding")
    assert result.passed_over == {"body.1": "frozen", "head": "no bounds"}
    assert "upper (zero padding)" in str(result) and "left alone (frozen)" in str(result)
    for name in ("body.1.weight", "head.weight", "stem.bias"):
        assert torch.equal(model.get_parameter(name), before.get_parameter(name))


def test_attention_in_inference_mode_and_the_random_state(device):
    attention = nn.MultiheadAttention(6, 2)
    model, state = nn.Sequential(attention, nn.Conv1d(2, 2, 3)).to(device), torch.get_rng_state()
    with torch.inference_mode():
        assert len(fk.project_(model, (0.5, 1))) == 5
    values = torch.linalg.svdvals(attention.in_proj_weight.view(3, 6, 6)).square()
    assert values.min() > 0.4999 and values.max() < 1.0001
    assert torch.equal(state, torch.get_rng_state())


def test_where_it_cannot_no_weight_changes():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(30, 30, dtype=torch.bfloat16))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(fk.ProjectionError, match=r"layer '1' .* it got to \(0\.99"):
        fk.project_(model, (1, 1), tolerance=1e-4)
    assert_unchanged(model, before)


def test_an_interrupt_while_writing_loses_nothing(monkeypatch):
    model, opened, calls = Network(), projection.opened, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return opened(*arguments)

    before = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(projection, "opened", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fk.project_(model, (1, 1))
    assert_unchanged(model, before)


def with_nan():
    layer = nn.Linear(3, 3)
    layer.weight.data[0, 0] = math.nan
    return layer


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (parametrizations.weight_norm(nn.Linear(3, 3)), {}, "'1' has a computed weight"),
        (StdConv2d(2, 2, 3), {}, "'1' standardises"),
        (with_nan(), {}, "'1' has a NaN"),
        (nn.Linear(3, 3), {"bounds": None}, "bounds must be"),
        (nn.Linear(3, 3), {"tolerance": 1}, "tolerance must be"),
    ],
)
def test_refusals_change_nothing(layer, options, message):
    model = nn.Sequential(nn.Linear(3, 3), layer)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        fk.project_(model, **{"bounds": (1, 1)} | options)
    assert_unchanged(model, before)


def test_an_adapters_parts_wait_to_be_named_and_a_frozen_layer_can_be():
    peft = pytest.importorskip("peft")
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["head"]), Network())
    with pytest.raises(ValueError, match="frozen or part of an adapted layer"):
        fk.project_(model, (0, 1))
    assert list(fk.project_(model, {"stem": (0, 0.1), "*": (0, 1)})) == ["stem"]
