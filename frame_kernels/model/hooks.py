"""Computes a weight as the forward pre-hooks of pruning and of the old-style norms would."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

Hook = Callable[..., None]

_SETTLED = 0.8  # one forward pass leaves a random square matrix at 0.89, and none at about 0
_FIRST_ITERATIONS = 3


def hooks_of(module: nn.Module, attribute: str) -> list[Hook]:
    hooks: list[Hook] = []
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, (BasePruningMethod, SpectralNorm, WeightNorm)):
            name = hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name
            if belongs(name, attribute):
                hooks.append(hook)
    return hooks


def belongs(name: str, attribute: str) -> bool:
    """PyTorch's hooks name their tensors ``weight_orig``, ``weight_g``, ``weight_v_orig``..."""
    return name == attribute or name.startswith(attribute + "_")


def hooked_weight(module: nn.Module, attribute: str, hooks: list[Hook], for_training: bool) -> Any:
    tensors = _Tensors(module)
    for hook in reversed(hooks):  # a later hook can only compute an input of an earlier one
        if for_training and isinstance(hook, SpectralNorm):
            _settle(hook, tensors)
        hook(tensors, ())
    return getattr(tensors, attribute)


class _Tensors:
    """All that PyTorch's hooks read of a module, and somewhere for them to write."""

    training = False

    def __init__(self, module: nn.Module) -> None:
        for name, parameter in module._parameters.items():
            setattr(self, name, parameter)
        # Copies, because the next forward pass may update a buffer that backward still needs.
        for name, buffer in module._buffers.items():
            setattr(self, name, None if buffer is None else buffer.clone())


def _settle(hook: SpectralNorm, tensors: _Tensors) -> None:
    """Iterates vectors that do not fit the weight: they are random until the first forward pass.

    They fit if one more step from either would hardly raise the estimate. No value is read on the
    host, so a GPU does not wait and ``torch.compile`` can trace it.
    """
    matrix: Tensor = hook.reshape_weight_to_matrix(getattr(tensors, f"{hook.name}_orig").detach())
    stored = u, v = getattr(tensors, f"{hook.name}_u"), getattr(tensors, f"{hook.name}_v")
    image, back = matrix @ v, u @ matrix
    fit = u @ image >= _SETTLED * torch.maximum(image.norm(), back.norm())
    for _ in range(_FIRST_ITERATIONS):
        v = F.normalize(u @ matrix, dim=0, eps=hook.eps)
        u = F.normalize(matrix @ v, dim=0, eps=hook.eps)
    for suffix, old, new in zip("uv", stored, (u, v), strict=True):
        setattr(tensors, f"{hook.name}_{suffix}", torch.where(fit, old, new))
