"""Whole programs. The benchmarks train the networks of two of them."""
