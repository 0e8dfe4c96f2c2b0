"""docs/api.md gives every public name, with its real arguments and defaults."""

import inspect
import re

import pytest

import frame_kernels as fk
from tests import ROOT

PAGE = " ".join((ROOT / "docs/api.md").read_text("utf-8").split())
RESULTS = ("Certificate", "FrameReport", "LipschitzBound", "NotAFrameError")  # users make none
RESULTS += ("Projection", "ProjectionError")


@pytest.mark.parametrize("name", fk.__all__)
def test_signature(name):
    assert f"fk.{name}" in PAGE
    if name not in RESULTS:
        written = re.search(rf"fk\.{name}\(((?:[^()]|\([^()]*\))*)\)", PAGE)[1]
        documented = inspect.signature(eval(f"lambda {written}: None")).parameters.values()
        real = inspect.signature(getattr(fk, name)).parameters.values()
        assert [(p.name, p.kind, p.default) for p in documented] == [
            (p.name, p.kind, p.default) for p in real
        ]
