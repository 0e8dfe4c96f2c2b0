"""The layers whose weights are to be written, and the way to write them."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from frame_kernels.core.validation import check_weight, few, is_list, is_sharded
from frame_kernels.model.layer import Layer
from frame_kernels.model.selection import Selection, cover
from frame_kernels.model.watch import Watch


class Targets:
    """The selected layers. One that is frozen or tied to an embedding is spared, unless a pattern
    names it.
    """

    def __init__(self, model: nn.Module, layers: Selection, exclude: Selection) -> None:
        self._model = model
        self.layers, _, watch = cover(model, layers, exclude)
        raw = [replace(layer, third=None, standardises=False) for layer in self.layers]
        self._watch = Watch(raw, watch.links, watch.ties)
        self._named = [x.module is model or _names(layers, x.name) for x in self.layers]
        tables = [x for x in model.modules() if isinstance(x, (nn.Embedding, nn.EmbeddingBag))]
        embedded = {id(parameter) for table in tables for parameter in table.parameters()}
        self._tied = [any(id(source) in embedded for source in x.sources()) for x in self.layers]
        if len(self.spared()) == len(self.layers):
            raise ValueError(
                "every selected layer is frozen or tied to an embedding; to change such a layer, "
                f"name it in layers, as one of {few([layer.name for layer in self.layers], 3)}."
            )

    def spared(self) -> dict[int, str]:
        """By index, why each such layer is left alone now."""
        reasons = {}
        for index, layer in enumerate(self.layers):
            if self._named[index]:
                continue
            if self._tied[index]:
                reasons[index] = "tied to an embedding"
            elif not any(source.requires_grad for source in layer.sources()):
                reasons[index] = "frozen"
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
