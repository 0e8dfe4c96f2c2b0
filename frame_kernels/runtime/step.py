"""Runs a job of the form "step", which writes its weights in place."""

from collections.abc import Sequence

import torch
from torch import Tensor

from frame_kernels.core.job import Job
from frame_kernels.runtime.parts import Part, parts_of

NEWTON_SCHULZ = 0.5


def prepare(job: Job, weights: Sequence[Tensor]) -> list[Part]:
    """Raises if `step` cannot run."""
    if any(weight.dtype not in (torch.float32, torch.float64) for weight in weights):
        raise TypeError("the kernels step only float32 and float64 weights.")
    return parts_of(job, weights, (True,) * len(weights))


def step(
    job: Job, weights: Sequence[Tensor], factors: Sequence[Tensor] = (), passes: int = 1
) -> None:
    """Each pass is one launch for each device and dtype, with no host sync.

    The weights are plain float32 or float64 tensors that overlap neither themselves nor each other.
    `factors` has each layer's ``[2, rows]`` of a and b; with none, it is a Newton-Schulz step.
    """
    for part in prepare(job, weights):
        assert part.program is not None
        given = torch.cat([factors[i] for i in part.indices], 1) if factors else None
        own = [weights[i] for i in part.indices]
        for _ in range(passes):
            part.program.step(own, NEWTON_SCHULZ, given)
