"""The one ``torch.autograd.Function``, for every back end and every form of result."""

from typing import Any

import torch
from torch import Tensor

from frame_kernels.core import reference
from frame_kernels.core.torch_internals import has_memory
from frame_kernels.runtime.program import Program


class FramePenalty(torch.autograd.Function):
    """Computes the gradient with the value, so that backward only has to scale it."""

    @staticmethod
    def forward(ctx: Any, program: Program, strength: float, *weights: Tensor) -> Tensor:
        signs: list[Tensor] | None = [] if program.saves_signs else None
        result, flat = program.forward(weights, strength, signs)
        ctx.program, ctx.strength = program, strength
        ctx.unclaimed = {"gradient": flat, "signs": signs}
        ctx.save_for_backward(*weights)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        program: Program = ctx.program
        if needs_plain_form(upstream) or type(upstream) not in (Tensor, torch.nn.Parameter):
            arguments = (ctx.saved_tensors, ctx.strength, ctx.needs_input_grad[2:], upstream)
            return None, None, *reference.gradients(program.job, *arguments)
        # The first backward takes the saved buffer and hands it on, so no second model-sized one
        # is allocated. A later one, after retain_graph, finds none and computes its own.
        flat = ctx.unclaimed.pop("gradient", None)
        if flat is None:
            signs = ctx.unclaimed.pop("signs", None)
            flat = program.gradient(ctx.saved_tensors, ctx.strength, upstream, signs)
        flat = program.scaled(flat, upstream, consume=True)
        return None, None, *program.gradients_in(flat)


def needs_plain_form(upstream: Tensor) -> bool:
    """Whether a backward must be differentiable itself, or no kernel can read `upstream`."""
    return torch.is_grad_enabled() or not has_memory(upstream)
