"""The frame regularizer (Grigoriev, 2022) for PyTorch, as fused GPU and CPU kernels."""

from frame_kernels.analysis.bounds import (
    Certificate,
    certified_bounds,
    frame_bounds,
    unbounded_grid_bounds,
)
from frame_kernels.analysis.dual import reconstruct
from frame_kernels.analysis.network import LipschitzBound, certified_radius, lipschitz_bound
from frame_kernels.analysis.pseudo_inverse import NotAFrameError
from frame_kernels.backends.choice import available_backends
from frame_kernels.model.maxmin import MaxMin
from frame_kernels.regularizers import migration as _migration
from frame_kernels.regularizers.frame import FrameRegularizer
from frame_kernels.regularizers.functional import frame_penalty, gram_row_sums
from frame_kernels.regularizers.rivals import (
    SRIP,
    FlattenedFrameRegularizer,
    HypersphericalEnergy,
    OrthogonalConvolutions,
    WeightOrthogonalization,
)
from frame_kernels.report import figures as _figures
from frame_kernels.report.build import FrameReport, frame_report
from frame_kernels.training.constraint import FrameConstraint
from frame_kernels.training.projection import Projection, ProjectionError, project_
from frame_kernels.training.tight_init import init_tight_frame_

__all__ = [
    "SRIP",
    "Certificate",
    "FlattenedFrameRegularizer",
    "FrameConstraint",
    "FrameRegularizer",
    "FrameReport",
    "HypersphericalEnergy",
    "LipschitzBound",
    "MaxMin",
    "NotAFrameError",
    "OrthogonalConvolutions",
    "Projection",
    "ProjectionError",
    "WeightOrthogonalization",
    "available_backends",
    "certified_bounds",
    "certified_radius",
    "frame_bounds",
    "frame_penalty",
    "frame_report",
    "gram_row_sums",
    "init_tight_frame_",
    "lipschitz_bound",
    "project_",
    "reconstruct",
    "unbounded_grid_bounds",
]

_migration.install(
    {name: globals()[name] for name in __all__}
    | {"LayerReport": _figures.LayerReport, "Spectrum": _figures.Spectrum}
)
