"""The forms "distance" and "step" on every back end, against the dense Toeplitz matrix."""

import pytest
import torch

from frame_kernels.backends.gpu import launch as gpu
from frame_kernels.backends.gpu import layer_work, schedule
from frame_kernels.core.job import Bounds, Job, LayerSpec
from frame_kernels.core.validation import checked_geometry
from frame_kernels.runtime import parts
from frame_kernels.runtime.dispatch import evaluate
from frame_kernels.runtime.step import step
from tests import oracle
from tests.backends.test_oracle import CASES, bank_for
from tests.mixed import mean_distance, newton_schulz
from tests.oracle import Case, error, random_case

CENTRE = 0.375


def job_of(cases, target, form, centre=CENTRE):
    geometries = [checked_geometry(torch.empty(case.shape), **case.options) for case in cases]
    specs = tuple(LayerSpec("weight", each, Bounds(centre, centre)) for each in geometries)
    return Job(specs, "layers", target.backend, form)


def check_step(cases, weights, target):
    wanted = [newton_schulz(w.cpu(), case, CENTRE) for w, case in zip(weights, cases, strict=True)]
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


@pytest.mark.parametrize("limit", [gpu.OFFSET_LIMIT, 1000], ids=["in place", "past the offsets"])
def test_the_step_writes_a_view_and_nothing_beside_it(target, limit, monkeypatch):
    monkeypatch.setattr(gpu, "OFFSET_LIMIT", limit)
    monkeypatch.setattr(parts, "_cache", {})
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


def gpu_kernels_only(target):
    if target.backend not in ("triton", "cuda"):
        pytest.skip("is about the GPU kernels")


def test_a_step_of_zero_keeps_every_bit(target):
    gpu_kernels_only(target)
    cases = [Case((5, 7, 2)), Case((3, 1, 3), groups=3)]
    weights = [case.normal(dtype=torch.float32).to(target.device) for case in cases]
    for weight in weights:
        weight[0, 0, 0], weight[1, 0, 1] = -0.0, 1e-42
    before = [weight.view(torch.int32).clone() for weight in weights]
    step(job_of(cases, target, "step"), weights, [w.new_zeros(2, len(w)) for w in weights])
    assert all(torch.equal(w.view(torch.int32), x) for w, x in zip(weights, before, strict=True))


def test_a_step_split_into_parts_units_and_launches(target, monkeypatch):
    gpu_kernels_only(target)
    monkeypatch.setattr(parts, "_cache", {})
    monkeypatch.setattr(layer_work.LayerWork, "_span", lambda *_: 256)
    monkeypatch.setattr(schedule, "MEMORY_BUDGET", 1)
    cases = [Case((3, 300, 2)), Case((80, 45), groups=2)]
    weights = [case.normal(dtype=torch.float32).to(target.device) for case in cases]
    weights[0][:, 256:] *= 4  # so that the parts' scales differ
    check_step(cases, weights, target)


def test_repeated_steps_reach_the_centre(target):
    cases = [Case((24, 30)), Case((3, 60, 2))]
    weights = [case.normal(dtype=torch.float32).to(target.device) for case in cases]
    for _ in range(12):
        step(job_of(cases, target, "step"), weights)
    for case, weight in zip(cases, weights, strict=True):
        diagonal, radius = oracle.row_sums(weight.cpu(), case, torch.square)
        assert ((diagonal - CENTRE) ** 2 + radius).max().sqrt() < 1e-3 * CENTRE, case


def test_tiny_entries_of_the_gram_still_move_the_weight(target):
    """The diagonal is the centre to the last bit, and the other entries are 1e-12 of it."""
    case = Case((6, 14))
    weight = torch.cat([torch.eye(6) / 2, Case((6, 8)).integers() * 2.0**-21], 1)
    others = ~torch.eye(6, dtype=torch.bool)
    wanted = newton_schulz(weight, case, 0.25)[:, :6][others]
    weight = weight.to(target.device)
    step(job_of([case], target, "step", 0.25), [weight])
    assert error(weight.cpu()[:, :6][others], wanted) < target.tolerance()


def test_each_row_keeps_its_step_beside_far_larger_ones(target):
    case = Case((6, 20))
    weight = case.normal(dtype=torch.float32) * torch.logspace(1, -29, 6)[:, None]
    wanted, new = newton_schulz(weight, case, CENTRE), weight.to(target.device, copy=True)
    step(job_of([case], target, "step"), [new])
    for ours, theirs in zip(new.cpu().double() - weight, wanted, strict=True):
        assert error(ours, theirs) < 2e-3


def test_the_distance_and_its_gradient(target):
    cases = CASES[3:12:2] if target.simulated else CASES
    weights = [
        case.normal(dtype=torch.float32).to(target.device).requires_grad_() for case in cases
    ]
    values = evaluate(job_of(cases, target, "distance"), weights)
    values.sum().backward()
    for case, weight, value in zip(cases, weights, values, strict=True):
        wanted = mean_distance(weight.detach(), case, CENTRE)
        assert error(value, wanted[0]) < target.tolerance(), case
        assert error(weight.grad, wanted[1]) < target.tolerance(), case
