import functools
import importlib.util
import os
from dataclasses import dataclass

import pytest
import torch

# Triton decides between its compiler and its interpreter when it is imported.
INTERPRETING = not torch.cuda.is_available()
if INTERPRETING:
    os.environ["TRITON_INTERPRET"] = "1"

from frame_kernels.backends import choice, native  # noqa: E402
from frame_kernels.backends.gpu import cuda, tuning  # noqa: E402
from frame_kernels.runtime import parts  # noqa: E402
from tests import emulator  # noqa: E402

# OpenMP threads spin while they wait, which is ruinous when parallel workers share the cores.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@dataclass(frozen=True)
class Target:
    """A back end and the device that it is tested on."""

    backend: str
    device: str

    def __str__(self):
        return f"{self.backend}_on_{self.device}"

    @property
    def simulated(self):
        """A GPU kernel in Triton's interpreter or on CPU threads: about 20 ms a work item."""
        return self.backend in ("triton", "cuda") and self.device == "cpu"

    def tolerance(self, dtype=torch.float32):
        """Of a gradient in norm, where every sign is exact."""
        if dtype == torch.float64:
            return 1e-12
        half_operands = self.backend in ("triton", "cuda") and torch.backends.cudnn.allow_tf32
        return 2e-3 if half_operands else 1e-5


TARGETS = [Target(backend, "cpu") for backend in ("cpu", "torch", "triton", "cuda")]
TARGETS += [Target(backend, "cuda") for backend in ("torch", "triton", "cuda")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def fresh_caches(monkeypatch):
    """For a test that changes what a back end is or does."""
    monkeypatch.setattr(parts, "_cache", {})
    for name in ("_obstacle", "_warn_once"):
        monkeypatch.setattr(choice, name, functools.cache(getattr(choice, name).__wrapped__))


@pytest.fixture(params=["avx512", "avx2", "generic"])
def build(request, monkeypatch, fresh_caches):
    """Each build of the CPU kernel."""
    if request.param not in native.load("_cpu").instruction_sets():
        pytest.skip("this processor cannot run it")
    monkeypatch.setenv("FRAME_KERNELS_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def emulated_module():
    return emulator.load(emulator.build())


@pytest.fixture
def emulated_cuda(emulated_module, monkeypatch):
    """Lets back end "cuda" take CPU tensors, and run the kernel's source on CPU threads."""
    load, obstacle = native.load, choice._obstacle
    monkeypatch.setattr(native, "load", lambda n: emulated_module if n == "_cuda" else load(n))
    monkeypatch.setattr(choice, "_obstacle", lambda n, *a: None if n == "cuda" else obstacle(n, *a))
    monkeypatch.setattr(cuda, "tiles_for", lambda _, operand: tuning.CUDA_TILES[operand][-1])
    monkeypatch.setattr(parts, "_cache", {})


@pytest.fixture(
    params=[pytest.param(t, marks=[pytest.mark.gpu] * (t.device == "cuda")) for t in TARGETS],
    ids=str,
)
def target(request):
    """Every back end, on every device where it can be tested."""
    target = request.param
    if target.backend == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    if target == Target("triton", "cpu") and not INTERPRETING:
        pytest.skip("Triton is compiling for the GPU in this process")
    if target == Target("cuda", "cpu"):
        request.getfixturevalue("emulated_cuda")
    return target
