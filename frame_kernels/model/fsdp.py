"""Reads the weights of layers that FSDP2 manages.

What such a layer holds depends on the moment: a shard, or a gathered copy that may be rounded
and whose gradient FSDP2 collects only at certain points. The shard that the optimizer updates is
right at all times, so that is what is read.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from frame_kernels.core.shards import Gather, Scatter
from frame_kernels.core.validation import is_sharded
from frame_kernels.model.adapters import BASE
from frame_kernels.model.computed import Lookup, snapshot
from frame_kernels.model.layer import Layer


@torch.compiler.disable  # type: ignore[untyped-decorator]
def weights_of(layers: Sequence[Layer]) -> list[Tensor]:
    shards = _shards()

    def lookup(module: nn.Module, name: str, parameter: Tensor) -> Tensor:
        return shards.get((module, name), parameter)

    return [_weight(layer, lookup) for layer in layers]


def _weight(layer: Layer, lookup: Lookup) -> Tensor:
    parameter = layer.module._parameters.get(layer.attribute)
    if parameter is not None and layer.is_plain:
        return lookup(layer.module, layer.attribute, parameter)
    # A computed weight is made whole, sharded at once, and made again in backward.
    layer = _stand_in(layer, lookup)
    sharded: list[Any] = [source for source in layer.sources() if is_sharded(source)]
    if not sharded:
        return layer.weight()
    like = sharded[0]
    layout = like.device_mesh, [p if p.is_replicate() else Shard(0) for p in like.placements]

    def gather(module: nn.Module, name: str, parameter: Tensor) -> Any:
        return Gather.apply(parameter) if any(parameter is s for s in sharded) else parameter

    def compute() -> Any:
        whole = _stand_in(layer, gather).weight()
        return Scatter.apply(whole, layout)

    weight: Tensor = checkpoint(compute, use_reentrant=False, preserve_rng_state=False)
    return weight


def _stand_in(layer: Layer, lookup: Lookup) -> Layer:
    copy = snapshot(layer.outermost, lookup)
    module = copy if layer.adapter is None else copy.get_submodule(BASE)
    module.training = layer.module.training
    return replace(layer, module=module, adapter=None if layer.adapter is None else copy)


def _shards() -> dict[tuple[nn.Module, str], Tensor]:
    """Every sharded parameter, by its module and its name there. FSDP2 has no public way."""
    shards = {}
    for owner in list(_module_state_mapping):
        if not isinstance(owner, FSDPModule):
            continue
        state: Any = owner._get_fsdp_state()
        several = hasattr(state, "_fsdp_param_groups")  # not in torch 2.11
        for group in state._fsdp_param_groups if several else [state._fsdp_param_group]:
            for parameter in group.fsdp_params if group else []:
                info = parameter._module_info
                held = info.module._parameters[info.param_name]
                # Until the first forward pass, FSDP2 has not seen a shard that was reassigned.
                shard = held if group.is_sharded else parameter.sharded_param
                modules = [info.module, *info.shared_modules]
                for place in zip(modules, [info.param_name, *info.shared_param_names], strict=True):
                    shards[place] = shard
    return shards
