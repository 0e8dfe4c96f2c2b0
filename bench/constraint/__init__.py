"""Training under `FrameConstraint`, and what it costs: ``python -m bench.constraint``."""
