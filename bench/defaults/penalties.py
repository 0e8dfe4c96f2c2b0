"""The default, and what it was chosen over."""

from functools import partial

import frame_kernels as fk
from bench.defaults.train import Penalty

PENALTIES: dict[str, Penalty] = {
    "none": lambda model: None,
    "default": fk.FrameRegularizer,
    "scaled": partial(fk.FrameRegularizer, weighting="scaled"),
}
