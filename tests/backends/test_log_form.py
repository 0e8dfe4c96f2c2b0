"""The ceiling, bounds that follow a layer and an upper bound alone, against the dense oracle."""

import math

import pytest
import torch

from frame_kernels.core import reference
from frame_kernels.core.job import DEFAULT_BOUNDS, Bounds, Job, LayerSpec
from frame_kernels.core.validation import checked_geometry
from frame_kernels.runtime import parts, program
from frame_kernels.runtime.dispatch import evaluate
from tests import oracle
from tests.oracle import Case, error, value_and_gradient

LINEAR, STRIDED = Case((5, 7)), Case((4, 3, 3, 2), stride=(2, 1))
GROUPED = Case((6, 2, 3), groups=2, transposed=True)
DEPTHWISE = Case((35, 1, 3), groups=35)  # more groups than a vector has lanes
WIDE_GROUPS = Case((36, 20), groups=2)  # on the CPU, each is a unit of the tiled method
TALL = Case((70, 66))  # more than one block of rows
FORMS = {"following": None, "absolute": (0.25, 0.5), "upper": (0.0, 0.5)}


def term_of(case, bounds, pull=1.0):
    geometry = checked_geometry(torch.empty(case.shape), **case.options)
    return LayerSpec(str(case), geometry, Bounds(*bounds or DEFAULT_BOUNDS), bounds is None, pull)


def fused(target, case, bounds, output="log"):
    job = Job((term_of(case, bounds),), output, target.backend)
    return lambda weight: evaluate(job, [weight.to(target.device)]).sum()


def uneven(case):
    """Groups and rows of different sizes, so that a mean over only some of them is wrong."""
    sizes = torch.linspace(0.3, 3, case.shape[0], dtype=torch.float64)
    return case.normal() * sizes.view(-1, *[1] * (len(case.shape) - 1))


def assert_as_oracle(function, weight, case, bounds, tolerance):
    found = value_and_gradient(function, weight)
    wanted = value_and_gradient(lambda w: oracle.log_term(w, case, bounds), weight.double())
    assert error(found[0], wanted[0]) < tolerance
    assert error(found[1], wanted[1]) < tolerance


@pytest.mark.parametrize("output", ["log", "layers"])
@pytest.mark.oldest
def test_layers_of_every_form_in_one_launch(target, output):
    layers = [(LINEAR, None, 1.0), (STRIDED, (0.25, 0.5), 3.0), (GROUPED, None, 0.5)]
    layers += [(GROUPED, (0.0, 0.5), 2.0), (DEPTHWISE, None, 1.0), (DEPTHWISE, (1.0, 2.0), 4.0)]
    job = Job(tuple(term_of(*layer) for layer in layers), output, target.backend)
    weights = [uneven(case).requires_grad_() for case, _, _ in layers]
    pairs = list(zip(weights, layers, strict=True))
    if output == "log":
        wanted = 0.3 * sum(pull * oracle.log_term(w, case, b) for w, (case, b, pull) in pairs)
    else:
        wanted = torch.stack([oracle.penalty(w, case, b) for w, (case, b, _) in pairs])
    upstream = torch.randn_like(wanted)
    gradients = torch.autograd.grad(wanted, weights, upstream)
    strength, moved = 0.3 if output == "log" else 1.0, [w.to(target.device) for w in weights]
    for found in (evaluate(job, moved, strength), reference.evaluate(job, moved, strength)):
        assert error(found, wanted) < 1e-12
        own = torch.autograd.grad(found.cpu(), weights, upstream, retain_graph=True)
        assert max(map(error, own, gradients)) < 1e-12


@pytest.mark.parametrize("form", ["following", "absolute"])
@pytest.mark.parametrize("case", [WIDE_GROUPS, TALL], ids=str)
def test_layers_of_several_units_or_blocks(target, case, form):
    weight = case.integers() * torch.arange(1, 1 + case.shape[0]).div(16).ceil()[:, None] / 8
    assert_as_oracle(
        fused(target, case, FORMS[form]), weight, case, FORMS[form], target.tolerance()
    )


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("seed", range(30))
def test_random_layers(backend, seed):
    case, bounds = oracle.random_case(seed), list(FORMS.values())[seed % 3]
    job = Job((term_of(case, bounds),), "log", backend)
    assert_as_oracle(lambda w: evaluate(job, [w]), uneven(case), case, bounds, 1e-12)


@pytest.mark.parametrize("size", [2.0**-12, 2.0**-4, 2.0**40])
def test_following_bounds_at_any_size(target, size):
    """At 2**40 the square of a radius is far beyond float32."""
    weight = GROUPED.integers() * size
    assert_as_oracle(fused(target, GROUPED, None), weight, GROUPED, None, target.tolerance())


@pytest.mark.parametrize("form", FORMS)
def test_zero_weights_get_no_gradient(target, form):
    weight = torch.zeros(GROUPED.shape)
    value, gradient = value_and_gradient(fused(target, GROUPED, FORMS[form]), weight)
    assert value.item() == pytest.approx(oracle.log_term(weight, GROUPED, FORMS[form]).item())
    assert not gradient.any()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_weight_that_is_not_finite_shows(target, form, bad):
    weight = GROUPED.integers()
    weight[4, 1, 2] = bad
    assert not fused(target, GROUPED, FORMS[form])(weight).isfinite()


def test_an_upper_bound_alone_lets_discs_cross_zero(target):
    weight = torch.full((2, 2), 0.25, dtype=torch.float64) * torch.tensor([1.0, 2.0])
    assert oracle.penalty(weight, Case((2, 2)), (1e-9, 1.0)) > 0
    value, gradient = value_and_gradient(fused(target, Case((2, 2)), (0.0, 1.0), "sum"), weight)
    assert value == 0
    assert not gradient.any()


@pytest.mark.parametrize("layout", ["sliced", "expanded", "permuted"])
def test_following_groups_in_any_layout(target, layout):
    view = {
        "sliced": lambda w: w.repeat_interleave(2, 2)[..., ::2],
        "expanded": lambda w: w[..., :1].expand_as(w),
        "permuted": lambda w: w.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    }[layout]
    weight, function = uneven(DEPTHWISE), fused(target, DEPTHWISE, None)
    found = value_and_gradient(lambda w: function(view(w.to(target.device))), weight)
    wanted = value_and_gradient(lambda w: oracle.log_term(view(w), DEPTHWISE, None), weight)
    assert max(map(error, found, wanted)) < 1e-12


def test_a_gradient_that_backward_computes_again(target, monkeypatch):
    monkeypatch.setattr(program, "MEMORY_BUDGET", 0)
    monkeypatch.setattr(parts, "_cache", {})
    assert_as_oracle(fused(target, GROUPED, None), uneven(GROUPED), GROUPED, None, 1e-12)


@pytest.mark.parametrize("form", FORMS)
def test_first_and_second_derivatives(target, form):
    function, weight = fused(target, GROUPED, FORMS[form]), uneven(GROUPED).requires_grad_()
    assert torch.autograd.gradcheck(function, weight, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, weight, fast_mode=True)


def test_threads_do_not_change_a_bit():
    cases = [
        Case((256, 32, 3, 3), groups=8),
        Case((96, 96, 3, 3)),
        Case((512, 1, 5, 5), groups=512),
    ]
    job = Job(tuple(term_of(case, None) for case in cases), "log", "cpu")
    weights = [uneven(case).float().requires_grad_() for case in cases]
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            total = evaluate(job, weights)
            results.append([total, *torch.autograd.grad(total, weights)])
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
