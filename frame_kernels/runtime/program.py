"""A plan bound to a back end: what runs under every route."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from operator import methodcaller

import torch
from torch import Tensor

from frame_kernels.backends import choice
from frame_kernels.core import gradient_pool
from frame_kernels.core.job import Job
from frame_kernels.core.plan import (
    GRADIENT_BLOCK,
    MEMORY_BUDGET,
    LayerPlan,
    Plan,
    make_plan,
    round_up,
)


def saves_gradient(job: Job, plan: Plan) -> bool:
    """Whether forward computes the gradient. Row sums have none until backward."""
    return job.output != "rows" and 0 < plan.gradient_size * plan.real.itemsize <= MEMORY_BUDGET


class Program:
    """A job bound to a back end, for weights of one device, dtype and set of layouts."""

    def __init__(self, job: Job, weights: Sequence[Tensor], wanted: Sequence[bool]) -> None:
        self.job = job
        self.plan = make_plan(job, weights, wanted)
        self.saves_gradient = saves_gradient(job, self.plan)
        self.saves_signs = job.output == "rows" and job.form == "hinge" and [*wanted] == [True]
        self.choice, self.launch = choice.prepare_for(
            job.backend, self.plan, weights, self.saves_gradient
        )
        self._scale = choice.scaler(self.choice.name)

    def forward(
        self, weights: Sequence[Tensor], strength: float, signs: list[Tensor] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The job's result and, if it is worth keeping, the flat gradient of the total."""
        buffers = self.plan.buffers(self.saves_gradient, signs=signs)
        self.launch(weights, buffers, strength)
        if self.job.output == "rows":
            return buffers.sums, None
        return buffers.penalties if self.job.output == "layers" else buffers.total, buffers.gradient

    def gradient(
        self,
        weights: Sequence[Tensor],
        strength: float,
        upstream: Tensor,
        signs: list[Tensor] | None = None,
    ) -> Tensor:
        """The flat gradient, where `forward` kept none; faster with the `signs` that it left."""
        coefficients = upstream.contiguous() if self.job.output == "rows" else None
        buffers = self.plan.buffers(True, coefficients, signs)
        self.launch(weights, buffers, strength)
        assert buffers.gradient is not None
        return buffers.gradient

    def step(self, weights: Sequence[Tensor], strength: float, factors: Tensor | None) -> Tensor:
        """In the form "step": writes the weights, and with no `factors` returns their earlier R."""
        buffers = self.plan.buffers(False, factors)
        torch.autograd.graph.increment_version(weights)  # first, as an interrupt may end it early
        self.launch(weights, buffers, strength)
        return buffers.penalties

    def scaled(self, flat: Tensor, upstream: Tensor, consume: bool) -> Tensor:
        """`flat` times `upstream`, in the weights' dtype; with `consume`, in place if it can be."""
        dtype = self.plan.dtype
        out = flat if consume and dtype == flat.dtype else torch.empty_like(flat, dtype=dtype)
        if self.job.output == "rows":
            out.copy_(flat)  # nothing, where they are the same
        elif self.job.output == "layers":
            factors = upstream.index_select(0, self._block_layers)[:, None]
            torch.mul(flat.view(-1, GRADIENT_BLOCK), factors, out=out.view(-1, GRADIENT_BLOCK))
        elif out is flat:
            self._scale(flat, upstream)
        else:
            torch.mul(flat, upstream, out=out)
        return out

    def gradients_in(self, flat: Tensor) -> list[Tensor | None]:
        """As `Plan.gradients_in`, in half the time, and each with its own version counter.

        So a write to one leaves the rest valid.
        """
        pieces = iter(gradient_pool.split(flat, self._lengths))
        return [shape and shape(next(pieces)) for shape in self._shapers]

    def without_gaps(self, flat: Tensor) -> Tensor:
        """`flat`, with zeros between the layers, where no back end writes."""
        return flat.index_fill_(0, self._gaps, 0)

    @cached_property
    def _lengths(self) -> list[int]:
        """Of each wanted layer's part of the flat gradient, with the gap after it."""
        starts = [layer.gradient_start for layer in self.plan.layers if layer.gradient_start >= 0]
        edges = itertools.pairwise([*starts, self.plan.gradient_size])
        return [end - start for start, end in edges]

    @cached_property
    def _shapers(self) -> list[Callable[[Tensor], Tensor] | None]:
        return [_shaper(x) if x.gradient_start >= 0 else None for x in self.plan.layers]

    @cached_property
    def _gaps(self) -> Tensor:
        ends = [
            layer.gradient_start + math.prod(layer.shape)
            for layer in self.plan.layers
            if layer.gradient_start >= 0
        ]
        gaps = [index for end in ends for index in range(end, round_up(end, GRADIENT_BLOCK))]
        return torch.tensor(gaps, dtype=torch.int64, device=self.plan.device)

    @cached_property
    def _block_layers(self) -> Tensor:
        """The layer that each block of the flat gradient belongs to."""
        wanted = [i for i, layer in enumerate(self.plan.layers) if layer.gradient_start >= 0]
        blocks = torch.tensor(self._lengths, device="cpu") // GRADIENT_BLOCK
        layers = torch.tensor(wanted, dtype=torch.int32, device="cpu")
        return layers.repeat_interleave(blocks).to(self.plan.device)


def _shaper(layer: LayerPlan) -> Callable[[Tensor], Tensor]:
    """Gives a piece of the flat gradient the layer's shape. Its memory stays where it is."""
    if layer.gradient_strides == torch.empty(layer.shape, device="meta").stride():
        return methodcaller("resize_", *layer.shape)  # quicker
    return methodcaller("as_strided_", layer.shape, layer.gradient_strides)
