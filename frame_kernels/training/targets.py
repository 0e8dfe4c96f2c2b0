"""The layers whose weights are to be written, and the way to write them."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from frame_kernels.core.validation import check_weight, few, is_list, is_sharded
from frame_kernels.model.adapters import is_adapter
from frame_kernels.model.layer import Layer
from frame_kernels.model.selection import GivenBounds, Selection, cover, given_bounds
from frame_kernels.model.watch import Watch

FROZEN = "frozen"


class Targets:
    """The selected layers, and the bounds given for each.

    One that is frozen, tied to an embedding or part of an adapter is spared, unless a pattern in
    `layers` or `bounds` names it.
    """

    def __init__(
        self, model: nn.Module, bounds: GivenBounds, layers: Selection, exclude: Selection
    ) -> None:
        self._model = model
        self.layers, _, watch = cover(model, layers, exclude)
        self.bounds = {i: x for i, x in sorted(given_bounds(self.layers, bounds).items()) if x}
        raw = [replace(layer, third=None, standardises=False) for layer in self.layers]
        self._watch = Watch(raw, watch.links, watch.ties)
        keys = set(bounds) if isinstance(bounds, Mapping) else set()
        self.named = [
            x.module is model or x.name in keys or _names(layers, x.name) for x in self.layers
        ]
        self._shared = {
            id(parameter): "part of an adapted layer"
            if is_adapter(part)
            else "tied to an embedding"
            for part in model.modules()
            if isinstance(part, (nn.Embedding, nn.EmbeddingBag)) or is_adapter(part)
            for parameter in part.parameters()
        }
        if len(spared := self.spared()) == len(self.layers):
            raise ValueError(
                f"every selected layer is {' or '.join(sorted(set(spared.values())))}; to change "
                f"such a layer, name it in layers: {few([x.name for x in self.layers], 3)}."
            )

    def spared(self) -> dict[int, str]:
        """By index, why each such layer is left alone now."""
        reasons = {}
        for index, layer in enumerate(self.layers):
            if self.named[index]:
                continue
            sources = layer.sources()
            if shared := [self._shared[id(x)] for x in sources if id(x) in self._shared]:
                reasons[index] = shared[0]
            elif not any(source.requires_grad for source in sources):
                reasons[index] = FROZEN
        return reasons

    def stored(self) -> list[Tensor]:
        """Each layer's parameter, or under FSDP2 this rank's shard of it."""
        stored = self._watch.weights()
        if any(map(is_sharded, stored)):
            from torch.distributed.fsdp import FSDPModule

            # After a forward pass with no backward, a gathered copy would outlive what is written.
            for module in self._model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()
        return stored


def check_writable(layer: Layer, stored: Tensor) -> None:
    """Raises unless what is written to `stored` stays in the layer."""
    check_weight(stored, layer.geometry, layer.label)
    plain = type(stored) is nn.Parameter or is_sharded(stored)
    if layer.parameter() is None or not plain:
        raise ValueError(
            f"{layer.label} has a computed weight, so whatever is written to it would be lost; "
            "remove its parametrization, pruning or norm, or exclude it."
        )
    if any(
        step == 0 and size > 1 for step, size in zip(stored.stride(), stored.shape, strict=True)
    ):
        raise ValueError(f"{layer.label} has an expanded weight; give it a contiguous one.")


def own_part(layer: Layer, whole: Tensor) -> Tensor:
    return whole if layer.third is None else whole.chunk(3)[layer.third]


@contextlib.contextmanager
def opened(layer: Layer, stored: Any) -> Iterator[Tensor]:
    """The layer's whole weight, to be written in place with no gradient. Every rank must come."""
    if not is_sharded(stored):
        yield own_part(layer, stored)
        return
    from frame_kernels.core.shards import Scatter

    whole = layer.whole(stored)
    yield own_part(layer, whole)
    stored.copy_(Scatter.apply(whole, (stored.device_mesh, stored.placements)))


def _names(selection: Any, name: str) -> bool:
    if isinstance(selection, str):
        return selection != "*" and fnmatchcase(name, selection)
    return is_list(selection) and any(_names(rule, name) for rule in selection)
