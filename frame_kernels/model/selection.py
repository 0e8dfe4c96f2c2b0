"""Finds the layers of a model that a regularizer covers, and the bounds given for each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from frame_kernels.core.geometry import Geometry
from frame_kernels.core.job import Bounds
from frame_kernels.core.modules import CONVOLUTIONS
from frame_kernels.core.validation import check_kind, checked_bounds, few, is_sharded
from frame_kernels.model.adapters import BASE, check_mergeable, is_adapter
from frame_kernels.model.layer import Layer
from frame_kernels.model.rules import Matcher
from frame_kernels.model.rules import Selection as Selection
from frame_kernels.model.standardised import standardises
from frame_kernels.model.tree import Place, join, places_in
from frame_kernels.model.watch import Watch

GivenBounds = tuple[float, float] | Mapping[Any, tuple[float, float] | None] | None

_APART = "adapted: its base layer and factors count apart, unless merge_adapters=True"


class Coverage(NamedTuple):
    layers: list[Layer]  # in order; a tied weight once
    passed_over: dict[str, str]  # why each other layer or matrix is left alone
    watch: Watch


def find_layers(model: nn.Module, layers: Selection = "*", exclude: Selection = ()) -> list[Layer]:
    """The selected layers, in order; a tied weight once."""
    return cover(model, layers, exclude).layers


def survey(
    model: nn.Module, layers: Selection, exclude: Selection
) -> tuple[list[Layer], dict[str, str]]:
    """The selected layers, and why each other layer or matrix of `model` is left alone."""
    return cover(model, layers, exclude)[:2]


def cover(
    model: nn.Module, layers: Selection, exclude: Selection, merge_adapters: bool = False
) -> Coverage:
    """`survey`, with a watch that tells when the model no longer has those layers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
    places = list(places_in(model))
    found, homes, apart = _candidates(places, merge_adapters)
    if not found:
        raise ValueError(
            f"model ({type(model).__name__}) has no Linear, ConvNd or ConvTransposeNd layer; "
            "pass a module that holds one, before scripting or exporting it."
        )
    others = _other_matrices(places, found)
    selected = Matcher(found).select(layers, "layers")
    excluded = {_identity(found[i]) for i in Matcher(found, others).select(exclude, "exclude")}

    covered: dict[object, Layer] = {}
    reasons, links, ties = {}, [], []
    for index, layer in enumerate(found):
        identity = _identity(layer)
        if identity in excluded:
            reasons[layer.name] = "excluded"
        elif index not in selected:
            reasons[layer.name] = "not selected"
        else:
            links += [(*link, layer.label) for link in homes[index].links()]
            if identity in covered:
                reasons[layer.name] = f"tied to {covered[identity].name!r}"
                ties.append((covered[identity], layer))
            else:
                covered[identity] = _checked(layer)
    if not covered:
        raise ValueError(
            f"layers={layers!r} and exclude={exclude!r} leave no layer; "
            f"choose among {few([layer.name for layer in found], 5)}."
        )
    chosen = list(covered.values())
    return Coverage(chosen, reasons | apart | others, Watch(chosen, links, ties))


def given_bounds(layers: Sequence[Layer], bounds: GivenBounds) -> Mapping[int, Bounds | None]:
    """By the layer's index, for the layers that `bounds` names."""
    if bounds is None:
        return {}
    if not isinstance(bounds, Mapping):
        return dict.fromkeys(range(len(layers)), checked_bounds(bounds))
    chosen: dict[int, Bounds | None] = {}
    matcher = Matcher(layers)
    for rule, pair in bounds.items():
        taken = sorted(index for index in matcher.select(rule, "bounds") if index not in chosen)
        checked = None if pair is None else checked_bounds(pair, f"bounds[{rule!r}]")
        if not taken and rule != "*":
            raise ValueError(
                f"bounds[{rule!r}] applies to no layer; a layer takes its first match, "
                "so put narrower rules first."
            )
        chosen |= dict.fromkeys(taken, checked)
    return chosen


