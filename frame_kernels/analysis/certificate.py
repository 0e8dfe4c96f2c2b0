"""Proves an interval that holds a layer's spectrum on the unbounded grid, close to the true one."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from frame_kernels.analysis.borders import Circle
from frame_kernels.analysis.controls import Sampling, gram_at, lagged_gram, sweep
from frame_kernels.analysis.spectrum import Operator
from frame_kernels.core.job import Bounds, Interval
from frame_kernels.regularizers.functional import gram_row_sums

Method = Literal["tight", "gershgorin"]

TOLERANCE = 0.1
BUDGET = 1e12
"""Floating-point operations for one layer beyond its Gram matrix: about 30 s on two cores."""

_WORST_CONDITION = 1000  # past this, no work goes into a lower bound
_NEAREST_GOAL = 1e-4  # of an eigenvalue: a bound nearer than this is not chased
_COARSEST = 3.5
_EPSILON = torch.finfo(torch.float64).eps


class Effort(NamedTuple):
    method: Method = "tight"
    tolerance: float = TOLERANCE
    budget: float = BUDGET

    def checked(self) -> "Effort":
        if self.method not in get_args(Method):
            raise ValueError(f"method must be 'tight' or 'gershgorin', not {self.method!r}.")
        for name, value in [("tolerance", self.tolerance), ("budget", self.budget)]:
            if not (isinstance(value, (int, float)) and 0 < value < math.inf):
                raise ValueError(f"{name} must be a finite number above 0, not {value!r}.")
        return self


class Proof(NamedTuple):
    proved: Interval  # holds every eigenvalue
    reached: Interval  # the spectrum extends at least this far
    tight: bool  # whether they are as close as was asked


def row_sums(operator: Operator) -> tuple[Tensor, Tensor]:
    """The diagonal and the radius."""
    return gram_row_sums(operator.weight, **operator.geometry._asdict())


def gershgorin(diagonal: Tensor, radius: Tensor) -> Interval:
    return Interval((diagonal - radius).min().item(), (diagonal + radius).max().item())


def prove(
    operator: Operator,
    effort: Effort,
    *,
    lower: bool = True,
    goal: Bounds | None = None,
    circles: Sequence[Circle] | None = None,
) -> Proof:
    """Bounds on the eigenvalues of a finite operator's Gram, with rounding allowed for.

    Args:
        lower: whether to work for a lower bound.
        goal: go on past the tolerance while the spectrum may yet be proved inside these.
        circles: the result need hold only at these frequencies of each axis.
    """
    largest = operator.largest()
    if not largest:
        return Proof(Interval(0.0, 0.0), Interval(0.0, 0.0), True)
    if not 1e-50 < largest < 1e50:  # its squares' squares would leave the range of float64
        scaled = operator._replace(weight=operator.weight / largest)
        *intervals, tight = prove(scaled, effort, lower=lower, circles=circles)
        (least, most), reached = (Interval(*(x * largest * largest for x in i)) for i in intervals)
        return Proof(
            Interval(math.nextafter(least, 0), math.nextafter(most, math.inf)), reached, tight
        )
    if effort.method == "gershgorin":
        return _Search(operator, effort, *row_sums(operator), lower, goal).proof()
    z = lagged_gram(operator)
    flat = z.view(-1, *z.shape[-3:])
    diagonal = flat[len(flat) // 2].diagonal(dim1=1, dim2=2)
    radius = sum((part.abs().sum((0, 3)) for part in flat.chunk(16)), -diagonal)
    search = _Search(operator, effort, diagonal, radius, lower, goal)
    if search.is_exact():
        pass
    elif z.ndim == 3:
        search.solve(z)
    else:
        taps = enumerate(operator.bank.taps)
        search.refine(z, [circles[axis] if circles else None for axis, n in taps if n > 1])
    return search.proof()


class _Search:
    """Narrows the gap between what is proved and what is reached.

    Pairs are ``[-lower, upper]``, so that on both sides larger is farther out.
    """

    def __init__(
        self,
        operator: Operator,
        effort: Effort,
        diagonal: Tensor,
        radius: Tensor,
        lower: bool,
        goal: Bounds | None,
    ) -> None:
        self.bank, self.tolerance, self.budget = operator.bank, effort.tolerance, effort.budget
        self.lower, self.goal = lower, goal
        least, most = gershgorin(diagonal, radius)
        self.proved = np.array([-max(least, 0), most])
        self.reached = np.array([-diagonal.min().item(), diagonal.max().item()])
        # The worst case of the Gram's sums and transforms, and of a factorisation (Rump, 2006).
        rows, columns, lags = self.bank.rows, self.bank.columns, self.bank.lags
        self.rounding = (
            _EPSILON * (rows + columns + 64) * rows * (4 * lags * self.reached[1] + most)
        )
        self.exact = False

    def proof(self) -> Proof:
        (least, most), (low, high) = (
            (self.proved + 2 * self.rounding).tolist(),
            self.reached.tolist(),
        )
        tight = self.exact or self._excess(self._gaps(None)) <= 1
        return Proof(Interval(max(0.0, -least), most), Interval(max(0.0, -low), high), tight)

    def is_exact(self) -> bool:
        return bool((self.proved - self.reached).max() <= self.rounding)

    def solve(self, gram: Tensor) -> None:
        """For one tap: ``[group, i, j]``."""
        if len(gram) * 4 * self.bank.rows**3 <= self.budget:  # at a third of a product's speed
            self._reach(gram)
            self.proved, self.exact = self.reached, True

    def refine(self, z: Tensor, circles: Sequence[Circle | None]) -> None:
        self._start_at_the_traces_extremes(z, circles)
        fineness, done = _COARSEST, 0.0
        while not self.exact and (not done or self._excess(self._gaps(self.goal)) > 1):
            while self._cost(axes := self._axes(z, circles, fineness)) > self.budget:
                fineness /= 1.1
                if fineness < max(_COARSEST, 1.2 * done):
                    return
            self.budget -= self._cost(axes)
            self._examine(z, axes)
            self.exact = all(axis.gains.eq(1).all() for axis in axes)
            growth = np.clip(1.1 * math.sqrt(self._excess(self._gaps(self.goal))), 1.3, 4)
            fineness, done = fineness * growth, fineness

    def _gaps(self, goal: Bounds | None) -> np.ndarray:
        """How far each proved bound may lie from the one reached."""
        least, most = -self.reached[0], self.reached[1]
        gaps = np.array(
            [min(least / 2, self.tolerance * max(least, most / 10)), self.tolerance * most]
        )
        if not self.lower or least * _WORST_CONDITION < most:
            gaps[0] = math.inf
        if goal and most <= goal.upper:
            gaps[1] = min(gaps[1], max(goal.upper - most, _NEAREST_GOAL * most))
            if 0 < goal.lower <= least:
                gaps[0] = min(gaps[0], max(least - goal.lower, _NEAREST_GOAL * least))
        return np.asarray(np.maximum(gaps - 2 * self.rounding, 4 * self.rounding))

    def _excess(self, gaps: np.ndarray) -> float:
        return max(0.0, float(((self.proved - self.reached) / gaps).max()))

    def _axes(self, z: Tensor, circles: Sequence[Circle | None], fineness: float) -> list[Sampling]:
        axes = []
        for circle, lags in zip(circles, z.shape, strict=False):
            axis = Sampling.controls(lags // 2 + 1, fineness)
            fewer = circle is not None and circle.size <= axis.circle.size
            axes.append(Sampling.exact(lags // 2 + 1, circle) if circle and fewer else axis)
        return [axes[0].halved(), *axes[1:]]

    def _cost(self, axes: Sequence[Sampling]) -> float:
        """Two complex factorisations of each matrix, and the time that making it is worth."""
        rows = self.bank.rows
        return math.prod(x.kept for x in axes) * self.bank.groups * (3 * rows**3 + 2000 * rows**2)

    def _reach(self, matrices: Tensor) -> None:
        values = torch.linalg.eigvalsh(matrices)
        self.reached = np.maximum(self.reached, [-values.min().item(), values.max().item()])

    def _reach_at(self, z: Tensor, axes: Sequence[Sampling], place: int) -> None:
        """Takes in the Gram's own eigenvalues, where the sweep has its `place`-th matrix."""
        *samples, group = np.unravel_index(place, [*(x.kept for x in axes), self.bank.groups])
        frequencies = [axis.frequency(int(k)) for axis, k in zip(axes, samples, strict=True)]
        self._reach(gram_at(z[..., int(group), :, :], frequencies))

    def _start_at_the_traces_extremes(self, z: Tensor, circles: Sequence[Circle | None]) -> None:
        axes = []
        for circle, lags in zip(circles, z.shape, strict=False):
            few = circle if circle and circle.size <= 4 * lags else Circle(2 * lags + 2, False)
            axes.append(Sampling.exact(lags // 2 + 1, few))
        axes[0] = axes[0].halved()
        chunks = sweep(z.diagonal(dim1=-2, dim2=-1).sum(-1), axes)
        traces = torch.cat([chunk.real for chunk in chunks])
        self._reach_at(z, axes, int(traces.argmax()))
        if self._gaps(self.goal)[0] < math.inf:
            self._reach_at(z, axes, int(traces.argmin()))

    def _examine(self, z: Tensor, axes: Sequence[Sampling]) -> None:
        """Bounds the eigenvalues of all the matrices that `axes` give."""
        gaps = self._gaps(self.goal)
        # A bound a little beyond the last extreme spares most of the eigenvalues.
        slack = np.minimum(gaps, self.tolerance * self.reached.sum()) / 10 + self.rounding
        bounds = np.where(gaps < math.inf, self.reached + slack, math.inf)
        places, start = {}, 0
        for chunk in sweep(z, axes):
            matrices = chunk.flatten(0, 1)
            diagonals = matrices.diagonal(dim1=1, dim2=2)
            centres = diagonals.real.mean(1)
            diagonals -= centres[:, None]
            for side, sign in enumerate((-1, 1)):
                if bounds[side] < self.proved[side]:
                    value, place = _beyond(matrices, centres, sign, bounds[side], slack[side])
                    if place is not None:
                        bounds[side], places[side] = value, start + place
            start += len(matrices)
        self.proved = np.minimum(self.proved, bounds)
        for side, place in places.items():
            if self.proved[side] - self.reached[side] > self._gaps(self.goal)[side]:
                self._reach_at(z, axes, place)


def _beyond(
    matrices: Tensor, centres: Tensor, sign: int, bound: float, slack: float
) -> tuple[float, int | None]:
    """Raises `bound` above the eigenvalues of each ``sign * (matrix + centre * I)``.

    The matrices have no trace. Also returns the one that raised it last.
    """
    rows = matrices.shape[-1]
    norms = torch.linalg.vector_norm(torch.view_as_real(matrices), dim=(1, 2, 3))
    ceilings = sign * centres + norms * math.sqrt(1 - 1 / rows)
    doubtful = (ceilings > bound).nonzero()[:, 0]
    doubtful = doubtful[ceilings[doubtful].argsort(descending=True)]
    place, count = None, 1
    while len(doubtful := doubtful[ceilings[doubtful] > bound]):
        shifted = matrices[doubtful].mul_(-sign)
        shifted.diagonal(dim1=1, dim2=2).add_((bound - sign * centres[doubtful])[:, None])
        doubtful = doubtful[torch.linalg.cholesky_ex(shifted.mT).info != 0]
        if len(doubtful):
            solved, doubtful, count = doubtful[:count], doubtful[count:], 4 * count
            values = sign * (torch.linalg.eigvalsh(matrices[solved]) + centres[solved, None])
            value, index = values.amax(1).max(0)
            if value.item() + slack > bound:
                bound, place = value.item() + slack, int(solved[index])
    return bound, place
