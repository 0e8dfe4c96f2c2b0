"""Layers that "torch" runs together get what each would get alone."""

import pytest
import torch

from frame_kernels.backends.pytorch import launch
from frame_kernels.core import reference
from frame_kernels.core.job import Job
from frame_kernels.core.plan import make_plan
from frame_kernels.runtime.dispatch import evaluate
from frame_kernels.runtime.step import step
from tests.backends.test_log_form import GROUPED, LINEAR, STRIDED, term_of, uneven
from tests.backends.test_oracle import bank_for
from tests.backends.test_step import check_step, job_of
from tests.conftest import Target
from tests.oracle import Case, error

CASES = [LINEAR, STRIDED, GROUPED, Case((2, 3, 70))] * 3

pytestmark = pytest.mark.oldest


def weights_of(device):
    """Of different sizes, so that a mean over several layers is wrong."""
    return [(uneven(x) + x.normal(i)).mul(1 + i).to(device) for i, x in enumerate(CASES)]


@pytest.mark.parametrize("output", ["log", "layers"])
@pytest.mark.parametrize("bounds", [None, (0.25, 0.5)])
def test_penalties_and_gradients(bounds, output, device):
    job = Job(tuple(term_of(case, bounds) for case in CASES), output, "torch")
    weights = [weight.requires_grad_(i != 4) for i, weight in enumerate(weights_of(device))]
    plan = make_plan(job, weights, [weight.requires_grad for weight in weights])
    batches = [[0, 8], [1, 5, 9], [2, 6, 10], [3, 7, 11], [4]]
    assert launch._batches(plan, range(len(CASES))) == batches
    results = []
    for run in (evaluate, reference.evaluate):
        value = run(job, weights, 1.0)
        upstream = torch.arange(1, value.numel() + 1).view(value.shape).to(value)
        results.append([value, *torch.autograd.grad(value, weights[:4] + weights[5:], upstream)])
    assert max(map(error, *results)) < 1e-12


def test_steps(device):
    target = Target("torch", device)
    check_step(CASES[:3] * 2, [w for i, w in enumerate(weights_of(device)[:7]) if i != 3], target)
    rows = [bank.groups * bank.rows for bank in map(bank_for, CASES)]
    factors = [torch.rand(2, 1).double().expand(2, count).to(device) for count in rows]
    together = weights_of(device)
    step(job_of(CASES, target, "step"), together, factors)
    for case, alone, new, own in zip(CASES, weights_of(device), together, factors, strict=True):
        step(job_of([case], target, "step"), [alone], [own])
        assert error(new, alone) < 1e-12
