"""How a regularizer is pickled: by its public name, and its settings as numbered plain fields.

A pickle names only the two functions here. They read no module of the model, which may be half
unpickled. Each setting pickles itself, so a subclass may store its attributes in any way.
"""

import copyreg
import sys
from typing import Any

from frame_kernels.core.geometry import Geometry
from frame_kernels.core.job import Bounds, Job, LayerSpec
from frame_kernels.model.layer import Layer
from frame_kernels.model.watch import Watch
from frame_kernels.regularizers.turns import Turns
from frame_kernels.runtime.ranks import Split

FORMAT = 4  # 3 has no turns; 2 also no watch, and fewer fields in a layer; `migration` opens 1
_KINDS = {
    kind.__name__: kind for kind in (Geometry, Bounds, LayerSpec, Job, Layer, Split, Turns, Watch)
}


def regularizer(name: str) -> object:
    return object.__new__(getattr(sys.modules["frame_kernels"], name))


def setting(version: int, kind: str, *fields: Any) -> object:
    if version > FORMAT:
        raise ValueError("this was pickled by a later frame_kernels; upgrade to open it.")
    return _KINDS[kind](*fields)


def _reduce(value: Any) -> tuple[Any, ...]:
    fields = [getattr(value, name) for name in value.__match_args__]
    return setting, (FORMAT, type(value).__name__, *fields)


for _kind in _KINDS.values():
    copyreg.pickle(_kind, _reduce)
