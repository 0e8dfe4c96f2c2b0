"""What is particular to the CPU kernel: its methods, its 16-bit products, and interrupts."""

import contextlib
import math
import signal
from functools import partial

import pytest
import torch

import frame_kernels as fk
from frame_kernels.backends import cpu_methods, native
from frame_kernels.runtime.step import step
from tests.backends.test_oracle import CASES, bank_for, check
from tests.backends.test_step import check_step, job_of
from tests.conftest import Target
from tests.oracle import Case, error, random_case, value_and_gradient

CPU = Target("cpu", "cpu")
# Odd and even taps in one and in two folds, ragged slices of channels, and phases on either side.
METHOD_CASES = [
    *(Case((5, 3, taps)) for taps in (6, 7, 12, 13, 14, 15)),
    Case((3, 18, 13, 2)),
    Case((3, 4, 2, 12)),
    Case((4, 37, 4, 3), stride=2, groups=2),
    Case((37, 2, 5), stride=2),
    Case((2, 35, 3, 3)),
]
# Points that skip some phases: in one piece and in several, and with an odd count of columns left.
STRIDED_CASES = [
    Case((70, 37, 3, 3), stride=2),
    Case((66, 301, 3), stride=2),
    Case((50, 45, 3, 3, 3), stride=2),
    Case((50, 70, 5, 3), stride=(2, 1)),
    Case((50, 70, 9), stride=4),
]
ROUNDED_CASES = [
    *STRIDED_CASES[:2],
    Case((96, 96, 3, 3)),
    Case((531, 523)),
    Case((150, 49, 3), stride=2, groups=2),
]


@pytest.fixture
def rounding_build(build):
    if not native.load("_cpu").multiplies_pairs(build):
        pytest.skip("this processor has no 16-bit products of that width")


@contextlib.contextmanager
def precision(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def penalty(weight, case, setting="highest"):
    with precision(setting):
        return value_and_gradient(lambda w: fk.frame_penalty(w, **case.options), weight)


@pytest.mark.parametrize("method", cpu_methods._COSTS)
def test_every_method_on_every_geometry(method, build, monkeypatch):
    monkeypatch.setattr(cpu_methods, "_COSTS", {method: lambda bank: 1e5})
    cases = [*METHOD_CASES, *CASES[3:], *map(random_case, range(300, 310))]
    for case in cases:
        check(case, case.normal(), CPU)
        check(case, case.integers(), CPU)
    check_step(cases, [case.normal(dtype=torch.float32) for case in cases], CPU)


@pytest.mark.parametrize("case", STRIDED_CASES, ids=str)
def test_padding_is_left_out_of_the_products(case, build):
    bank, weight = bank_for(case), case.integers()
    assert cpu_methods._cheapest(bank)[0] == "tiled"
    assert cpu_methods._live_phases(bank).min() < bank.column_phases
    plain = partial(fk.frame_penalty, **case.options, backend="torch")
    wanted = value_and_gradient(plain, weight.double())
    for own in (weight, weight.double(), weight.movedim(1, -1).contiguous().movedim(-1, 1)):
        for ours, exact in zip(penalty(own, case), wanted, strict=True):
            assert error(ours, exact) < CPU.tolerance(own.dtype)


@pytest.mark.parametrize("case", ROUNDED_CASES, ids=str)
def test_16_bit_products_err_at_most_twice_as_much_as_float16(case, rounding_build):
    weight = case.normal(dtype=torch.float32)
    exact, halved = penalty(weight.double(), case), penalty(weight.half().double(), case)
    full, high, medium = (penalty(weight, case, name) for name in ("highest", "high", "medium"))
    assert torch.equal(high[1], medium[1]) and not torch.equal(high[1], full[1])
    assert error(high[0], exact[0]) < 2e-5
    assert error(high[1], exact[1]) < 2 * max(error(halved[1], exact[1]), 1e-2)
    assert torch.equal(penalty(weight.double(), case, "high")[1], exact[1])


@pytest.mark.parametrize("case", ROUNDED_CASES, ids=str)
def test_a_step_in_16_bits(case, rounding_build):
    before = case.normal(dtype=torch.float32)
    full, high = before.clone(), before.clone()
    step(job_of([case], CPU, "step"), [full])
    with precision("high"):
        step(job_of([case], CPU, "step"), [high])
    assert 0 < error(high - before, full - before) < 5e-3


@pytest.mark.parametrize("kind", ["equal", "one column", "far apart", "dirac", "pruned", "zero"])
@pytest.mark.parametrize("case", [Case((300, 513)), Case((64, 300, 3))], ids=str)
def test_16_bit_products_of_extreme_weights(kind, case, rounding_build):
    """The first two make the largest sums that the units allow. No sign is in doubt."""
    weight = case.normal(dtype=torch.float32).abs() + 0.01
    if kind == "equal":
        weight.fill_(0.3)
    elif kind == "one column":
        weight[:, 7] = 1e4 / 3
    elif kind == "far apart":
        weight[::2] *= 1e-15
    else:
        kept = {"dirac": torch.eye(*case.shape[:2]), "pruned": torch.rand(case.shape[:2]) < 0.02}
        mask = kept.get(kind, torch.zeros(case.shape[:2]))
        weight *= mask.view(*mask.shape, *[1] * (weight.ndim - 2))
    exact, high = penalty(weight.double(), case), penalty(weight, case, "high")
    assert error(high[0], exact[0]) < 1e-3
    assert (high[1] - exact[1]).norm() <= 5e-3 * exact[1].norm()


def test_16_bit_sums_of_a_row_whose_squares_underflow(rounding_build):
    weight = torch.rand(64, 256) + 1
    weight[0] *= 1e-24
    with precision("high"):
        radius = fk.gram_row_sums(weight)[1]
    torch.testing.assert_close(
        radius.double(), fk.gram_row_sums(weight.double())[1], rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_16_bit_products_do_not_hide_a_bad_weight(bad, rounding_build):
    case = ROUNDED_CASES[0]
    weight = case.normal(dtype=torch.float32)
    weight[5, 7, 1, 1] = bad
    value, gradient = penalty(weight, case, "high")
    assert not value.isfinite() and not gradient.isfinite().all()


def test_16_bit_products_do_not_depend_on_the_threads():
    case, before = Case((64, 700, 3)), torch.get_num_threads()
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(penalty(case.normal(dtype=torch.float32), case, "high")[1])
    torch.set_num_threads(before)
    assert torch.equal(*results)


def test_certificates_take_no_notice_of_the_precision():
    layer = torch.nn.Conv2d(64, 64, 3)
    exact = fk.unbounded_grid_bounds(layer, method="gershgorin")
    with precision("medium"):
        assert fk.unbounded_grid_bounds(layer, method="gershgorin") == exact


@pytest.mark.parametrize("threads", [1, 2])
def test_a_signal_ends_a_call_while_it_runs(threads, monkeypatch):
    """The whole step would take half a minute. The handler may call the kernel too."""
    monkeypatch.setattr(cpu_methods, "_COSTS", {"direct": lambda bank: 1e12})
    case = Case((96, 96, 256))
    weight, job = torch.ones(case.shape), job_of([case], CPU, "step")
    seen, before = [], torch.get_num_threads()

    def handler(*_):
        seen.append(fk.frame_penalty(torch.eye(3)).item())
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGVTALRM, handler)
    torch.set_num_threads(threads)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
            step(job, [weight])
    finally:
        signal.signal(signal.SIGVTALRM, previous)
        torch.set_num_threads(before)
    assert seen == [0.25] and weight.eq(1).all()
