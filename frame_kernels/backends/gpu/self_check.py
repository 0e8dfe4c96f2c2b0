"""Runs a GPU back end once on a tiny fixed problem, and compares it with the PyTorch one."""

from collections.abc import Callable

import numpy as np
import torch

from frame_kernels.backends.gpu import launch as gpu
from frame_kernels.backends.native import Unavailable
from frame_kernels.backends.pytorch import launch as pytorch
from frame_kernels.core.geometry import Geometry
from frame_kernels.core.job import DEFAULT_BOUNDS, Job, Term
from frame_kernels.core.plan import Buffers, Launch, Plan, make_plan, result_dtype

# Shape, stride and groups: a large tile; a small one, with phases and bundled groups; narrow items.
_LAYERS = [((125, 120), (), 1), ((8, 3, 3, 2), (2, 1), 2), ((3, 1, 3), (1,), 3)]
# By operand. The weights are small integers, so every sign is exact.
_TOLERANCES = {torch.float16: 2e-3, torch.float32: 1e-5, torch.float64: 1e-12}


def self_check(prepare: Callable[[Plan], Launch], device: torch.device, dtype: torch.dtype) -> None:
    """Raises `Unavailable` if the back end fails to compile, to run, or to agree."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("call the regularizer once before capturing it in a CUDA graph.")
    wanted = _solve(pytorch.prepare, torch.device("cpu"), torch.float64)
    try:
        actual = _solve(prepare, device, dtype)
    except torch.OutOfMemoryError:
        raise  # says nothing about the back end, so it must not be remembered
    except Exception as error:
        raise Unavailable(f"its self-check failed with {type(error).__name__}: {error}") from error
    for name, ours, theirs in zip(Buffers._fields, actual, wanted, strict=False):
        distance = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        if not distance <= _TOLERANCES[gpu.operand_dtype(result_dtype(dtype))]:
            raise Unavailable(f"in its self-check, {name} was off by {distance:.1e}")


def _solve(
    prepare: Callable[[Plan], Launch], device: torch.device, dtype: torch.dtype
) -> list[np.ndarray]:
    generator = np.random.default_rng(0)
    terms = tuple(
        Term("the self-check", Geometry(stride, (1,) * len(stride), groups), DEFAULT_BOUNDS)
        for _, stride, groups in _LAYERS
    )
    # Scaled so that the layers' gradients are alike in size, and none hides another's error.
    weights = [
        torch.tensor(generator.integers(-2, 3, shape) * scale, dtype=dtype, device=device)
        for (shape, _, _), scale in zip(_LAYERS, (0.25, 1.0, 2.0), strict=True)
    ]
    plan = make_plan(Job(terms, "sum", "auto"), weights, [True] * len(weights))
    buffers = plan.buffers(gradient=True)
    assert buffers.gradient is not None
    buffers.gradient.zero_()  # the gaps between layers are never written
    prepare(plan)(weights, buffers, 0.5)
    return [buffer.cpu().numpy() for buffer in buffers if buffer is not None]
