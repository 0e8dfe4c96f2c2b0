"""Which of the selected layers may be written."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from frame_kernels.core.validation import few
from frame_kernels.model.layer import Layer
from frame_kernels.model.selection import Selection, find_layers


def targets_of(
    model: nn.Module, layers: Selection, exclude: Selection
) -> tuple[list[Layer], dict[int, str]]:
    """The selected layers and, by index, why some are left alone although no pattern names them."""
    covered = find_layers(model, layers, exclude)
    tables = (nn.Embedding, nn.EmbeddingBag)
    embedded = {id(p) for x in model.modules() if isinstance(x, tables) for p in x.parameters()}
    spared = {}
    for index, layer in enumerate(covered):
        sources = layer.sources()
        if layer.module is model or _names(layers, layer.name):
            continue
        if any(id(source) in embedded for source in sources):
            spared[index] = "tied to an embedding"
        elif not any(source.requires_grad for source in sources):
            spared[index] = "frozen"
    if len(spared) == len(covered):
        raise ValueError(
            "every selected layer is frozen or tied to an embedding; to change such a layer, name "
            f"it in layers, as one of {few([layer.name for layer in covered], 3)}."
        )
    return covered, spared


def _names(selection: Selection, name: str) -> bool:
    if isinstance(selection, str):
        return selection != "*" and fnmatchcase(name, selection)
    return isinstance(selection, Sequence) and any(_names(rule, name) for rule in selection)
