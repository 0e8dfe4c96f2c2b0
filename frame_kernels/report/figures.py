"""What a report holds for each layer."""

import dataclasses
from typing import Literal

from frame_kernels.analysis.borders import Holds
from frame_kernels.core.job import Bounds

NEGLIGIBLE = 1e-6
"""An eigenvalue or a diagonal entry is lost below this share of the layer's largest, or of A."""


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
    """One layer. `lipschitz` and `condition` are None unless they are proved."""

    name: str
    shape: tuple[int, ...]
    side: Literal["input", "output"]
    groups: int
    rows: int  # of one group's Gram
    bounds: Bounds
    penalty: float
    lower: float  # Gershgorin's
    upper: float
    holds: Holds
    reason: str  # what happens at the borders, unless that is as on a circular grid
    skips_pixels: bool  # its stride passes over some, and every figure leaves those out
    lipschitz: float | None
    condition: float | None
    finite: bool
    dead_rows: int
    collapsed: bool
    spectrum: Spectrum | None
