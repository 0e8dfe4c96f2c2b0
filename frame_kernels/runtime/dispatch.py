"""Takes a job and its current weights to whatever can evaluate them, in little host time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from frame_kernels.core import reference
from frame_kernels.core.job import Job
from frame_kernels.runtime import custom_ops
from frame_kernels.runtime.autograd import FramePenalty
from frame_kernels.runtime.parts import Part, group_into_parts, parts_of


def evaluate(job: Job, weights: Sequence[Tensor], strength: float | Tensor = 1.0) -> Tensor:
    """The result of `job`, differentiable, on the first weight's device.

    Under ``torch.compile``, a `strength` that is a scalar tensor can change without a recompile.
    """
    if isinstance(strength, Tensor):
        total = evaluate(job, weights)
        return total * strength.to(total.dtype)
    parts = (
        group_into_parts(job, weights) if torch.compiler.is_compiling() else parts_of(job, weights)
    )
    if len(parts) == 1:
        return _run(parts[0], weights, strength)
    results = [
        _run(part, [weights[i] for i in part.indices], strength).to(weights[0].device)
        for part in parts
    ]
    if job.output != "layers":  # row sums are of one weight, so these are totals
        return sum(results[1:], results[0])
    by_index = {
        index: value
        for part, result in zip(parts, results, strict=True)
        for index, value in zip(part.indices, result.unbind(), strict=True)
    }
    return torch.stack([by_index[index] for index in range(len(weights))])


def _run(part: Part, weights: Sequence[Tensor], strength: float) -> Tensor:
    result: Tensor
    if part.program is not None:
        result = FramePenalty.apply(part.program, strength, *weights)
    elif part.route == "direct":
        result = custom_ops.evaluate(part.job, weights)
        result = result if strength == 1 else strength * result
    elif part.route == "sharded":
        from frame_kernels.runtime import (
            dtensor,  # slow to import, and absent from some builds of torch
        )

        result = dtensor.evaluate(part.job, weights, strength)
    else:
        result = reference.evaluate(part.job, weights, strength)
    return result
