"""Opens pickles of format 1, which name modules and classes that have since moved."""

import sys
from types import ModuleType
from typing import Any

from frame_kernels.core.geometry import Geometry
from frame_kernels.core.job import Bounds, Job, LayerSpec
from frame_kernels.model.layer import Layer
from frame_kernels.regularizers.base import Regularizer
from frame_kernels.runtime.ranks import Split

_PUBLIC_MODULES = "backends bounds dual functional init regularizer report rivals"


class _Job:
    def __new__(cls, terms: Any, output: Any, backend: Any, squared: bool) -> Any:
        return Job(terms, output, backend, "distance" if squared else "hinge")


class _Site(Layer):
    __slots__ = ()

    def __setstate__(self, fields: list[Any]) -> None:
        Layer.__init__(self, *fields)
        object.__setattr__(self, "__class__", Layer)


class _Split:
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Split(state["_job"], state["shares"])))
        self.__class__ = Split  # type: ignore[assignment]


def install(public: dict[str, Any]) -> None:
    """Lets pickle find the old names. `public` has those that users could hold."""
    modules: dict[str, dict[str, Any]] = dict.fromkeys(_PUBLIC_MODULES.split(), public) | {
        "base": {"Regularizer": Regularizer},
        "geometry": {"Geometry": Geometry},
        "job": {"Bounds": Bounds, "Job": _Job, "Term": LayerSpec},
        "layers": {"Site": _Site},
        "ranks": {"Split": _Split},
    }
    for name, names in modules.items():
        name = f"frame_kernels.{name}"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(names)
