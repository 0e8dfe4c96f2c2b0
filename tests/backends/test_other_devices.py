"""What a GPU with TF32, one without, and MPS would ask of the back ends, imitated on the CPU."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import frame_kernels as fk
from frame_kernels.backends.gpu import launch as gpu
from frame_kernels.backends.pytorch import correlation
from frame_kernels.core import precision, products
from tests.oracle import Case, error, expected, value_and_gradient

CASES = [Case((24, 20)), Case((12, 10, 3, 3)), Case((4, 3, 5, 4), groups=2), Case((3, 2, 4, 2, 2))]
CASES += [Case((6, 5, 6, 6)), Case((2, 1, 70))]  # by FFT
aten = torch.ops.aten


class Device(TorchDispatchMode):
    """Cuts the operands of products to `bits`, and fails on what MPS lacks."""

    def __init__(self, bits=24):
        super().__init__()
        self.mask = -1 << (24 - bits)

    def cut(self, tensor):
        if tensor.is_complex():
            return torch.complex(self.cut(tensor.real), self.cut(tensor.resolve_conj().imag))
        return (tensor.view(torch.int32) & self.mask).view(torch.float32)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (aten.mm, aten.bmm):
            args = [self.cut(operand) for operand in args]
        if func.overloadpacket in (aten._fft_r2c, aten._fft_c2r, aten._fft_c2c):
            assert min(args[1]) >= args[0].ndim - 4
            assert max(args[1]) == args[0].ndim - 1
        result = func(*args, **kwargs or {})
        assert getattr(result, "dtype", None) not in (torch.float64, torch.complex128)
        return result


@contextmanager
def allowed(operation, setting):
    before, operation.fp32_precision = operation.fp32_precision, setting
    try:
        yield
    finally:
        operation.fp32_precision = before


def worst_error(weight, case, device):
    def results():
        return value_and_gradient(
            lambda w: fk.frame_penalty(w, **case.options, backend="torch"), weight
        )

    results()  # constants are made in float64, once and on the host
    with device:
        ours = results()
    return max(map(error, ours, expected(weight, case)))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_fallback_needs_nothing_that_mps_lacks(case):
    assert worst_error(case.integers(), case, Device()) < 1e-5


@pytest.mark.parametrize("case", CASES[:-1], ids=str)
@pytest.mark.parametrize(("setting", "bits"), [("tf32", 11), ("bf16", 8)])
def test_the_fallback_is_exact_in_float32_while_products_are_cut(case, setting, bits, monkeypatch):
    monkeypatch.setattr(correlation, "_ROUND_COMPLEX", ("cpu",))
    monkeypatch.setattr(correlation, "_FAST_FLOAT64", ())
    weight = torch.randn(case.shape)
    assert worst_error(weight, case, Device(bits)) > 1e-4
    with allowed(torch.backends.mkldnn.matmul, setting):
        assert worst_error(weight, case, Device(bits)) < 2e-6
        weight[..., 0] = 0  # exact zeros in the Gram, which must get no sign
        assert worst_error(weight, case, Device(bits)) < 2e-6


@pytest.mark.oldest
@pytest.mark.parametrize("setting", ["ieee", "bf16"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_large_products_on_the_cpu_are_exact_in_float32(case, setting, monkeypatch):
    for name, size in [("_LARGE_PRODUCT", 0), ("_LONG_PRODUCT", 3000)]:
        monkeypatch.setattr(products, name, size)
    with (
        allowed(torch.backends.mkldnn.matmul, setting),
        allowed(torch.backends.mkldnn.conv, "bf16"),
    ):
        assert worst_error(torch.randn(case.shape), case, nullcontext()) < 2e-6


@pytest.mark.parametrize(("capability", "has_tf32"), [((7, 0), 0), ((7, 5), 0), ((8, 0), 1)])
def test_gpus_without_tf32_compute_in_plain_float32(capability, has_tf32, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    for module in (gpu, precision):
        monkeypatch.setattr(module, "predates_tf32", module.predates_tf32.__wrapped__)
    device = torch.device("cuda", 0)
    gpu.check_capability(device)
    assert precision.products_are_rounded(device) == has_tf32
    assert gpu.operand_dtype(torch.float32, device) == [torch.float32, torch.float16][has_tf32]
