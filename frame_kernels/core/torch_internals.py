"""What PyTorch has no public way to ask. Its private names are looked up only when called."""

import torch


def is_transforming() -> bool:
    """Whether a transform of ``torch.func`` is running."""
    return torch._C._are_functorch_transforms_active()


def has_memory(tensor: torch.Tensor) -> bool:
    """False for the batched gradients of a vectorised Jacobian."""
    return torch._C._has_storage(tensor)
