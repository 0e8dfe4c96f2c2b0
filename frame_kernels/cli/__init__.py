"""The ``frame-kernels`` command."""

from frame_kernels.cli.command import main

__all__ = ["main"]
