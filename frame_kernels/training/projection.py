"""Moves a model's weights into the bounds, and proves that they are there."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frame_kernels.analysis.running import RunningLayer
from frame_kernels.core.job import Bounds
from frame_kernels.core.progress import tracked
from frame_kernels.core.text import aligned, printable, rounded_down, rounded_up
from frame_kernels.model.selection import GivenBounds, Selection
from frame_kernels.training.nearest import nearest
from frame_kernels.training.targets import Targets, check_writable, opened, own_part

TOLERANCE = 0.02


class ProjectionError(ValueError):
    """No weight was found that is proved within the bounds. None has changed."""

    __module__ = "frame_kernels"


class Projected(NamedTuple):
    lower: float  # proved on the unbounded grid
    upper: float
    moved: float  # the change's norm over the old weight's
    holds: str  # which of them the layer keeps as it runs, at every size: both, upper or neither
    reason: str


class Projection(dict[str, Projected]):
    """By the layer's name. `passed_over` says why other selected layers were left alone."""

    passed_over: dict[str, str]

    def __repr__(self) -> str:
        rows = [("layer", "lower", "upper", "moved", "holds")]
        for name, (lower, upper, moved, holds, reason) in self.items():
            why = f" ({reason})" * (holds != "both")
            rows.append(
                (name, rounded_down(lower, 4), rounded_up(upper, 4), f"{moved:.2%}", holds + why)
            )
        rows += [
            (name, "-", "-", "-", f"left alone ({why})") for name, why in self.passed_over.items()
        ]
        return aligned([(printable(name) or "(model)", *rest) for name, *rest in rows], "<>>><")


def project_(
    model: nn.Module,
    bounds: GivenBounds,
    *,
    layers: Selection = "*",
    exclude: Selection = (),
    tolerance: float = TOLERANCE,
    progress: bool = True,
) -> Projection:
    """Moves weights into the bounds by as little as it can, and proves it on the unbounded grid.

    A layer that is inside stays as it is, bit for bit. After an error or an interrupt, no weight
    has changed.

    Args:
        model: one layer, or a model whose layers are chosen as in `FrameRegularizer`.
        bounds: (A, B) on the squared singular values, where A = 0 asks for B alone; or a dict of
            them as in `FrameRegularizer`, which leaves the layers that it does not name.
        layers: which layers to cover, by name pattern, type or predicate. One that is frozen,
            tied to an embedding or part of an adapter is covered only if it is named.
        exclude: which of those to leave out.
        tolerance: where A = B, the lower bound that is proved is this share below A.
        progress: whether to show a progress bar in a terminal or a notebook.

    Raises:
        ProjectionError: it names the layer, and how far it got.
    """
    targets = Targets(model, bounds, layers, exclude)
    given, spared = bounds_of(targets), targets.spared()
    result = project(
        targets, {i: x for i, x in given.items() if i not in spared}, tolerance, progress
    )
    spared = {i: "no bounds" for i in range(len(targets.layers)) if i not in given} | spared
    result.passed_over = {targets.layers[index].name: why for index, why in sorted(spared.items())}
    return result


def bounds_of(targets: Targets) -> dict[int, Bounds]:
    if not targets.bounds:
        raise TypeError("bounds must be a pair of numbers (A, B), or a dict that has one.")
    return targets.bounds


@torch.no_grad()
def project(
    targets: Targets, bounds: Mapping[int, Bounds], tolerance: float, progress: bool
) -> Projection:
    """`project_` of the layers at these indices."""
    if not (isinstance(tolerance, (int, float)) and 0 < tolerance < 1):
        raise ValueError(f"tolerance must be a number between 0 and 1, not {tolerance!r}.")
    stored = targets.stored()
    for index in bounds:
        check_writable(layer := targets.layers[index], stored[index])
        if layer.standardises:
            raise ValueError(
                f"{layer.label} standardises its weight, which undoes any bounds; exclude it."
            )
    result, changes = Projection(), {}
    result.passed_over = {}
    for index in tracked(list(bounds), "Projecting layers", progress):
        layer, (lower, upper) = targets.layers[index], bounds[index]
        running = RunningLayer.with_weight(layer, own_part(layer, layer.whole(stored[index])))
        operator, dtype = running.operator, stored[index].dtype
        operator.check_finite(layer.label)
        goal = Bounds(lower * (1 - tolerance) if lower == upper else lower, upper)
        weight, proof, inside = nearest(operator, goal, dtype)
        if not inside:
            raise ProjectionError(
                f"{layer.label} could not be brought within ({goal.lower:g}, {upper:g}) in "
                f"{dtype}: it got to ({rounded_down(proof.proved.lower, 4)}, "
                f"{rounded_up(proof.proved.upper, 4)}). No weight has changed. Widen the bounds or "
                "the tolerance, or exclude the layer."
            )
        moved = 0.0
        if weight is not operator.weight:
            changes[index] = operator.weight.to(dtype, copy=True), weight.to(dtype)
            old = operator.weight.norm().item()
            moved = (weight - operator.weight).norm().item() / old if old else math.inf
        result[layer.name] = Projected(*proof.proved, moved, *running.guarantee([])[:2])
    try:
        _write(targets, stored, {index: new for index, (_, new) in changes.items()})
    except BaseException:
        _write(targets, stored, {index: old for index, (old, _) in changes.items()})
        raise
    return result


def _write(targets: Targets, stored: list[Tensor], weights: Mapping[int, Tensor]) -> None:
    for index, values in weights.items():
        with opened(targets.layers[index], stored[index]) as weight:
            weight.copy_(values)
