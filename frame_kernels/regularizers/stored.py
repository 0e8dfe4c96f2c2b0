"""A regularizer as it is pickled: its public class, and a state that names no other class of ours.

A model may be half unpickled when its regularizer is restored, so nothing here reads a module.
"""

from typing import Any

from frame_kernels.core.geometry import Geometry
from frame_kernels.core.job import Bounds, Job, LayerSpec
from frame_kernels.model.layer import Layer
from frame_kernels.runtime.ranks import Split

FORMAT = 2  # `migration` has the earlier one


def state_of(attributes: dict[str, Any]) -> dict[str, Any]:
    """Attributes other than those named here are stored as they are."""
    state: dict[str, Any] = attributes | {"_format": FORMAT}
    del state["_strength_input"]
    state["_layers"] = [
        (x.name, x.module, tuple(x.geometry), x.attribute, x.third) for x in state["_layers"]
    ]
    if job := state.get("_job"):
        specs = [(x.label, tuple(x.geometry), tuple(x.bounds), *x[3:]) for x in job.specs]
        state["_job"] = (specs, *job[1:])
    # With a group of its own it stays as it is: it can then be copied, but not pickled.
    if (split := state.get("_split")) and split.group is None:
        state["_split"] = split.assignments
    return state


def attributes_of(state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    if state.pop("_format") > FORMAT:
        raise ValueError(
            "this regularizer was pickled by a later frame_kernels; upgrade to open it."
        )
    state["_layers"] = [Layer(n, m, Geometry(*g), *rest) for n, m, g, *rest in state["_layers"]]
    if "_job" in state:
        specs, *settings = state["_job"]
        specs = [LayerSpec(label, Geometry(*g), Bounds(*b), *rest) for label, g, b, *rest in specs]
        state["_job"] = Job(tuple(specs), *settings)
    if isinstance(state.get("_split"), list):
        state["_split"] = Split(state["_job"], state["_split"])
    return state
