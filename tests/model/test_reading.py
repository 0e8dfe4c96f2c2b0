"""Weights that other packages compute, by small copies of their patterns."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import frame_kernels as fk
from tests.networks import gradients_of
from tests.oracle import error

BOUNDS = (2.0, 3.0)


def regularize(model, **options):
    return fk.FrameRegularizer(model, BOUNDS, strength=1, weighting="sum", **options)


def traced(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def assert_state(model, state):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


class Caching(nn.Module):
    """As deel-torchlip's Björck step. In the other kinds, even the cached weight has a gradient."""

    def __init__(self, kind):
        super().__init__()
        self.keeps_graph = kind == "graph"
        if not self.keeps_graph:
            self.register_buffer("cache", None)
        self.gain = nn.Parameter(torch.tensor(2.0)) if kind == "gain" else 2.0

    def forward(self, weight):
        if not self.training:
            return self.gain * self.cache
        self.cache = weight.tanh() if self.keeps_graph else weight.tanh().detach()
        return self.gain * weight.tanh()


def caching_layer(kind="buffer"):
    torch.manual_seed(0)
    layer = nn.Linear(4, 3)
    parametrize.register_parametrization(layer, "weight", Caching(kind))
    layer.parametrizations.weight.original.data.add_(0.3)  # a step since the last forward pass
    return layer


@pytest.mark.oldest
@pytest.mark.parametrize("kind", ["buffer", "gain", "graph"])
@pytest.mark.parametrize("way", ["training", "eval", "compiled"])
def test_a_cached_weight_is_computed_again(way, kind):
    if (way, kind) == ("compiled", "graph") and torch.__version__ < "2.14":
        pytest.skip("Dynamo cannot list a module's plain attributes")
    layer, twin = caching_layer(kind), caching_layer(kind)
    cache = layer.parametrizations.weight[0].cache.clone()
    wanted, regularizer = fk.frame_penalty(twin.weight, BOUNDS), regularize(layer)
    layer.train(way != "eval")
    found = traced(regularizer)() if way == "compiled" else regularizer()
    assert error(found, wanted) < 1e-6
    assert error(gradients_of(layer, found), gradients_of(twin, wanted)) < 1e-6
    assert torch.equal(layer.parametrizations.weight[0].cache, cache)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_no_gradient_a_caching_layer_is_read_in_its_own_mode(mode):
    layer = caching_layer()
    regularizer = regularize(layer)
    for training in (False, True):
        layer.train(training)
        with mode():
            found = regularizer()
            assert error(found, fk.frame_penalty(layer.weight, BOUNDS)) < 1e-6


def test_a_frozen_caching_layer_is_fresh_and_has_no_gradient():
    layer = caching_layer().requires_grad_(False)
    found = regularize(layer)()
    assert not found.requires_grad
    assert error(found, fk.frame_penalty(layer.weight, BOUNDS)) < 1e-6


def test_a_cache_that_never_clears_is_an_error_and_a_mirror_is_not():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    step = nn.Identity()
    parametrize.register_parametrization(model[1], "weight", step)
    step.forward = lambda _: model[0].weight.T
    assert gradients_of(model[0], regularize(model, layers="1")()).any()
    step.forward = lambda _: torch.eye(3)
    with pytest.raises(TypeError, match="layer '1' is cut off from its parameters"):
        regularize(model)()


class Iterating(nn.Module):
    """As orthogonium's power iteration: it runs in both modes, and writes to a parameter."""

    def __init__(self):
        super().__init__()
        self.u = nn.Parameter(torch.ones(3), requires_grad=False)

    def forward(self, weight):
        rows = weight.flatten(1)
        self.u.data.copy_(F.normalize(rows @ (self.u @ rows), dim=0))
        return weight / (self.u.clone() @ rows).norm()


