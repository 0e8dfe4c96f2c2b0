"""Imports the compiled modules, which an installation may lack."""

import functools
import importlib
from importlib import resources
from types import ModuleType

from frame_kernels.backends.sources import CSRC, digest


class Unavailable(RuntimeError):
    """A back end cannot run here. The message says why."""


@functools.cache
def load(name: str) -> ModuleType:
    try:
        module = importlib.import_module(f"frame_kernels.{name}")
    except ImportError as error:
        note = resources.files("frame_kernels") / f"{name}.missing"  # written by setup.py
        if note.is_file():
            raise Unavailable(f"it was not built: {note.read_text('utf-8').strip()}") from error
        raise Unavailable(f"{error}; in a checkout, build it with `pip install -e .`") from error
    # An installed copy has no sources beside it. A stale module would misread the records.
    if (CSRC / "plan.h").exists() and getattr(module, "sources", "") != digest(name[1:]):
        raise Unavailable(f"{name} is older than csrc/; run `pip install -e {CSRC.parent}`")
    return module
