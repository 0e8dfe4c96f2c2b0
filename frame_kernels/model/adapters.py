"""The weight that a layer and its peft adapters apply together. It does not import peft."""

from typing import Any

import torch
from torch import Tensor, nn

from frame_kernels.core.plan import result_dtype
from frame_kernels.model.reading import current_weight

BASE = "base_layer"

_LORA = [f"peft.tuners.lora.layer.{name}" for name in ("Linear", "Conv1d", "Conv2d", "Conv3d")]
_ADALORA = "peft.tuners.adalora.layer.SVDLinear"
_DORA = ("DoraLinearVariant", "DoraConv1dVariant", "DoraConv2dVariant", "DoraConv3dVariant")


def is_adapter(module: nn.Module) -> bool:
    return BASE in module._modules and bool(kind_of(module))


def kind_of(module: nn.Module) -> str:
    """The full name of its class in peft, if it has one. FSDP2 and users make subclasses."""
    names = (f"{base.__module__}.{base.__name__}" for base in type(module).__mro__)
    return next((name for name in names if name.startswith("peft.")), "")


def check_mergeable(adapter: nn.Module, label: str) -> None:
    base, kind = adapter._modules[BASE], kind_of(adapter)
    assert base is not None
    if kind not in (*_LORA, _ADALORA):
        raise _refusal(label, f"is a {kind}")
    if is_adapter(base):
        raise _refusal(label, "wraps another")
    if getattr(base, "groups", 1) != 1:
        raise _refusal(label, "mixes the groups of the convolution")


def merged_weight(adapter: Any, base: Tensor, label: str) -> Tensor:
    """With the active adapters and no dropout, in at least float32, so a small update counts."""
    if adapter.merged and adapter.disable_adapters:
        raise _refusal(label, "is disabled, but still merged into the base layer")
    if adapter.merged or adapter.disable_adapters:
        return base
    turned = getattr(adapter, "fan_in_fan_out", False)
    weight = start = (base.T if turned else base).flatten(1).to(result_dtype(base.dtype))
    for name in adapter.active_adapters:
        if name not in adapter.lora_A:
            continue
        update = _update(adapter, name, start.dtype, label)
        weight = weight + update
        if name in adapter.lora_variant:
            variant = type(adapter.lora_variant[name]).__name__
            if variant not in _DORA:
                raise _refusal(label, f"is a {variant}")
            magnitude = adapter.lora_magnitude_vector[name].weight.reshape(-1, 1)
            weight = weight * (magnitude / (start + update).norm(dim=1, keepdim=True))
    return weight.T if turned else weight.reshape(base.shape)


def _update(adapter: Any, name: str, dtype: torch.dtype, label: str) -> Tensor:
    down, up, scale = adapter.lora_A[name], adapter.lora_B[name], adapter.scaling[name]
    if isinstance(down, Tensor):  # AdaLoRA
        down, scale = down * adapter.lora_E[name], scale / (adapter.ranknum[name] + 1e-5)
    else:
        down, up = current_weight(down, "weight", label), current_weight(up, "weight", label)
    update: Tensor = (scale * up.flatten(1).to(dtype)) @ down.flatten(1).to(dtype)
    return update


def _refusal(label: str, why: str) -> TypeError:
    return TypeError(
        f"the adapter of {label} {why}, so the weight that they apply together cannot be read; "
        "exclude the layer."
    )
