"""Spectra, proofs and dual frames. Nothing here writes a weight."""
