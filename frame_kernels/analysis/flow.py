"""A tensor that depends on a network's input, and how fast it can change with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from frame_kernels.analysis.borders import Borders
from frame_kernels.analysis.certificate import Effort, prove
from frame_kernels.analysis.spectrum import Operator
from frame_kernels.core.geometry import Geometry
from frame_kernels.core.job import Bounds
from frame_kernels.core.modules import Padding


class LinearMap(NamedTuple):
    """A layer whose norm is not yet computed, so that a scale after it can be folded in."""

    weight: Tensor
    geometry: Geometry
    padding: Padding = Padding()
    size: tuple[int, ...] = ()  # of its input
    scale: Tensor | None = None  # [output channel]

    def norm(self, effort: Effort, label: str) -> tuple[float, bool]:
        """A bound on it, and whether that is as tight as was asked."""
        operator = Operator.of(self.weight, self.geometry, label)
        bank = operator.bank
        if self.scale is not None:
            shape = (bank.groups, 1, -1, 1) if self.geometry.transposed else (bank.groups, -1, 1, 1)
            split = operator.weight.reshape(bank.groups, bank.filters, bank.channels, -1)
            scaled = split * self.scale.reshape(shape)
            operator = operator._replace(weight=scaled.reshape(self.weight.shape))
        operator.check_finite(label)
        borders = Borders(bank, self.geometry, self.padding)
        axes = borders.axes(self.size)
        found = borders.guarantee([] if axes is None else [axes])
        # A layer that project_ has put just below 1 should not count as above it.
        proof = prove(operator, effort, lower=False, goal=Bounds(0, 1), circles=found.circles)
        return math.sqrt((found.copies or math.inf) * proof.proved.upper), proof.tight


@dataclass(eq=False)
class Flow:
    """Its constant is its factor times the norm of its terms: ``weight * constant of source``."""

    terms: Sequence[tuple[float, "Flow"]]  # none: the network's input
    factor: float | LinearMap = 1.0
    summed: bool = False  # the terms add up, and do not lie side by side
    padded: tuple[Sequence[int], str] | None = None  # the arguments of F.pad, if that made it
    # Set once its operation is known:
    shape: tuple[int, ...] = ()
    name: str = ""
    operations: list[str] = field(default_factory=list)

    def times(self, factor: float | LinearMap) -> "Flow":
        return Flow([(1.0, self)], factor)

    def spread(self, shape: Sequence[int]) -> float:
        """The norm of broadcasting it to `shape`."""
        return math.sqrt(math.prod(shape) / max(1, math.prod(self.shape)))

    def scaled(self, scale: Tensor, shape: tuple[int, ...]) -> "Flow":
        """Times a constant, broadcast to `shape`."""
        scale = scale.detach().cpu().double()
        scale = scale.reshape((1,) * (len(shape) - scale.ndim) + tuple(scale.shape))
        if isinstance(layer := self.factor, LinearMap) and shape == self.shape:
            channels = len(shape) - 1 - len(layer.size)
            if scale.numel() == scale.shape[channels]:
                scale = scale.flatten().expand(shape[channels])
                folded = scale if layer.scale is None else scale * layer.scale
                operations = list(self.operations)
                return replace(self, factor=layer._replace(scale=folded), operations=operations)
        squares = scale.square().expand(shape).sum_to_size(self.shape)
        return self.times(math.sqrt(squares.max().item()))
