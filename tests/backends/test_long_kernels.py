"""Long layers go to the FFT from every back end, and the row sums keep their signs."""

from functools import partial

import pytest
import torch

import frame_kernels as fk
from frame_kernels.backends import cpu
from frame_kernels.backends.gpu import launch as gpu
from frame_kernels.backends.gpu import long_kernels
from frame_kernels.backends.pytorch import correlation, layers
from frame_kernels.core import reference
from frame_kernels.core.plan import make_plan
from frame_kernels.runtime.dispatch import evaluate
from frame_kernels.runtime.step import step
from tests.backends.test_oracle import bank_for, check
from tests.backends.test_step import job_of
from tests.conftest import Target
from tests.oracle import Case, error, value_and_gradient

MIXED = [Case((9, 5, 3)), Case((3, 2, 150), stride=2), Case((7, 6))]


@pytest.fixture
def routed(monkeypatch, fresh_caches):
    """Also the middle one of MIXED, which the reference can still compute, counts as long."""
    monkeypatch.setattr(long_kernels, "_is_long", lambda bank: True)
    assert short_of(MIXED) == [0, 2]


def short_of(cases):
    weights = [torch.empty(case.shape, device="meta") for case in cases]
    job = job_of(cases, Target("auto", "cpu"), "hinge")
    return long_kernels.short_layers(make_plan(job, weights, [True] * len(cases)))


def test_which_layers_are_long():
    usual = [Case((512, 512, 3, 3)), Case((64, 3, 7, 7)), Case((96, 1, 7, 7), groups=96)]
    long = [Case((4, 4, 4096)), Case((64, 16, 4096)), Case((8, 8, 64, 64))]
    assert short_of([*usual, *long]) == [0, 1, 2]


@pytest.mark.parametrize("output", ["log", "layers"])
def test_a_long_layer_between_short_ones(routed, target, output):
    job = job_of(MIXED, target, "distance")._replace(output=output)
    weights = [case.normal(dtype=torch.float32).requires_grad_() for case in MIXED]
    results = []
    for run, own in [
        (reference.evaluate, [weight.double() for weight in weights]),
        (evaluate, [weight.to(target.device) for weight in weights]),
    ]:
        value = run(job, own, 0.5 if output == "log" else 1.0)
        upstream = torch.arange(1, value.numel() + 1).view(value.shape).to(value)
        results.append([value, *torch.autograd.grad(value, weights, upstream)])
    for wanted, ours in zip(*results, strict=True):
        assert error(ours, wanted) < target.tolerance()


def test_a_step_with_a_long_layer_between_short_ones(routed, target):
    before = [case.normal(dtype=torch.float32).to(target.device) for case in MIXED]
    factors = [torch.rand(2, 1).expand(2, bank_for(x).rows).to(target.device) for x in MIXED]
    together = [weight.clone() for weight in before]
    step(job_of(MIXED, target, "step"), together, factors)
    for case, old, new, own in zip(MIXED, before, together, factors, strict=True):
        alone = old.clone()
        step(job_of([case], Target("torch", "cpu"), "step"), [alone], [own])
        assert error(new - old, alone - old) < target.tolerance()


@pytest.mark.parametrize(
    "case",
    [Case((3, 2, 9)), Case((12, 5, 4, 3), stride=(2, 1), groups=2), Case((5, 6, 2, 1, 3))],
    ids=str,
)
def test_the_fft_on_kernels_that_the_dense_matrix_can_hold(case, monkeypatch):
    monkeypatch.setattr(correlation, "_MOST_POINTS", 1)
    check(case, case.normal(), Target("torch", "cpu"))
    check(case, case.integers(), Target("torch", "cpu"))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("alike", [False, True])
def test_a_long_kernel_has_no_sign_at_its_exact_zeros_and_keeps_the_others(alike, backend):
    def gradient(weight):
        return value_and_gradient(partial(fk.frame_penalty, backend=backend), weight)[1]

    weight = torch.ones(8, 16, 4096) if alike else torch.randn(8, 16, 4096)
    weight[..., 2048:] = 0
    assert error(gradient(weight.clone()), gradient(weight.double())) < (1e-5 if alike else 1e-2)


@pytest.mark.parametrize(
    "case", [Case((40, 20, 2), groups=2), Case((35, 1, 3), groups=35)], ids=str
)
def test_row_sums_keep_their_signs_within_the_budget(fresh_caches, target, case, monkeypatch):
    """Seen by a backward on other weights, which autograd is not told of."""

    def stale_and_new():
        weight = case.normal(dtype=torch.float32).to(target.device).requires_grad_()
        total = fk.gram_row_sums(weight, **case.options, backend=target.backend)[1].sum()
        weight.data.copy_(case.normal(1))
        return [torch.autograd.grad(total, weight, retain_graph=True)[0] for _ in range(2)]

    assert not torch.equal(*stale_and_new())
    for module in (cpu, layers, gpu):
        monkeypatch.setattr(module, "MEMORY_BUDGET", 10)
    monkeypatch.setattr("frame_kernels.runtime.parts._cache", {})
    assert torch.equal(*stale_and_new())


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_long_dense_kernel_keeps_the_signs_of_its_smallest_entries(backend):
    weight = 2e-6 * torch.randn(16, 16, 1025)
    weight[..., 512] += torch.eye(16)
    penalty = partial(fk.frame_penalty, backend=backend)
    ours, exact = (value_and_gradient(penalty, x)[1] for x in (weight, weight.double()))
    assert error(ours, exact) < 0.05
