"""Reads a module's weight afresh, however it is computed, or says why that cannot be done."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from frame_kernels.core.torch_internals import is_transforming
from frame_kernels.model.computed import isolated
from frame_kernels.model.hooks import belongs, hooked_weight, hooks_of

Read = Callable[[nn.Module], Any]


def current_weight(module: nn.Module, attribute: str, label: str) -> Any:
    """What ``getattr(module, attribute)`` would be during a forward pass in eval mode.

    Where eval mode gives a cache, or vectors that were never iterated, it is what training would
    compute instead; unless the module is in eval mode and grad mode is off, as in inference.
    """
    if attribute in module._parameters:
        return module._parameters[attribute]
    for_training = module.training or torch.is_grad_enabled()
    if (steps := _parametrization(module, attribute)) is not None:
        originals: list[Tensor] = [x for x in steps._parameters.values() if x is not None]
        return _fresh(lambda steps: steps(), steps, originals, for_training, label)
    if hooks := hooks_of(module, attribute):
        return hooked_weight(module, attribute, hooks, for_training)
    if _is_property(module, attribute):
        originals = sources(module, attribute)
        return _fresh(lambda m: getattr(m, attribute), module, originals, for_training, label)
    buffer = module._buffers.get(attribute)
    if buffer is None or buffer.requires_grad:
        raise TypeError(
            f"the weight of {label} is no parameter, but a tensor that a hook or a wrapper "
            "assigns, so it could be stale; compute it with torch.nn.utils.parametrize, or "
            "exclude the layer."
        )
    return buffer


def sources(module: nn.Module, attribute: str) -> list[Tensor]:
    """The parameters that the weight is, or is computed from."""
    if (own := module._parameters.get(attribute)) is not None:
        return [own]
    if (steps := _parametrization(module, attribute)) is not None:
        return list(steps.parameters())
    if _is_property(module, attribute):
        return all_but_biases(module)
    return [
        parameter
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if belongs(name, attribute)
    ]


def all_but_biases(module: nn.Module) -> list[Tensor]:
    return [
        parameter
        for name, parameter in module.named_parameters()
        if not any(belongs(part, "bias") for part in name.split("."))
    ]


def _parametrization(module: Any, attribute: str) -> nn.Module | None:
    return module.parametrizations[attribute] if is_parametrized(module, attribute) else None


def _is_property(module: nn.Module, attribute: str) -> bool:
    return hasattr(type(module), attribute)


def _fresh(
    read: Read, module: nn.Module, originals: list[Tensor], for_training: bool, label: str
) -> Any:
    """The weight of eval mode if it is made from the `originals`; otherwise that is a cache."""
    if not (for_training and originals):
        return isolated(read, module, torch.clone, training=False)
    cached, is_made = _traced(read, module, originals, training=False)
    if is_made:
        return cached
    device = originals[0].device
    gpus = [device] if device.type == "cuda" else []
    with nullcontext() if torch.compiler.is_compiling() else torch.random.fork_rng(gpus):
        weight, is_made = _traced(read, module, originals, training=True)
    if is_made:
        return weight
    trains = torch.is_grad_enabled() and any(original.requires_grad for original in originals)
    if trains and not cached.requires_grad:  # which it does if it mirrors another layer's
        raise TypeError(
            f"the weight of {label} is cut off from its parameters, so it could be stale and they "
            "would get no gradient; turn its cache off, or exclude the layer."
        )
    return cached


def _traced(
    read: Read, module: nn.Module, originals: list[Tensor], training: bool
) -> tuple[Any, bool]:
    """The weight in one mode, and whether autograd sees it being made from the `originals`."""
    frozen = not any(original.requires_grad for original in originals)

    def is_original(tensor: Tensor) -> bool:
        return any(tensor is original for original in originals)

    if torch.compiler.is_compiling() or is_transforming():
        # No graph can be walked here. A compiler drops the second evaluation, which is not used.
        weight = isolated(read, module, torch.clone, training)
        if frozen:
            return weight, True
        with torch.enable_grad():
            probe = isolated(
                read, module, lambda x: (x if is_original(x) else x.detach()).clone(), training
            )
        return weight, probe.requires_grad

    nodes = set()

    def copy(parameter: Tensor) -> Tensor:
        own = parameter.clone()
        if is_original(parameter):
            if frozen and own.is_floating_point():
                own = own.requires_grad_().clone()
            nodes.add(own.grad_fn)
        return own

    with torch.inference_mode(False), torch.enable_grad():
        weight = isolated(read, module, copy, training)
    if not isinstance(weight, Tensor):
        return weight, True  # which the caller refuses
    is_made = _reaches(weight, nodes)
    if not torch.is_grad_enabled():
        return weight.detach(), is_made
    return isolated(read, module, torch.clone, training) if frozen else weight, is_made


def _reaches(tensor: Tensor, nodes: set[Any]) -> bool:
    pending: list[Any] = [tensor.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            if node in nodes:
                return True
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return False
