"""Back end "torch"."""
