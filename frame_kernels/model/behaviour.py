"""Whether a module is known to apply its weight as PyTorch's own layers do."""

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registry
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from frame_kernels.core.modules import CONVOLUTIONS

_KNOWN = (nn.Linear, nn.MultiheadAttention, *CONVOLUTIONS)
_METHODS = ("forward", "_conv_forward", "_output_padding", "__call__", "_call_impl")
_GPT2 = ("transformers.pytorch_utils", "Conv1D")


def doubt_about(module: nn.Module, weight: Tensor) -> str:
    """Why the module may do something else with `weight`; empty if there is no such reason."""
    known = (
        kind
        for kind in type(module).__mro__
        if kind in _KNOWN or (kind.__module__, kind.__name__) == _GPT2
    )
    base = next(known, None)
    if base is None or any(
        getattr(type(module), name, None) is not getattr(base, name, None) for name in _METHODS
    ):
        return "its class has its own forward, which may pad or rescale"
    if any(name in vars(module) for name in _METHODS):
        return "its forward has been replaced"
    if not all(map(_is_harmless, module._forward_pre_hooks.values())):
        return "a forward pre-hook may change its input"
    if not all(map(_is_harmless, module._forward_hooks.values())):
        return "a forward hook may change its output"
    if registry._global_forward_pre_hooks or registry._global_forward_hooks:
        return "a global forward hook may change its input or output"
    if type(weight) not in (Tensor, torch.nn.Parameter):
        return f"its weight is a {type(weight).__name__}, which may multiply in its own way"
    return ""


def _is_harmless(hook: object) -> bool:
    """Those that compute the weight, which is read through them, or that gather it."""
    calls = (BasePruningMethod.__call__, SpectralNorm.__call__, WeightNorm.__call__)
    source = getattr(hook, "__module__", None) or ""
    return type(hook).__call__ in calls or source.startswith("torch.distributed.fsdp.")
