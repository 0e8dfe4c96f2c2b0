"""Tells whether a compiled module is as new as its sources. ``setup.py`` runs this file too."""

import hashlib
from pathlib import Path

CSRC = Path(__file__).resolve().parents[2] / "csrc"


def digest(name: str) -> str:
    """Of the sources of the module "cpu" or "cuda"."""
    own = [x for x in (CSRC / name).glob("[!.]*") if x.suffix in (".h", ".cpp", ".cu", ".cuh")]
    return hashlib.sha256(
        b"".join(x.read_bytes() for x in [CSRC / "plan.h", *sorted(own)])
    ).hexdigest()
