"""The penalty of DTensors. Rows couple across shards, so each layer is gathered, one at a time.

Every rank computes the same value and keeps its own shard of the gradient. Backward does not
communicate, and takes the upstream gradient to be the same on every rank.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from frame_kernels.core import reference
from frame_kernels.core.job import Job
from frame_kernels.core.plan import result_dtype
from frame_kernels.core.shards import Gather, Scatter, await_reductions, layout_of
from frame_kernels.runtime.autograd import FramePenalty, needs_plain_form
from frame_kernels.runtime.parts import program_of, wanted_by_autograd


@torch.compiler.disable  # type: ignore[untyped-decorator]
def evaluate(job: Job, weights: Sequence[DTensor], strength: float) -> Tensor:
    """The result of `job` as a plain tensor, for weights that share a device and a dtype."""
    wanted = wanted_by_autograd(weights)
    if job.output == "rows":  # of one weight, and with no gradient until backward
        whole = [Gather.apply(weight) for weight in weights]
        result: Tensor = FramePenalty.apply(program_of(job, whole, wanted), strength, *whole)
    else:
        result = ShardedPenalty.apply(job, strength, wanted, *weights)
    return result


class ShardedPenalty(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, job: Job, strength: float, wanted: Sequence[bool], *weights: DTensor
    ) -> Tensor:
        results, ctx.shards = zip(
            *(
                _result_and_shard(job.only([index]), weight, strength, wanted[index])
                for index, weight in enumerate(weights)
            ),
            strict=True,
        )
        ctx.job, ctx.strength, ctx.wanted, ctx.dtype = job, strength, wanted, weights[0].dtype
        ctx.save_for_backward(*weights)
        return torch.cat(results) if job.output == "layers" else torch.stack(results).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if needs_plain_form(upstream):
            wholes = [Gather.apply(weight) for weight in ctx.saved_tensors]
            gradients = [
                None if gradient is None else Scatter.apply(gradient, layout_of(weight))
                for gradient, weight in zip(
                    reference.gradients(ctx.job, wholes, ctx.strength, ctx.wanted, upstream),
                    ctx.saved_tensors,
                    strict=True,
                )
            ]
        else:
            gradients = [
                None if shard is None else (shard * factor).to(ctx.dtype)
                for shard, factor in zip(ctx.shards, upstream.expand(len(ctx.shards)), strict=True)
            ]
        await_reductions(upstream.device)
        return None, None, None, *gradients


def _result_and_shard(
    job: Job, weight: DTensor, strength: float, wanted: bool
) -> tuple[Tensor, Tensor | None]:
    """For one layer. The shard of its gradient is not rounded to half until it has been scaled."""
    whole = [weight.full_tensor().to(result_dtype(weight.dtype))]
    program = program_of(job, whole, [wanted])
    result, flat = program.forward(whole, strength)
    if not wanted:
        return result, None
    if flat is None:
        flat = program.gradient(whole, strength, torch.ones_like(result))
    return result, Scatter.apply(program.plan.layers[0].gradient_in(flat), layout_of(weight))
