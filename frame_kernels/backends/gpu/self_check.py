"""Runs a GPU back end once on a tiny fixed problem, and compares it with the PyTorch one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frame_kernels.backends.gpu import launch as gpu
from frame_kernels.backends.native import Unavailable
from frame_kernels.backends.pytorch import launch as pytorch
from frame_kernels.core.geometry import Geometry
from frame_kernels.core.graphs import is_capturing
from frame_kernels.core.job import DEFAULT_BOUNDS, Form, Job, LayerSpec
from frame_kernels.core.plan import make_plan, result_dtype

# A large tile; a small one, with phases and bundled groups; narrow items. Each has a shape, stride,
# groups, and a scale that makes the gradients alike in size, so that none hides another's error.
_LAYERS = [((125, 120), (), 1, 0.25), ((8, 3, 3, 2), (2, 1), 2, 1.0), ((3, 1, 34), (1,), 3, 0.5)]
# By operand. The weights are small integers, so every sign is exact.
_TOLERANCES = {torch.float16: 2e-3, torch.float32: 1e-5, torch.float64: 1e-12}


def self_check(
    backend: Any, device: torch.device, dtype: torch.dtype, form: Form = "hinge"
) -> None:
    """Raises `Unavailable` if the back end fails to compile, to run, or to agree."""
    if is_capturing(device):
        raise RuntimeError("call the regularizer once before capturing it in a CUDA graph.")
    generator = np.random.default_rng(0)
    specs = tuple(
        LayerSpec("the self-check", Geometry(stride, (1,) * len(stride), groups), DEFAULT_BOUNDS)
        for _, stride, groups, _ in _LAYERS
    )
    weights = [
        torch.tensor(generator.integers(-2, 3, shape) * scale, dtype=dtype, device=device)
        for shape, _, _, scale in _LAYERS
    ]
    try:
        found = distances(backend, Job(specs, "sum", "auto", form), weights)
    except torch.OutOfMemoryError:
        raise  # says nothing about the back end, so it must not be remembered
    except Exception as error:
        raise Unavailable(f"its self-check failed with {type(error).__name__}: {error}") from error
    for name, distance in found.items():
        if not distance <= _TOLERANCES[gpu.operand_dtype(result_dtype(dtype), device)]:
            raise Unavailable(f"in its self-check, {name} was off by {distance:.1e}")


def distances(
    backend: Any, job: Job, weights: Sequence[Tensor], exact_on: str = "cpu"
) -> dict[str, float]:
    """How far each result is, in norm, from that of back end "torch" in float64."""
    ours = _solve(backend, job, weights)
    exact = _solve(pytorch, job, [w.detach().to(exact_on, torch.float64) for w in weights])
    return {
        name: ((ours[name].cpu() - x.cpu()).norm() / x.norm().cpu()).item()
        for name, x in exact.items()
    }


def _solve(backend: Any, job: Job, weights: Sequence[Tensor]) -> dict[str, Tensor]:
    plan = make_plan(job, weights, [True] * len(weights))
    buffers = plan.buffers(gradient=job.form != "step")
    results = {"total": buffers.total, "penalties": buffers.penalties, "sums": buffers.sums}
    if buffers.gradient is None:
        stepped = [weight.clone() for weight in weights]
        backend.prepare(plan)(stepped, buffers, 0.5)
        changes = [(new - old).flatten() for new, old in zip(stepped, weights, strict=True)]
        return results | {"step": torch.cat(changes)}
    buffers.gradient.zero_()  # the gaps between layers are never written
    backend.prepare(plan)(weights, buffers, 0.5)
    getattr(backend, "scale", Tensor.mul_)(buffers.gradient, buffers.total.new_full((), 2))
    return results | {"gradient": buffers.gradient}
