"""Checks a job's weights and groups them into launches. Cached, as it depends on metadata alone."""

import threading
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from frame_kernels.backends.choice import settings
from frame_kernels.core.job import Job
from frame_kernels.core.plan import Plan, make_plan
from frame_kernels.core.torch_internals import is_transforming
from frame_kernels.core.validation import check_weight, is_sharded
from frame_kernels.runtime.program import Program

_CACHE_SIZE = 512

Route = Literal["direct", "sharded", "reference"]
"""How weights are read: from their memory, after gathering, or by PyTorch operations alone."""


class Part(NamedTuple):
    """The specs of a job whose weights share a device, a dtype and a route."""

    indices: list[int]
    job: Job
    route: Route
    program: Program | None = None  # for the direct route, once planned


_cache: dict[Hashable, list[Part]] = {}
_cache_lock = threading.Lock()


def parts_of(
    job: Job, weights: Sequence[Tensor], wanted: tuple[bool, ...] | None = None
) -> list[Part]:
    """Checks and plans `weights`; `wanted` overrides autograd on which of them need a gradient."""
    try:
        layouts = [
            (type(w), w.shape, w.stride(), w.dtype, w.device, w.layout, w.requires_grad, w.is_neg())
            for w in weights
        ]
    except (AttributeError, RuntimeError, ValueError):
        _check(job, weights)  # says what is wrong with a weight that has no shape or strides
        raise
    key = (job, wanted or torch.is_grad_enabled(), is_transforming(), settings(), *layouts)
    parts = _cache.get(key)
    if parts is None:
        wanted = wanted or wanted_by_autograd(weights)
        parts = [_planned(part, weights, wanted) for part in group_into_parts(job, weights)]
        with _cache_lock:
            if len(_cache) >= _CACHE_SIZE:
                del _cache[next(iter(_cache))]
            _cache[key] = parts
    return parts


def program_of(job: Job, weights: Sequence[Tensor], wanted: Sequence[bool]) -> Program:
    """For plain weights of one device and dtype, where autograd is not watching."""
    part, *others = parts_of(job, weights, tuple(wanted))
    if others or part.program is None:
        raise ValueError("weights must be plain tensors of one device and dtype.")
    return part.program


def group_into_parts(job: Job, weights: Sequence[Tensor]) -> list[Part]:
    """Checks and groups `weights`, in code that ``torch.compile`` can trace."""
    _check(job, weights)
    kinds: dict[tuple[torch.device, torch.dtype, Route], list[int]] = {}
    for index, weight in enumerate(weights):
        route = _route(job, weight, job.specs[index].label)
        kinds.setdefault((weight.device, weight.dtype, route), []).append(index)
    return [Part(indices, job.only(indices), route) for (_, _, route), indices in kinds.items()]


def wanted_by_autograd(weights: Sequence[Tensor]) -> tuple[bool, ...]:
    return tuple([torch.is_grad_enabled() and weight.requires_grad for weight in weights])


def plan_of_shapes(job: Job, weights: Sequence[Tensor]) -> Plan:
    """A plan for weights of these shapes. Making it refuses a layer that is too large."""
    hollow = [torch.empty(w.shape, dtype=w.dtype, device="meta") for w in weights]
    return make_plan(job, hollow, [False] * len(hollow))


def _check(job: Job, weights: Sequence[Tensor]) -> None:
    for spec, weight in zip(job.specs, weights, strict=True):
        check_weight(weight, spec.geometry, spec.label)


def _route(job: Job, weight: Tensor, label: str) -> Route:
    if is_transforming():
        return "reference"
    if is_sharded(weight):
        return "sharded"
    # A subclass's or a lazily negated tensor's memory is not its value.
    plain = type(weight) is Tensor or type(weight) is torch.nn.Parameter
    if plain and (torch.compiler.is_dynamo_compiling() or not weight.is_neg()):
        return "direct"
    if job.backend not in ("auto", "torch"):
        kind = "lazily negated tensor" if plain else type(weight).__name__
        raise TypeError(
            f"backend {job.backend!r} cannot read the memory of {label}, a {kind}; "
            "pass a plain tensor, or use backend 'auto' or 'torch'."
        )
    return "reference"


def _planned(part: Part, weights: Sequence[Tensor], wanted: Sequence[bool]) -> Part:
    own = [weights[i] for i in part.indices]
    if part.route != "direct":
        plan_of_shapes(part.job, own)
        return part
    return part._replace(program=Program(part.job, own, [wanted[i] for i in part.indices]))
