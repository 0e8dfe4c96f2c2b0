"""Every back end against the dense Toeplitz matrix, in value and gradient."""

import pytest
import torch

import frame_kernels as fk
from frame_kernels.backends import cpu
from frame_kernels.core import reference
from frame_kernels.core.geometry import bank_of
from frame_kernels.core.job import DEFAULT_BOUNDS
from frame_kernels.core.validation import checked_geometry
from tests import oracle
from tests.conftest import Target
from tests.oracle import Case, error, random_case, value_and_gradient

# Several tiles of every back end with ragged edges, and each special path.
CASES = [
    Case((70, 67)),
    Case((66, 69, 2)),
    Case((67, 66, 2, 1)),
    Case((9, 5, 3, 3)),
    Case((40, 3, 3, 3), stride=2),
    Case((6, 8, 3, 3), stride=2),
    Case((5, 4, 4, 2), stride=(3, 1), dilation=(2, 3)),
    Case((4, 3, 4, 4), stride=2, groups=2, transposed=True),
    Case((37, 1, 5, 5), groups=37),
    Case((37, 1, 3, 3), stride=2, groups=37),
    Case((70, 1, 7), groups=35),
    Case((69, 3, 3), groups=23),
    Case((1, 40, 5)),
    Case((4, 3, 2, 2, 2)),
    Case((3, 9, 6), side="input"),
]
LARGE_CASES = [
    Case((130, 141, 3, 3)),
    Case((150, 35, 3, 3), stride=2),
    Case((140, 131, 3, 3), stride=2),
    Case((600, 1100)),
    Case((1100, 600)),
    Case((10, 25088)),
    Case((9001, 140)),
    Case((530, 523, 2)),
    Case((260, 67, 3), groups=2),
    Case((18, 17, 7, 7)),
    Case((20, 19, 3, 3, 3)),
    Case((20, 17, 41)),
    Case((210, 3, 8, 8), stride=8),
    Case((2, 1, 130), stride=2),
]


def bank_for(case):
    return bank_of(case.shape, checked_geometry(torch.empty(case.shape), **case.options))


def plain_penalty(bank):
    return lambda w: reference.hinge(*reference.row_sums(bank.gather(w)), DEFAULT_BOUNDS).mean()


def check(case, weight, target):
    wanted_value, wanted_gradient = oracle.expected(weight, case)
    value, gradient = value_and_gradient(
        lambda w: fk.frame_penalty(w, **case.options, backend=target.backend),
        weight.to(target.device),
    )
    assert error(value, wanted_value) < min(1e-5, target.tolerance(weight.dtype))
    assert error(gradient, wanted_gradient) < target.tolerance(weight.dtype)


@pytest.mark.parametrize("seed", range(24))
def test_random_geometry(target, seed):
    """A simulated kernel takes the first of the seed's cases that is small; the rest take all."""
    cases = [random_case(10 * seed + index) for index in range(10)]
    if target.simulated:
        cases = [next(case for case in cases if bank_for(case).lags <= 15)]
    for case in cases:
        check(case, case.normal(seed), target)
        check(case, case.integers(seed), target)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_penalty(target, case):
    check(case, case.normal(), target)
    check(case, case.integers(), target)


@pytest.mark.parametrize("case", LARGE_CASES, ids=str)
def test_large_layers(target, case):
    if target.simulated:
        pytest.skip("too slow to simulate; CASES span the simulators' smaller tiles")
    check(case, case.normal(), target)
    check(case, case.integers(), target)


@pytest.mark.parametrize("case", CASES[::2], ids=str)
def test_row_sums(target, case):
    weight = case.integers()
    coefficients = torch.randint(-3, 4, (2, len(oracle.row_sums(weight, case)[0]))).float()

    def run(row_sums, weight):
        weight = weight.detach().requires_grad_()
        sums = torch.stack(row_sums(weight))
        return sums, torch.autograd.grad(sums, weight, coefficients.to(sums))[0]

    wanted_sums, wanted_gradient = run(lambda w: oracle.row_sums(w, case), weight.double())
    sums, gradient = run(
        lambda w: fk.gram_row_sums(w, **case.options, backend=target.backend),
        weight.to(target.device),
    )
    assert error(sums[0], wanted_sums[0]) < 1e-5
    assert error(sums[1], wanted_sums[1]) < 1e-5
    assert error(gradient, wanted_gradient) < target.tolerance()


