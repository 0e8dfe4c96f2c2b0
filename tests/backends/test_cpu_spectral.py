"""The CPU kernel's spectral method, on layers too large for the dense matrix.

The reference is "torch" in float64, whose FFT shares no code with it. test_cpu.py compares the
method with the dense matrix.
"""

import math
import resource
import subprocess
import sys

import pytest
import torch

import frame_kernels as fk
from frame_kernels.backends import cpu_methods
from frame_kernels.runtime.dispatch import evaluate
from frame_kernels.runtime.step import step
from tests import ROOT
from tests.backends.test_oracle import bank_for
from tests.backends.test_step import job_of
from tests.conftest import Target
from tests.oracle import Case, error

CASES = [
    Case((37, 1, 301), groups=37),  # several units, the last a narrow one
    Case((21, 2, 150), groups=7),
    Case((14, 170, 97)),  # the Gram in several passes
    Case((35, 70, 131)),  # and the gradient
    Case((7, 2, 401), stride=3),  # phases, with padding, along the rows
    Case((3, 5, 401), stride=3),  # and along the columns
    Case((5, 3, 19, 17)),
    Case((2, 3, 7, 12, 9), stride=(1, 2, 1)),
    Case((2, 3, 17000)),  # in several narrow vectors
]


def results(case, weight, backend):
    """Both totals and the row sums, the gradients of those, and a step."""
    target, found = Target(backend, "cpu"), []
    for form, output in [("hinge", "log"), ("distance", "sum"), ("hinge", "rows")]:
        own = weight.detach().requires_grad_()
        value = evaluate(job_of([case], target, form)._replace(output=output), [own])
        upstream = torch.linspace(1, 2, value.numel()).view(value.shape).to(value)
        found += [value.detach(), *torch.autograd.grad(value, own, upstream)]
    before = weight / weight.flatten(1).norm(dim=1).max()
    after = before.clone()
    step(job_of([case], target, "step"), [after], strength=50.0)
    return [*found, after - before]


def check_forms(case, weight):
    assert cpu_methods._cheapest(bank_for(case))[0] == "spectral"
    wanted = results(case, weight.double(), "torch")
    for ours, exact in zip(results(case, weight, "cpu"), wanted, strict=True):
        assert error(ours, exact) < Target("cpu", "cpu").tolerance(weight.dtype)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_form(case, build):
    check_forms(case, case.normal())
    check_forms(case, case.integers())


@pytest.mark.parametrize("layout", ["channels last", "every other tap", "taps reversed"])
def test_any_layout(layout):
    case = Case((6, 5, 18, 20))
    weight = {
        "channels last": case.normal().to(memory_format=torch.channels_last),
        "every other tap": case.normal().repeat_interleave(2, -1)[..., ::2],
        "taps reversed": case.normal().mT.contiguous().mT,
    }[layout]
    check_forms(case, weight)


@pytest.mark.parametrize("case", CASES[::4], ids=str)
def test_threads_do_not_change_a_bit(case):
    before, found = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(results(case, case.normal(dtype=torch.float32), "cpu"))
    torch.set_num_threads(before)
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_weight_shows_in_its_own_group_alone(bad):
    case = CASES[1]
    weight = case.normal(dtype=torch.float32)
    weight[4, 1, 70] = bad
    radius = fk.gram_row_sums(weight, **case.options)[1]
    assert radius.isfinite().view(7, -1).all(1).tolist() == [True, False, *[True] * 5]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_transform_with_no_memory_is_an_error():
    """The workspace and the plan are kept from the first call, but pocketfft's 50 MB are not."""
    script = """if True:
        import resource, pytest, torch, frame_kernels as fk
        weight = torch.ones(1, 2, 1_500_000).double()
        wanted = fk.frame_penalty(weight)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        before = resource.prlimit(0, resource.RLIMIT_AS, (used + (4 << 20), -1))
        with pytest.raises(MemoryError):
            fk.frame_penalty(weight)
        resource.prlimit(0, resource.RLIMIT_AS, before)
        assert fk.frame_penalty(weight) == wanted
    """
    environment = {"OMP_NUM_THREADS": "1", "FRAME_KERNELS_ISA": "generic"}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, check=True)
