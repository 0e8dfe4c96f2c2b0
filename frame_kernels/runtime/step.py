"""Runs a job of the form "step", which writes its weights in place."""

from collections.abc import Sequence

import torch
from torch import Tensor

from frame_kernels.core.job import Job
from frame_kernels.runtime.parts import program_of
from frame_kernels.runtime.program import Program

NEWTON_SCHULZ = 0.5


def prepare(job: Job, weights: Sequence[Tensor]) -> Program:
    """Raises if `step` cannot run."""
    if weights[0].dtype not in (torch.float32, torch.float64):
        raise TypeError("the kernels step only float32 and float64 weights.")
    return program_of(job, weights, (True,) * len(weights))


def step(
    job: Job,
    weights: Sequence[Tensor],
    factors: Sequence[Tensor] = (),
    strength: float = NEWTON_SCHULZ,
) -> Tensor:
    """One launch, with no host sync. Without `factors`, it returns each layer's R before the step.

    The weights are plain tensors of one device and dtype that overlap neither themselves nor each
    other. `factors` has each layer's ``[2, rows]`` of a and b, in place of those of `strength`.
    """
    return prepare(job, weights).step(
        weights, strength, torch.cat([*factors], 1) if factors else None
    )