def _candidates(
    places: list[Place], merge_adapters: bool
) -> tuple[list[Layer], list[Place], dict[str, str]]:
    """Every layer, the place of its module, and the adapted layers that are covered in parts.

    An adapter with no layers of its own is always merged, or nothing that trains would be covered.
    """
    found, homes, apart = [], [], {}
    merged: dict[nn.Module, str] = {}
    containers = {place.module for place in places if not _layers_in("", place.module)}
    for place in places:
        name, module = place.name, place.module
        if is_adapter(module) and _layers_in("", module.get_base_layer()):  # type: ignore[operator]
            factors = [child for key, child in module.named_children() if key != BASE]
            parts = (part for factor in factors for part in factor.modules())
            if merge_adapters or containers.issuperset(parts):
                merged[module] = name
            else:
                apart[name] = _APART
        if any(parent in merged and key != BASE for parent, key in place.path):
            continue  # a factor
        around = takewhile(merged.__contains__, [parent for parent, _ in reversed(place.path)])
        *_, adapter = None, *around
        within = tuple(type(parent) for parent, _ in place.path if parent in containers)
        for layer in _layers_in(name if adapter is None else merged[adapter], module):
            found.append(replace(layer, adapter=adapter, within=within))
            homes.append(place)
    return found, homes, apart


def _layers_in(name: str, module: nn.Module) -> list[Layer]:
    if isinstance(module, nn.MultiheadAttention):
        packed = module.kdim == module.vdim == module.embed_dim
        return [
            Layer(join(name, role), module, Geometry(), "in_proj_weight", index)
            if packed
            else Layer(join(name, role), module, Geometry(), f"{role}_weight")
            for index, role in enumerate(["q_proj", "k_proj", "v_proj"])
        ]
    if isinstance(module, (nn.Linear, *CONVOLUTIONS)) or _is_quantized(module):
        return [Layer(name, module, Geometry())]
    if _inherits(module, "Conv1D") and hasattr(module, "nf"):  # GPT-2's: [inputs, outputs]
        return [Layer(name, module, Geometry(transposed=True))]
    return []


def _checked(layer: Layer) -> Layer:
    """`layer` with its geometry. Only selected layers are checked, so a bad one can be excluded."""
    module = layer.module
    if _is_quantized(module):
        raise TypeError(f"{layer.label} is quantized; regularize the model before quantizing it.")
    if layer.adapter is not None:
        check_mergeable(layer.adapter, layer.label)
    layer = replace(layer, geometry=layer.current_geometry(), standardises=standardises(module))
    if not any(map(is_sharded, layer.sources())):  # reading such a weight may need every rank
        with torch.no_grad():
            check_kind(layer.weight(), layer.geometry, layer.label)
    return layer


def _identity(layer: Layer) -> object:
    """Equal for tied weights."""
    parameter = layer.parameter()
    place = (id(layer.outermost), layer.attribute)
    return place if parameter is None else id(parameter), layer.third


def _other_matrices(places: list[Place], found: list[Layer]) -> dict[str, str]:
    """The parameters of two or more dimensions that are no layer's weight."""
    known = {id(source) for layer in found for source in layer.sources()}
    return {
        (name if key == "weight" else join(name, key)): f"unsupported, in {type(module).__name__}"
        for name, module, _ in places
        if not isinstance(module, ParametrizationList)
        for key, parameter in module.named_parameters(recurse=False)
        if id(parameter) not in known and parameter.ndim >= 2
    }


def _is_quantized(module: nn.Module) -> bool:
    return _inherits(module, "WeightedQuantizedModule")


def _inherits(module: nn.Module, name: str) -> bool:
    """By name, for classes of packages that are optional or deprecated."""
    return any(base.__name__ == name for base in type(module).__mro__)