@pytest.mark.parametrize("case", CASES[1:9:2], ids=str)
def test_float32_operands(target, case):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert target.tolerance() == 1e-5
        check(case, case.integers(), target)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_weights_are_computed_in_float32(target, dtype):
    case = Case((9, 5, 3, 3))
    weight = case.integers(dtype=dtype) / 8
    wanted_value, wanted_gradient = oracle.expected(weight, case)
    value, gradient = value_and_gradient(
        lambda w: fk.frame_penalty(w, backend=target.backend), weight.to(target.device)
    )
    assert (value.dtype, gradient.dtype) == (torch.float32, dtype)
    assert error(value, wanted_value) < 1e-5
    assert error(gradient, wanted_gradient) < target.tolerance() + torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("case", [Case((12, 10, 3, 3)), Case((10, 12, 5))], ids=str)
@pytest.mark.parametrize("alike", [False, True], ids=["unrelated rows", "alike rows"])
def test_exact_zeros_of_pruned_kernels_have_no_sign(target, case, alike):
    """Interpolation turns these zeros into noise. Positive weights leave no other sign in doubt."""
    weight = (case.normal().abs() + alike).half().float()
    weight[..., 0] = 0
    if not alike:
        weight *= torch.rand(case.shape) < 0.3
    check(case, weight, target)


@pytest.mark.parametrize("case", [Case((9, 6, 3, 3)), Case((9, 6, 4))], ids=str)
def test_exact_zeros_by_cancellation_have_no_sign(target, case):
    check(case, case.normal(dtype=torch.float32).sign(), target)


def test_error_is_within_twice_that_of_pytorch(target):
    """Against float64, on a random layer, with PyTorch's operands rounded as the back end's are."""
    case = Case((20, 20, 3, 3) if target.simulated else (96, 96, 3, 3))
    weight = case.normal(dtype=torch.float32)
    rounded = weight.half().float() if target.tolerance() > 1e-5 else weight
    bank = bank_for(case)
    plain = plain_penalty(bank)

    exact_value, exact = value_and_gradient(plain, weight.double())
    their_value, theirs = value_and_gradient(plain, rounded)
    value, ours = value_and_gradient(
        lambda w: fk.frame_penalty(w, backend=target.backend), weight.to(target.device)
    )
    assert error(value, exact_value) <= 2 * max(error(their_value, exact_value), 2**-23)
    # An entry within rounding of zero may take either sign, which moves its two rows: skip those.
    z = reference.gram(bank.gather(weight.double()))[0]
    diagonal = z[..., bank.lags // 2].diagonal()
    sure = (z.abs().amin(2) > 4 * 2**-23 * (diagonal[:, None] * diagonal).sqrt()).all(1)
    assert sure.float().mean() > 0.5
    ours, theirs, exact = (bank.gather(g.cpu())[0, sure] for g in (ours, theirs, exact))
    rounding = 2**-11 if rounded is not weight else 0  # of the factors, as TF32 has in backward
    assert error(ours, exact) <= 2 * max(error(theirs, exact), rounding)


def test_a_kernel_too_long_for_the_dense_matrix(target):
    if target.simulated:
        pytest.skip("too slow to simulate")
    weight = Case((2, 2, 1100)).integers()
    wanted = value_and_gradient(plain_penalty(bank_for(Case(weight.shape))), weight.double())
    actual = value_and_gradient(
        lambda w: fk.frame_penalty(w, backend=target.backend), weight.to(target.device)
    )
    assert error(actual[0], wanted[0]) < 1e-5
    assert error(actual[1], wanted[1]) < target.tolerance()


def test_every_instruction_set(build):
    assert cpu.instruction_set() == build
    for case in [*CASES, *LARGE_CASES[1::3], *map(random_case, range(30))]:
        check(case, case.normal(), Target("cpu", "cpu"))
        check(case, case.integers(), Target("cpu", "cpu"))


@pytest.mark.parametrize(
    "case", [Case((4, 3)), Case((4, 2, 3), 2), Case((2, 1, 2, 2), groups=2)], ids=str
)
def test_gradcheck_and_gradgradcheck(target, case):
    weight = case.normal().to(target.device).requires_grad_()
    for function in (fk.frame_penalty, fk.gram_row_sums):

        def call(w, function=function):
            return function(w, **case.options, backend=target.backend)

        assert torch.autograd.gradcheck(call, weight, fast_mode=target.simulated)
        assert torch.autograd.gradgradcheck(call, weight, fast_mode=target.simulated)
