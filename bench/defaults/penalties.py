"""The default, what it was chosen over, and the default on fewer steps."""

from functools import partial

import frame_kernels as fk
from bench.defaults.train import Penalty

PENALTIES: dict[str, Penalty] = {
    "none": lambda model: None,
    "default": fk.FrameRegularizer,
    "scaled": partial(fk.FrameRegularizer, weighting="scaled"),
    "absolute": partial(fk.FrameRegularizer, bounds=(0.25, 0.5)),
    "following": partial(fk.FrameRegularizer, bounds={"*": None}, strength=0.4),
    "weaker": partial(fk.FrameRegularizer, strength=0.002),
    "stronger": partial(fk.FrameRegularizer, strength=0.03),
    "strongest": partial(fk.FrameRegularizer, strength=1.0),
    "every4": partial(fk.FrameRegularizer, every=4),
    "every16": partial(fk.FrameRegularizer, every=16),
}
