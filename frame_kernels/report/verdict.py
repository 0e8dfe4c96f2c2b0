"""The sentences that a report opens with."""

import math
from collections.abc import Iterator, Sequence

from frame_kernels.core.text import printable, rounded_down, rounded_up
from frame_kernels.report.figures import LayerReport

_WORST = 3


def display_name(layer: LayerReport) -> str:
    return printable(layer.name) or "(model)"


def bounds_label(layers: Sequence[LayerReport]) -> str:
    (lower, upper), *others = {layer.bounds for layer in layers}
    return "each layer's bounds" if others else f"bounds ({lower:g}, {upper:g})"


def verdict(layers: Sequence[LayerReport], lipschitz: float | None, obstacle: str) -> Iterator[str]:
    inside = sum(layer.inside for layer in layers)
    yield f"Proved inside {bounds_label(layers)}: {inside} of {len(layers)} layers."
    unknown = [layer for layer in layers if layer.lipschitz is None]
    known = [layer for layer in layers if layer.lipschitz is not None and not layer.inside]
    bordered = [layer for layer in known if layer.inside_on_grid]
    outside = sorted((x for x in known if x not in bordered), key=_excess, reverse=True)
    if bordered:
        yield f"Inside on an unbounded grid, but not at their border: {_some(bordered)}."
    if unknown:
        yield f"Nothing can be proved of {_some(unknown)}."
    if outside:
        worst = [
            f"{display_name(x)} [{rounded_down(x.lower)}, {rounded_up(x.upper)}]"
            for x in outside[:_WORST]
        ]
        yield f"Farthest out: {', '.join(worst)}."
    if losing := [layer for layer in layers if layer.loses_dimensions]:
        yield f"Not invertible, as they lose dimensions: {_some(losing)}."
    if lipschitz is not None:
        yield f"The network's Lipschitz constant is at most {rounded_up(lipschitz)}."
    elif obstacle:
        yield f"No bound on the network's Lipschitz constant: {printable(obstacle)}"
    yield f"Next: {_advice(unknown, bordered, outside)}"


def _advice(
    unknown: Sequence[LayerReport], bordered: Sequence[LayerReport], outside: Sequence[LayerReport]
) -> str:
    if not all(layer.finite for layer in unknown):
        return "a weight is not finite, so load an earlier checkpoint."
    if any(not layer.tight for layer in outside):
        return "some intervals are loose. For close ones, call fk.certified_bounds on those layers."
    if any(layer.bounds.lower == layer.bounds.upper for layer in outside):
        return "rounding keeps A = B from ever being proved. Ask for a range, such as (0.98 B, B)."
    if outside:
        return (
            "fk.project_(model, bounds) moves the weights inside, and fk.FrameConstraint keeps "
            "them there in training. For a trained model, prefer an upper bound alone: (0, B)."
        )
    if unknown:
        return "see the reasons below. fk.lipschitz_bound can follow hooks and custom forwards."
    if bordered:
        return "to keep the bounds at the border, pad circularly, and give an example input."
    return "nothing; every layer is proved."


def _excess(layer: LayerReport) -> tuple[float, float]:
    lower, upper = layer.bounds
    return max(1, layer.upper / upper), lower / layer.lower if layer.lower > 0 else math.inf


def _some(layers: Sequence[LayerReport]) -> str:
    more = f" and {len(layers) - _WORST} more" if len(layers) > _WORST else ""
    return ", ".join(map(display_name, layers[:_WORST])) + more
