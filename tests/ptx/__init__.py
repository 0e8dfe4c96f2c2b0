"""Runs the Triton kernel's compiled PTX on the CPU: ``python -m tests.ptx.check``."""

import os

os.environ["TRITON_INTERPRET"] = "0"  # before anything imports Triton
