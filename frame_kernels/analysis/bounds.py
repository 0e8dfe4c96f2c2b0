"""Bounds on the squared singular values of one layer, in float64 on the CPU."""

import math
import warnings
from collections.abc import Sequence

from torch import Tensor, nn

from frame_kernels.analysis.borders import Guarantee
from frame_kernels.analysis.certificate import BUDGET, TOLERANCE, Effort, Method, Proof, prove
from frame_kernels.analysis.running import Size, checked_size, read_layer
from frame_kernels.analysis.spectrum import Operator
from frame_kernels.core.geometry import grid_of
from frame_kernels.core.job import Interval
from frame_kernels.core.validation import check_weight, checked_geometry, is_sharded

_OVER_BUDGET = "the budget ran out before the tolerance was met"


class Certificate(Interval):
    """A (lower, upper) with a `note`: why it is wider than asked for, or what it leaves out."""

    note = ""

    def noted(self, *notes: str) -> "Certificate":
        self.note = "; ".join(filter(None, notes))
        return self

    def __repr__(self) -> str:
        return super().__repr__()[:-1] + f", note={self.note!r}" * bool(self.note) + ")"


def certified_bounds(
    layer: nn.Module,
    input_size: Size | None = None,
    *,
    method: Method = "tight",
    tolerance: float = TOLERANCE,
    budget: float = BUDGET,
) -> Certificate:
    """(lower, upper) on every squared singular value of the layer, as it runs in eval mode.

    The lower bound is 0 where the layer's border keeps none, and the result's `note` says so.

    Args:
        layer: a Linear, ConvNd or ConvTransposeNd layer.
        input_size: the size of its input, without batch and channels. With none, the bounds hold
            at every size.
        method: "gershgorin" is far cheaper, and can be many times too wide.
        tolerance: the upper bound is within this share of the unbounded grid's largest eigenvalue.
        budget: floating-point operations, past which a wider true interval comes with a warning.

    Raises:
        ValueError: the layer has a hook or a forward of its own, so what it computes is unknown.
    """
    effort = Effort(method, tolerance, budget).checked()
    running = read_layer(layer)
    runs = [] if input_size is None else [running.axes(input_size)]
    found = running.vouched(runs, "For its weight alone, use unbounded_grid_bounds.")
    proof = prove(running.operator, effort, lower=found.holds == "both", circles=found.circles)
    border = {
        "both": "",
        "upper": f"no lower bound: {found.reason}",
        "neither": f"no lower bound, and {found.copies} times the upper one: {found.reason}",
    }
    notes = border[found.holds], _shortfall(proof, effort, running.layer.label)
    return Certificate(*as_it_runs(proof.proved, found)).noted(*notes)


def unbounded_grid_bounds(
    weight: Tensor | nn.Module,
    *,
    stride: Size = 1,
    dilation: Size = 1,
    groups: int = 1,
    transposed: bool = False,
    method: Method = "tight",
    tolerance: float = TOLERANCE,
    budget: float = BUDGET,
) -> Certificate:
    """(lower, upper) on the eigenvalues of a weight's smaller Gram, on a grid with no border.

    This is the spectrum that the penalty pulls on. It leaves out pixels that the stride skips, and
    says nothing of padding, hooks or a custom forward. `weight` and its geometry are as in
    `frame_penalty`, or a layer that has both. The other arguments are those of `certified_bounds`.
    """
    effort = Effort(method, tolerance, budget).checked()
    operator, label = _operator(weight, stride, dilation, groups, transposed)
    proof = prove(operator, effort)
    return Certificate(*proof.proved).noted(_shortfall(proof, effort, label))


def frame_bounds(
    layer: nn.Module | Tensor,
    input_size: Size | None = None,
    *,
    stride: Size = 1,
    dilation: Size = 1,
    groups: int = 1,
    transposed: bool = False,
) -> Certificate:
    """The smallest and the largest eigenvalue of the smaller Gram on one circular grid.

    They are the layer's own only if it pads circularly; otherwise the result's `note` says so.

    Args:
        layer: a Linear, ConvNd or ConvTransposeNd layer; or a weight, with its geometry as in
            `frame_penalty`.
        input_size: the size of its input, without batch and channels. A layer whose windows do
            not overlap, such as a Linear or a 1x1 convolution, needs none.

    Raises:
        ValueError: the layer may amplify more than any circular grid shows.
    """
    operator, label = _operator(layer, stride, dilation, groups, transposed)
    grid, note = _checked_grid(input_size, operator, label), ""
    if isinstance(layer, nn.Module):
        running = read_layer(layer)
        known = input_size is not None and running.borders.axes(
            checked_size(input_size, len(grid), label)
        )
        found = running.guarantee([known] if known else [])
        if found.holds == "neither":
            raise ValueError(
                f"no circular grid describes {label}: {found.reason}. Use certified_bounds, or "
                "pass the weight and its stride, dilation and groups in place of the layer."
            )
        note = found.reason and f"of a circular grid, not of the layer's border: {found.reason}"
    return Certificate(*operator.extremes(grid)).noted(note)


def as_it_runs(interval: Interval, found: Guarantee) -> Interval:
    """What is left of the unbounded grid's `interval`."""
    upper = math.inf if found.copies is None else found.copies * interval.upper
    return Interval(interval.lower if found.holds == "both" else 0.0, upper)


def _shortfall(proof: Proof, effort: Effort, label: str) -> str:
    if proof.tight or effort.method == "gershgorin":
        return ""
    message = f"the bounds of {label} are true but loose: {_OVER_BUDGET}. Raise the budget."
    warnings.warn(message, RuntimeWarning, stacklevel=3)
    return _OVER_BUDGET


def _operator(
    weight: Tensor | nn.Module, stride: Size, dilation: Size, groups: int, transposed: bool
) -> tuple[Operator, str]:
    """With its label."""
    if isinstance(weight, nn.Module):
        if (stride, dilation, groups, transposed) != (1, 1, 1, False):
            raise ValueError("a layer has its own geometry; to give another, pass its weight.")
        running = read_layer(weight)
        return running.operator, running.layer.label
    geometry = checked_geometry(weight, stride, dilation, groups, transposed, "auto")
    check_weight(weight, geometry, "weight")
    whole = weight.full_tensor() if is_sharded(weight) else weight  # type: ignore[attr-defined]
    operator = Operator.of(whole, geometry, "weight")
    operator.check_finite("weight")
    return operator, "weight"


def _checked_grid(input_size: Size | None, operator: Operator, label: str) -> Sequence[int]:
    geometry, axes = operator.geometry, len(operator.bank.kernel)
    if operator.bank.tap_count == 1:
        return (1,) * axes
    lengths = checked_size(input_size, axes, label)
    grid = grid_of(lengths, geometry)
    whole = tuple(cells * stride for cells, stride in zip(grid, geometry.stride, strict=True))
    if whole != lengths and not geometry.transposed:
        raise ValueError(
            f"input_size {lengths} is not a multiple of the stride {geometry.stride} of {label}, "
            f"so no circular grid has that size; use {whole}."
        )
    return grid
