"""Runs the Triton kernel's compiled PTX on the CPU: ``python -m tests.ptx.check``."""
