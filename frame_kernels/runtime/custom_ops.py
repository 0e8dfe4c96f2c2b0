"""The penalty and its backward as two opaque operators, which is how ``torch.compile`` sees them.

They take a job as lists of primitives, so a compiled graph means the same in every process, and
they work at strength 1, so the strength can be an input of the graph.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from frame_kernels.core import reference
from frame_kernels.core.geometry import SIDES, Geometry
from frame_kernels.core.job import Bounds, Job, LayerSpec
from frame_kernels.core.plan import Plan, make_plan
from frame_kernels.runtime.autograd import needs_plain_form
from frame_kernels.runtime.parts import program_of, wanted_by_autograd
from frame_kernels.runtime.program import saves_gradient

_JOB = "bool[] wanted, str labels, int[] integers, float[] reals, str output, str backend, str form"
# The layout of the flat gradient follows the weights' strides, and a launch may upload tables.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag)

_library = torch.library.Library("frame_kernels", "DEF")
_library.define(f"penalty(Tensor[] weights, {_JOB}) -> (Tensor, Tensor)", tags=_TAGS)
_library.define(
    f"gradient(Tensor upstream, Tensor saved, Tensor[] weights, {_JOB}) -> Tensor", tags=_TAGS
)


def evaluate(job: Job, weights: Sequence[Tensor]) -> Tensor:
    """The result of `job` at strength 1, for plain weights of one device and dtype."""
    wanted = list(wanted_by_autograd(weights))
    result: Tensor = torch.ops.frame_kernels.penalty(list(weights), wanted, *encode(job))[0]
    return result


def encode(job: Job) -> tuple[str, list[int], list[float], str, str, str]:
    integers: list[int] = []
    for spec in job.specs:
        stride, dilation, groups, transposed, side = spec.geometry
        integers += [int(spec.follows), groups, int(transposed), SIDES.index(side), len(stride)]
        integers += [*stride, *dilation]
    labels = "\n".join([spec.label for spec in job.specs])
    reals = [real for spec in job.specs for real in (*spec.bounds, spec.pull)]
    return labels, integers, reals, job.output, job.backend, job.form


def _decode(labels: str, integers: list[int], reals: list[float], *settings: Any) -> Job:
    return Job(_specs(labels, tuple(integers), tuple(reals)), *settings)


@functools.lru_cache(maxsize=256)
def _specs(labels: str, rest: tuple[int, ...], reals: tuple[float, ...]) -> tuple[LayerSpec, ...]:
    specs, columns = [], (reals[::3], reals[1::3], reals[2::3])
    for label, lower, upper, pull in zip(labels.split("\n"), *columns, strict=True):
        (follows, groups, transposed, side, axes), rest = rest[:5], rest[5:]
        stride, dilation, rest = rest[:axes], rest[axes : 2 * axes], rest[2 * axes :]
        if min(groups, *stride, *dilation, 1) < 1:
            raise ValueError(f"groups, stride and dilation of {label} must be at least 1.")
        geometry = Geometry(stride, dilation, groups, bool(transposed), SIDES[side])
        specs.append(LayerSpec(label, geometry, Bounds(lower, upper), bool(follows), pull))
    return tuple(specs)


def _penalty(weights: list[Tensor], wanted: list[bool], *encoded: Any) -> tuple[Tensor, Tensor]:
    """The result, and the flat gradient if it is worth keeping; otherwise an empty tensor."""
    program = program_of(_decode(*encoded), weights, wanted)
    result, flat = program.forward(weights, 1.0)
    return result, result.new_empty(0) if flat is None else program.without_gaps(flat)


def _gradient(
    upstream: Tensor, saved: Tensor, weights: list[Tensor], wanted: list[bool], *encoded: Any
) -> Tensor:
    """The flat gradient times `upstream`, in the weights' dtype and in memory of its own."""
    program = program_of(_decode(*encoded), weights, wanted)
    plan = program.plan
    for tensor, shape in zip((upstream, saved), _shapes(program.job, plan), strict=True):
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, plan.real, plan.device):
            raise ValueError("upstream and saved must be like the results of the penalty operator.")
    if program.saves_gradient:
        return program.scaled(saved, upstream, consume=False)
    flat = program.without_gaps(program.gradient(weights, 1.0, upstream))
    return program.scaled(flat, upstream, consume=True)


def _shapes(job: Job, plan: Plan) -> tuple[tuple[int, ...], tuple[int]]:
    """Of the two results of `_penalty`."""
    result = {"rows": (2, plan.row_count), "layers": (len(plan.layers),)}.get(job.output, ())
    return result, (plan.gradient_size if saves_gradient(job, plan) else 0,)


def _fake_penalty(weights: list[Tensor], wanted: list[bool], *encoded: Any) -> tuple[Tensor, ...]:
    job = _decode(*encoded)
    plan = make_plan(job, weights, wanted)
    return tuple(weights[0].new_empty(shape, dtype=plan.real) for shape in _shapes(job, plan))


def _fake_gradient(
    upstream: Tensor, saved: Tensor, weights: list[Tensor], wanted: list[bool], *encoded: Any
) -> Tensor:
    return weights[0].new_empty(make_plan(_decode(*encoded), weights, wanted).gradient_size)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    weights, ctx.wanted, *ctx.encoded = inputs
    ctx.save_for_backward(output[1], *weights)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Any, ...]:
    saved, *weights = ctx.saved_tensors
    job = _decode(*ctx.encoded)
    if needs_plain_form(upstream):
        gradients = reference.gradients(job, weights, 1.0, ctx.wanted, upstream)
    else:
        flat = torch.ops.frame_kernels.gradient(upstream, saved, weights, ctx.wanted, *ctx.encoded)
        gradients = make_plan(job, weights, ctx.wanted).gradients_in(flat)
    return gradients, None, *(None for _ in ctx.encoded)


_library.impl("penalty", _penalty, "CompositeExplicitAutograd")
_library.impl("gradient", _gradient, "CompositeExplicitAutograd")
torch.library.register_fake("frame_kernels::penalty", _fake_penalty, lib=_library)
torch.library.register_fake("frame_kernels::gradient", _fake_gradient, lib=_library)
torch.library.register_autograd(
    "frame_kernels::penalty", _backward, setup_context=_setup_context, lib=_library
)
