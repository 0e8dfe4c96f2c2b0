"""What PyTorch has no public way to ask or do. Its private names are looked up only when called."""

import torch


def is_transforming() -> bool:
    """Whether a transform of ``torch.func`` is running."""
    return torch._C._are_functorch_transforms_active()


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its value: not if batched, lazily negated or known to be zero."""
    return torch._C._has_storage(tensor) and not (tensor.is_neg() or tensor._is_zerotensor())


def onednn_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """``left @ right`` by the operator that ``torch.compile`` uses. It is slow on gaps."""
    right = right.T.contiguous() if right.stride(0) == 1 else right.contiguous().T
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return result
