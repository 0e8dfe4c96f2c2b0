"""The Triton kernel: every kind of item in `items`, for all layers, in one persistent launch."""
