"""The two GPU kernels, and the queue of work that they share."""
