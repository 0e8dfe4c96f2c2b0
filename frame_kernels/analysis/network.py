"""A bound on the Lipschitz constant of a whole network, and the radius that it certifies."""

import graphlib
import math
import numbers
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, SupportsFloat

import torch
from torch import Tensor, nn

from frame_kernels.analysis.certificate import BUDGET, Effort
from frame_kernels.analysis.flow import Flow, LinearMap
from frame_kernels.core.text import aligned, printable, rounded_up
from frame_kernels.core.validation import few
from frame_kernels.model.maxmin import MaxMin

Constants = Mapping[Any, float]
"""By name pattern, module type or module."""


class Factor(NamedTuple):
    name: str  # of the module
    operation: str
    factor: float  # over the largest bound that enters it
    bound: float  # from the network's input to here


@dataclass(frozen=True)
class LipschitzBound:
    """``float(bound)`` is its value, and printing it shows each factor."""

    value: float
    factors: tuple[Factor, ...]

    def __float__(self) -> float:
        return self.value

    def __format__(self, specification: str) -> str:
        return format(self.value, specification) if specification else str(self)

    def __repr__(self) -> str:
        rows = [("module", "operation", "factor", "so far")] + [
            (
                printable(x.name) or "(model)",
                x.operation,
                rounded_up(x.factor, 4),
                rounded_up(x.bound, 4),
            )
            for x in self.factors
        ]
        return f"{aligned(rows, '<<>>')}\nLipschitz constant at most {rounded_up(self.value, 4)}"


def lipschitz_bound(
    model: nn.Module,
    example: Any,
    *,
    constants: Constants | None = None,
    tolerance: float = 0.02,
    budget: float = BUDGET,
) -> LipschitzBound:
    """L such that ``|model(x) - model(y)| <= L |x - y|`` in eval mode, in the Euclidean norm.

    Args:
        model: it is left as it was.
        example: a tensor, a tuple of arguments or a dict of keyword arguments. The bound holds for
            inputs of its shapes. Arguments that are not floating-point tensors keep their values.
        constants: what you know of your own modules, by name pattern, module type or module.
            Their `forward` is not traced. A module takes its first match.
        tolerance: for the square of each layer's norm, as in `certified_bounds`.
        budget: for each layer, as in `certified_bounds`.

    Raises:
        ValueError: an operation has no finite constant or no rule, or the model cannot be traced.
    """
    from frame_kernels.analysis.tracing import flows_of  # torch.export is slow to import
    from frame_kernels.model.graph import graph_of, unwrapped

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
    effort, model = Effort("tight", tolerance, budget).checked(), unwrapped(model)
    output, flows = flows_of(*graph_of(model, example, _stated(model, constants or {})))
    return _bound(output, flows, effort)


def certified_radius(logits: Tensor, labels: Tensor, lipschitz: SupportsFloat) -> Tensor:
    """For each sample, a Euclidean distance within which no input gets another prediction.

    It is the margin over the runner-up divided by ``sqrt(2) * lipschitz``, and 0 where the
    prediction is wrong.

    Args:
        logits: ``[..., classes]``.
        labels: ``[...]``, the indices of the right classes.
        lipschitz: a bound for the map from inputs to logits, such as `lipschitz_bound` gives.
    """
    constant = float(lipschitz)
    if not constant > 0:
        raise ValueError(f"lipschitz must be above 0, not {constant}.")
    if not logits.ndim or logits.shape[-1] < 2 or logits.shape[:-1] != labels.shape:
        raise ValueError(
            f"logits of shape {tuple(logits.shape)} must have 2 or more classes last, after the "
            f"shape of labels, {tuple(labels.shape)}."
        )
    classes = logits.shape[-1]
    if labels.is_floating_point() or ((labels < 0) | (labels >= classes)).any():
        raise ValueError(f"labels must be integers from 0 to {classes - 1}.")
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    index = labels.to(logits.device, torch.int64)[..., None]
    margin = logits.gather(-1, index)[..., 0] - logits.scatter(-1, index, -math.inf).amax(-1)
    return torch.where(margin.isfinite() & (margin > 0), margin / (math.sqrt(2) * constant), 0)


def _stated(model: nn.Module, constants: Constants) -> dict[nn.Module, float]:
    if not isinstance(constants, Mapping):
        raise TypeError(f"constants must be a dict, not {type(constants).__name__}.")
    modules = list(model.named_modules(remove_duplicate=False))
    stated: dict[nn.Module, float] = {}
    for key, constant in constants.items():
        if not (isinstance(constant, numbers.Real) and 0 <= float(constant) < math.inf):
            raise ValueError(f"constants[{key!r}] must be a finite number of at least 0.")
        found = [module for name, module in modules if _matches(key, name, module)]
        if not found:
            raise ValueError(
                f"constants[{key!r}] matches no module; give a module, its type, or a pattern for "
                f"names such as {few([name for name, _ in modules[1:]], 3)}."
            )
        stated = dict.fromkeys(found, float(constant)) | stated
    ours = [x for _, x in modules if getattr(x.forward, "__func__", None) is MaxMin.forward]
    return dict.fromkeys(ours, 1.0) | stated


def _matches(key: Any, name: str, module: nn.Module) -> bool:
    if isinstance(key, str):
        return fnmatchcase(name, key)
    return isinstance(module, key) if isinstance(key, type) else module is key


def _bound(output: Flow, order: list[Flow], effort: Effort) -> LipschitzBound:
    """`order` is that of the graph. Only flows that reach the output cost a norm."""
    sources: dict[Flow, list[Flow]] = {}
    waiting = [output]
    while waiting:
        if (flow := waiting.pop()) not in sources:
            sources[flow] = [source for _, source in flow.terms]
            waiting += sources[flow]
    bounds: dict[Flow, float] = {}
    factors: dict[Flow, Factor] = {}
    for flow in graphlib.TopologicalSorter(sources).static_order():
        terms = [weight * bounds[source] for weight, source in flow.terms] or [1.0]
        factor, tight = flow.factor, True
        if isinstance(factor, LinearMap):
            factor, tight = factor.norm(effort, f"layer {flow.name!r}")
        bound = bounds[flow] = factor * (sum(terms) if flow.summed else math.hypot(*terms))
        if math.isnan(bound):
            raise ValueError(f"module {flow.name!r} has a NaN in a parameter or a buffer.")
        entering = max((bounds[source] for _, source in flow.terms), default=1.0)
        if flow.operations:
            operation = " + ".join(flow.operations) + " (loose: over budget)" * (not tight)
            factors[flow] = Factor(
                flow.name, operation, bound / entering if entering else factor, bound
            )
    rounding = 1 + 8 * len(bounds) * sys.float_info.epsilon
    return LipschitzBound(
        bounds[output] * rounding, tuple(factors[x] for x in order if x in factors)
    )
