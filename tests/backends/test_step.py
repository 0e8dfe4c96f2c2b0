"""The forms "distance" and "step" on every back end, against the dense Toeplitz matrix."""

import pytest
import torch

from frame_kernels.core.job import Bounds, Job, LayerSpec
from frame_kernels.core.validation import checked_geometry
from frame_kernels.runtime.dispatch import evaluate
from frame_kernels.runtime.step import step
from tests import oracle
from tests.backends.test_oracle import CASES, bank_for
from tests.oracle import Case, error, random_case

CENTRE = 0.375


def job_of(cases, target, form):
    geometries = [checked_geometry(torch.empty(case.shape), **case.options) for case in cases]
    specs = tuple(LayerSpec("weight", each, Bounds(CENTRE, CENTRE)) for each in geometries)
    return Job(specs, "layers", target.backend, form)


def newton_schulz(weight, case):
    length = (bank_for(case).tap_count * oracle.distances(weight, case, CENTRE)).sqrt() / CENTRE
    rate = 0.5 / (length / 4).clamp(min=1)
    return oracle.change(weight, case, rate, rate / CENTRE)


def check_step(cases, weights, target):
    wanted = [newton_schulz(w.cpu(), case) for w, case in zip(weights, cases, strict=True)]
    before = [weight.double().clone() for weight in weights]
    step(job_of(cases, target, "step"), weights)
    for case, new, old, change in zip(cases, weights, before, wanted, strict=True):
        assert error(new - old, change) < target.tolerance(new.dtype), case
        assert new._version > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_step_of_every_path_in_one_call(dtype, target):
    cases = [*CASES, *map(random_case, range(3 if target.simulated else 40))]
    if target.simulated and dtype == torch.float64:
        cases = cases[3:12:4]
    check_step(cases, [case.normal(dtype=dtype).to(target.device) for case in cases], target)


def test_each_group_is_shortened_by_its_own_distance(target):
    cases = [Case((9, 4, 3), groups=3), Case((3, 1, 3, 3), groups=3)]
    weights = [case.normal(dtype=torch.float32).to(target.device) for case in cases]
    for weight in weights:
        weight[: len(weight) // 3] *= 30
    check_step(cases, weights, target)


def test_the_step_writes_a_view_and_nothing_beside_it(target):
    case = Case((20, 18, 3, 2), stride=(2, 1))
    memory = torch.full((20, 3, 5, 40), 7.0, device=target.device)
    view = memory[:, :, 1:4:2, 2:38:2].permute(0, 3, 1, 2).copy_(case.normal())
    check_step([case], [view], target)
    view.fill_(7)
    assert memory.eq(7).all()


def test_given_factors_and_none_at_all(target):
    cases = [Case((9, 4, 3), groups=3), Case((20, 18, 2)), Case((3, 1, 3, 3), groups=3)]
    weights = [case.normal(dtype=torch.float32).to(target.device) for case in cases]
    before = [weight.clone() for weight in weights]
    pairs = [torch.rand(2, case.groups, dtype=torch.float64) for case in cases]
    pairs[0][:, 1] = pairs[1][:] = 0
    rows = [bank_for(case).rows for case in cases]
    factors = [x.repeat_interleave(n, 1).to(weights[0]) for x, n in zip(pairs, rows, strict=True)]
    step(job_of(cases, target, "step"), weights, factors)
    for index in (0, 2):
        wanted = oracle.change(before[index], cases[index], *pairs[index])
        assert error(weights[index] - before[index], wanted) < target.tolerance()
    assert torch.equal(weights[1], before[1]) and torch.equal(weights[0][3:6], before[0][3:6])


def test_the_distance_and_its_gradient(target):
    cases = CASES[3:12:2] if target.simulated else CASES
    weights = [
        case.normal(dtype=torch.float32).to(target.device).requires_grad_() for case in cases
    ]
    values = evaluate(job_of(cases, target, "distance"), weights)
    values.sum().backward()
    for case, weight, value in zip(cases, weights, values, strict=True):
        rows = case.groups * bank_for(case).rows
        wanted = oracle.value_and_gradient(
            lambda w, case=case, rows=rows: oracle.distances(w, case, CENTRE).sum() / rows,
            weight.cpu().double(),
        )
        assert error(value, wanted[0]) < target.tolerance(), case
        assert error(weight.grad, wanted[1]) < target.tolerance(), case
