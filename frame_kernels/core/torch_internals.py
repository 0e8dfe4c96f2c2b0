"""What PyTorch has no public way to ask. Its private names are looked up only when called."""

import torch


def is_transforming() -> bool:
    """Whether a transform of ``torch.func`` is running."""
    return torch._C._are_functorch_transforms_active()


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its value: not if batched, lazily negated or known to be zero."""
    return torch._C._has_storage(tensor) and not (tensor.is_neg() or tensor._is_zerotensor())
