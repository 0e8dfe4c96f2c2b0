"""What a caller asks for, as plain hashable values that do not depend on the weights."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from frame_kernels.core.geometry import Geometry

BackendName = Literal["auto", "triton", "cuda", "cpu", "torch"]
Form = Literal["hinge", "distance", "step"]  # in the order of ``enum Form`` in csrc/plan.h


class Bounds(NamedTuple):
    """The interval [A, B] that should hold every eigenvalue of the Gram matrix.

    A = 0 asks for an upper bound alone.
    """

    lower: float
    upper: float

    @property
    def middle(self) -> float:
        return (self.lower + self.upper) / 2


class Interval(NamedTuple):
    """Measured or proved limits of the eigenvalues."""

    lower: float
    upper: float


DEFAULT_BOUNDS = Bounds(0.25, 0.5)


class LayerSpec(NamedTuple):
    """One weight's part in a job."""

    label: str  # how errors name it: "weight", "layer 'head.fc'"
    geometry: Geometry
    bounds: Bounds
    follows: bool = False  # the bounds are scaled until the mean diagonal lies midway between them
    pull: float = 1.0  # multiplies its term in a "log" total


class Job(NamedTuple):
    """The specs to evaluate, and the form of the result.

    ======== ================ =================================================
    output   shape            value
    ======== ================ =================================================
    sum      []               strength * sum of R
    scaled   []               strength * sum of R / (rows * lags)
    log      []               strength * sum of pull * log1p(R / (rows * lags))
    layers   [layers]         each R
    rows     [2, total rows]  every diagonal, then every radius
    ======== ================ =================================================

    In the form "distance" a radius sums squares in place of magnitudes, and R is the rows' mean
    of ``(diagonal - lower)**2 + radius``: the squared distance of the Gram from ``lower * I``.

    The form "step" has the same sums, and in place of a gradient it adds ``(a I - b V) W`` to each
    weight: see `reference.step_factors`. Its output is "layers".
    """

    specs: tuple[LayerSpec, ...]
    output: Literal["sum", "scaled", "log", "layers", "rows"]
    backend: BackendName
    form: Form = "hinge"

    def only(self, indices: Sequence[int]) -> "Job":
        """The same job for some of its specs."""
        specs = tuple([self.specs[index] for index in indices])
        return Job(specs, self.output, self.backend, self.form)

    def by_layer(self) -> "Job":
        return Job(self.specs, "layers", self.backend, self.form)  # Dynamo 2.11 breaks `_replace`
