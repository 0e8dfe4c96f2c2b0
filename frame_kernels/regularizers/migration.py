"""Opens pickles of format 1, which name modules and classes that have since moved."""

import sys
from types import ModuleType
from typing import Any

from frame_kernels.core.geometry import Geometry
from frame_kernels.core.job import Bounds


class _Plain:
    """Stands in for a class whose instances were stored as their fields."""

    fields: Any

    def __new__(cls, *fields: Any) -> "_Plain":
        self = super().__new__(cls)
        self.fields = fields
        return self

    def __setstate__(self, fields: Any) -> None:
        self.fields = fields


def install(public: dict[str, Any], figures: ModuleType) -> None:
    """Lets pickle find the old names. `public` has the package's own."""
    modules: dict[str, dict[str, Any]] = {
        "geometry": {"Geometry": Geometry},
        "job": {"Bounds": Bounds, "Job": _Plain, "Term": _Plain},
        "layers": {"Site": _Plain},
        "ranks": {"Split": _Plain},
        "regularizer": public,
        "rivals": public,
        "report": {"FrameReport": public["FrameReport"], **vars(figures)},
    }
    for name, names in modules.items():
        name = f"frame_kernels.{name}"
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module).update({k: v for k, v in names.items() if isinstance(v, type)})


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """A regularizer's attributes in format 1, as its state in format 2."""
    dropped = ("_sites", "_layers_job", "_strength_input")
    new = {name: value for name, value in state.items() if name not in dropped}
    new |= {"_format": 2, "_layers": [site.fields for site in state["_sites"]]}
    if "_job" in state:
        terms, output, backend, squared = state["_job"].fields
        form = "distance" if squared else "hinge"
        new["_job"] = ([term.fields for term in terms], output, backend, form)
    if state.get("_split"):
        new["_split"] = state["_split"].fields["shares"]
    return new
