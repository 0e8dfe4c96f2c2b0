"""What a caller asks for, as plain hashable values that do not depend on the weights."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from frame_kernels.core.geometry import Geometry

BackendName = Literal["auto", "triton", "cuda", "cpu", "torch"]


class Bounds(NamedTuple):
    """The interval [A, B] that should hold every eigenvalue of the Gram matrix.

    A = 0 asks for an upper bound alone.
    """

    lower: float
    upper: float

    @property
    def middle(self) -> float:
        return (self.lower + self.upper) / 2


DEFAULT_BOUNDS = Bounds(0.25, 0.5)


class Term(NamedTuple):
    """One weight's part in a job."""

    label: str  # how errors name it: "weight", "layer 'head.fc'"
    geometry: Geometry
    bounds: Bounds
    follows: bool = False  # the bounds are scaled until the mean diagonal lies midway between them
    pull: float = 1.0  # multiplies the term in a "log" total


class Job(NamedTuple):
    """The terms to evaluate, and the form of the result.

    ======== ================ =================================================
    output   shape            value
    ======== ================ =================================================
    sum      []               strength * sum of R
    scaled   []               strength * sum of R / (rows * lags)
    log      []               strength * sum of pull * log1p(R / (rows * lags))
    layers   [terms]          each R
    rows     [2, total rows]  every diagonal, then every radius
    ======== ================ =================================================

    With `squared`, a radius sums squares in place of magnitudes, and R is the mean over the rows
    of ``(diagonal - lower)**2 + radius``: the squared distance of the Gram from ``lower * I``.
    """

    terms: tuple[Term, ...]
    output: Literal["sum", "scaled", "log", "layers", "rows"]
    backend: BackendName
    squared: bool = False

    def only(self, indices: Sequence[int]) -> "Job":
        """The same job for some of its terms."""
        terms = tuple([self.terms[index] for index in indices])
        return Job(terms, self.output, self.backend, self.squared)
