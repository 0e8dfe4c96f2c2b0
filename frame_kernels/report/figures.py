"""What a report holds for each layer."""

import dataclasses
from typing import Literal

from frame_kernels.analysis.borders import Holds
from frame_kernels.core.job import Bounds, Interval

NEGLIGIBLE = 1e-6
"""An eigenvalue or a diagonal entry is lost below this share of the layer's largest, or of A."""

SQUARE_SHARE = 0.1
"""A healthy square layer has some lost eigenvalues. Past this share of them, it has collapsed."""


@dataclasses.dataclass(frozen=True)
class Spectrum:
    """The exact eigenvalues of a layer's Gram on one circular grid, and on that grid alone."""

    grid: tuple[int, ...] | None  # cells per axis; None where the size makes no difference
    lower: float
    percentile_5: float
    median: float
    percentile_95: float
    upper: float
    condition: float
    lost: float  # the share that is negligible


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """One layer. `lipschitz`, `condition` and `inside` are of the layer as it runs."""

    name: str
    shape: tuple[int, ...]
    side: Literal["input", "output"]
    groups: int
    rows: int  # of one group's Gram
    bounds: Bounds
    penalty: float
    lower: float  # proved on the unbounded grid
    upper: float
    holds: Holds
    reason: str  # what happens at the borders, unless that is as on a circular grid
    skips_pixels: bool  # some meet no tap, and `lower` and `spectrum` leave those out
    lipschitz: float | None
    condition: float | None
    finite: bool
    dead_rows: int
    collapsed: bool
    spectrum: Spectrum | None
    # The defaults are for reports that were pickled without these.
    inside: bool = False
    tight: bool = False  # `lower` and `upper` are within the tolerance of the true ones
    gershgorin: Interval | None = None
    loses_dimensions: bool = False
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()

    @property
    def inside_on_grid(self) -> bool:
        """Whether its weight is proved inside the bounds, whatever its border does."""
        return self.bounds.lower <= self.lower and self.upper <= self.bounds.upper