class Composed(nn.Conv2d):
    """As orthogonium's AdaptiveOrthoConv2d: a property, of parametrized parts."""

    def __init__(self):
        super().__init__(2, 3, 2)
        del self.weight
        self.first, self.second = (nn.Parameter(torch.randn(3, 2, 2, 2)) for _ in range(2))
        parametrize.register_parametrization(self, "first", Iterating())

    @property
    def weight(self):
        if "weight" in self._parameters or "second" not in self._parameters:
            return self.__getattr__("weight")
        return self.first * self.second


@pytest.mark.parametrize("kind", ["parametrized", "property"])
def test_reading_does_not_advance_a_power_iteration(kind):
    layer = Composed()
    if kind == "parametrized":
        layer = parametrize.register_parametrization(nn.Conv2d(2, 3, 2), "weight", Iterating())
    twin, state = copy.deepcopy(layer), copy.deepcopy(layer.state_dict())
    regularizer = regularize(layer)
    with parametrize.cached():
        found = regularizer()
        fk.frame_report(layer, torch.ones(1, 2, 4, 4))
        assert not parametrize._cache
    assert_state(layer, state)
    wanted = fk.frame_penalty(twin.weight, BOUNDS)
    assert error(found, wanted) < 1e-6
    assert error(gradients_of(layer, found), gradients_of(twin, wanted)) < 1e-6
    decayed, _ = regularizer.parameter_groups(layer)
    assert [id(parameter) for parameter in decayed["params"]] == [id(layer.bias)]


@pytest.mark.parametrize("shape", [(64, 64), (256, 16), (16, 1), (12, 4)], ids=str)
def test_old_spectral_norm_before_the_first_forward_pass(shape):
    for seed in range(10):
        torch.manual_seed(seed)
        layer = nn.utils.spectral_norm(nn.Linear(*shape))
        state = copy.deepcopy(layer.state_dict())
        (weight,) = regularize(layer)._weights()
        assert 0.999 < torch.linalg.matrix_norm(weight, 2) < 1.4
        assert_state(layer, state)
    layer(torch.ones(shape[0]))
    assert error(regularize(layer)._weights()[0], layer.weight) < 1e-6


@pytest.mark.parametrize("buffer", [False, True])
def test_a_weight_that_a_wrapper_assigns(buffer):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    regularizer = regularize(model)
    raw = model[1]._parameters.pop("weight")
    if buffer:
        model[1].register_buffer("weight", raw.detach())
        assert regularizer().isfinite()
        model[1].weight = raw.tanh()
    for _ in ("before the first forward pass", "after it"):
        for call in (regularizer, lambda: regularize(model)):
            with pytest.raises(TypeError, match=r"layer '1'.*stale.*parametrize"):
                call()
        model[1].weight = raw.tanh()
    assert regularize(model, exclude="1").names == ["0"]


@pytest.mark.oldest
def test_autocast_does_not_reach_a_parametrization(device):
    layer = parametrizations.orthogonal(nn.Linear(8, 8, device=device), orthogonal_map="cayley")
    regularizer = fk.FrameRegularizer(layer, (1, 1), strength=1, weighting="sum")
    with torch.autocast(device, torch.bfloat16):
        assert regularizer() < 1e-9
        assert traced(regularizer)() < 1e-9


@pytest.mark.parametrize(
    "name", ["StdConv2d", "StdConv2dSame", "ScaledStdConv2d", "ScaledStdConv2dSame", "Conv2dSame"]
)
def test_timm_convolutions_count_by_the_weight_that_they_apply(name):
    layer = getattr(pytest.importorskip("timm.layers"), name)(2, 3, 3, bias=False).double()
    impulses = torch.eye(18, dtype=torch.float64).view(18, 2, 3, 3)
    applied = layer(impulses)[:, :, 1, 1].T.reshape(3, 2, 3, 3)
    found, wanted = regularize(layer)(), fk.frame_penalty(applied, BOUNDS)
    assert error(found, wanted) < 1e-10
    assert error(gradients_of(layer, found), gradients_of(layer, wanted)) < 1e-10
    default = fk.FrameRegularizer(nn.Sequential(layer, nn.BatchNorm2d(3)))
    assert (default.bounds["0"] is None) == ("Std" in name)  # it cannot reach absolute bounds
