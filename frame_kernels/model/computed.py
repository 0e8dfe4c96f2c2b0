"""Reads a weight that a module computes, without changing the module.

Parametrizations and hooks run on a stand-in, so ``spectral_norm`` does not iterate, no stale
result of an earlier forward pass is read, and other threads see nothing happen.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

Lookup = Callable[[nn.Module, str, Tensor], Tensor]
"""What stands in for a parameter, given its module and its name there."""


def snapshot(module: nn.Module, lookup: Lookup | None = None) -> nn.Module:
    """A copy of `module` in eval mode, with the same parameters and buffers of its own."""
    copy = object.__new__(type(module))
    state = dict(module.__dict__)
    state["training"] = False
    state["_parameters"] = {
        name: value if value is None or lookup is None else lookup(module, name, value)
        for name, value in module._parameters.items()
    }
    state["_buffers"] = {
        name: None if value is None else value.clone() for name, value in module._buffers.items()
    }
    state["_modules"] = {
        name: None if child is None else snapshot(child, lookup)
        for name, child in module._modules.items()
    }
    copy.__dict__.update(state)
    return copy


def current_weight(module: nn.Module, attribute: str, label: str) -> Any:
    """What ``getattr(module, attribute)`` would be during a forward pass in eval mode."""
    if attribute in module._parameters:
        return module._parameters[attribute]
    if (parametrization := _parametrization(module, attribute)) is not None:
        if torch.compiler.is_dynamo_compiling():
            # Dynamo 2.11 cannot copy a module. It only simulates the writes, which cancel out.
            return call_in_eval_mode(parametrization)
        return snapshot(parametrization)()
    if hooks := _hooks(module, attribute):
        tensors = _Tensors(module)
        for hook in reversed(hooks):  # a later hook can only compute an input of an earlier one
            hook(tensors, ())
        return getattr(tensors, attribute)
    if module._forward_pre_hooks and attribute in module.__dict__:
        raise TypeError(
            f"the weight of {label} is a plain tensor that a forward hook may replace, so it could "
            "be stale; compute it with torch.nn.utils.parametrize, or leave the layer out."
        )
    return getattr(module, attribute, None)


def sources(module: nn.Module, attribute: str) -> list[Tensor]:
    """The parameters that the weight is, or is computed from."""
    if (parametrization := _parametrization(module, attribute)) is not None:
        return list(parametrization.parameters())
    return [
        parameter
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if _belongs(name, attribute)
    ]


class _Tensors:
    """All that PyTorch's hooks read of a module, and somewhere for them to write."""

    training = False

    def __init__(self, module: nn.Module) -> None:
        for name, parameter in module._parameters.items():
            setattr(self, name, parameter)
        # Copies, because the next forward pass may update a buffer that backward still needs.
        for name, buffer in module._buffers.items():
            setattr(self, name, None if buffer is None else buffer.clone())


def call_in_eval_mode(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Not through ``eval()``, whose overrides can merge or freeze weights."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        for part, _ in modes:
            part.training = False
        return module(*args, **kwargs)
    finally:
        for part, training in modes:
            part.training = training


def _parametrization(module: Any, attribute: str) -> nn.Module | None:
    return module.parametrizations[attribute] if is_parametrized(module, attribute) else None


def _hooks(module: nn.Module, attribute: str) -> list[Callable[..., None]]:
    hooks: list[Callable[..., None]] = []
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, (BasePruningMethod, SpectralNorm, WeightNorm)):
            name = hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name
            if _belongs(name, attribute):
                hooks.append(hook)
    return hooks


def _belongs(name: str, attribute: str) -> bool:
    """PyTorch's hooks name their tensors ``weight_orig``, ``weight_g``, ``weight_v_orig``..."""
    return name == attribute or name.startswith(attribute + "_")
