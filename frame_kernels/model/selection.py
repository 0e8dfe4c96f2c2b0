"""Finds the layers of a model that a regularizer covers, and the bounds given for each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from frame_kernels.core.geometry import Geometry
from frame_kernels.core.job import Bounds
from frame_kernels.core.modules import CONVOLUTIONS, PARALLEL, PARALLEL_WRAPPED, WRAPPED
from frame_kernels.core.validation import (
    check_kind,
    checked_bounds,
    checked_geometry,
    few,
    is_sharded,
)
from frame_kernels.model.layer import Layer

GivenBounds = tuple[float, float] | Mapping[Any, tuple[float, float] | None] | None
Rule = str | type[nn.Module] | Callable[[str, nn.Module], bool]
Selection = Rule | Sequence[Rule]
"""A name pattern, a module type or a predicate of (name, module); or a list of alternatives."""


def find_layers(model: nn.Module, layers: Selection = "*", exclude: Selection = ()) -> list[Layer]:
    """The selected layers, in order; a tied weight once."""
    return survey(model, layers, exclude)[0]


def survey(
    model: nn.Module, layers: Selection, exclude: Selection
) -> tuple[list[Layer], dict[str, str]]:
    """The selected layers, and why each other layer or matrix of `model` is left alone."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
    modules = list(_named_modules(model, ""))
    found = [layer for name, module in modules for layer in _layers_in(name, module)]
    if not found:
        raise ValueError(
            f"model ({type(model).__name__}) has no Linear, ConvNd or ConvTransposeNd layer; "
            "pass a module that holds one, before scripting or exporting it."
        )
    others = _other_matrices(modules, found)
    _check_rule("layers", layers, [layer.name for layer in found])
    _check_rule("exclude", exclude, [*(layer.name for layer in found), *others])

    excluded = {_identity(layer): layer.name for layer in found if _matches(exclude, layer)}
    covered: dict[object, Layer] = {}
    reasons = {}
    for layer in found:
        identity = _identity(layer)
        if identity in excluded:
            reasons[layer.name] = "excluded"
        elif not _matches(layers, layer):
            reasons[layer.name] = "not selected"
        elif identity in covered:
            reasons[layer.name] = f"tied to {covered[identity].name!r}"
        else:
            covered[identity] = _checked(layer)
    if not covered:
        raise ValueError(
            f"layers={layers!r} and exclude={exclude!r} leave no layer; "
            f"choose among {few([layer.name for layer in found], 5)}."
        )
    return list(covered.values()), reasons | others


def given_bounds(layers: Sequence[Layer], bounds: GivenBounds) -> Mapping[int, Bounds | None]:
    """By the layer's index, for the layers that `bounds` names."""
    if bounds is None:
        return {}
    if not isinstance(bounds, Mapping):
        return dict.fromkeys(range(len(layers)), checked_bounds(bounds))
    chosen: dict[int, Bounds | None] = {}
    for rule, pair in bounds.items():
        _check_rule("bounds", rule, [layer.name for layer in layers])
        checked = None if pair is None else checked_bounds(pair, f"bounds[{rule!r}]")
        taken = [i for i, layer in enumerate(layers) if i not in chosen and _matches(rule, layer)]
        if not taken and rule != "*":
            raise ValueError(
                f"bounds[{rule!r}] applies to no layer; a layer takes its first match, "
                "so put narrower rules first."
            )
        chosen |= dict.fromkeys(taken, checked)
    return chosen


def _matches(selection: Selection, layer: Layer) -> bool:
    if isinstance(selection, str):
        return fnmatchcase(layer.name, selection)
    if isinstance(selection, type):
        return isinstance(layer.module, selection)
    if isinstance(selection, Sequence):
        return any(_matches(rule, layer) for rule in selection)
    return selection(layer.name, layer.module)


def _named_modules(
    module: nn.Module, name: str, ancestors: tuple[nn.Module, ...] = ()
) -> Iterator[tuple[str, nn.Module]]:
    """Every name of every module, as it would be without wrappers."""
    yield name, module
    for key, child in module._modules.items():
        if child is not None and child is not module and child not in ancestors:
            wrapped = key in WRAPPED or (key == PARALLEL_WRAPPED and isinstance(module, PARALLEL))
            own = name if wrapped else _join(name, key)
            yield from _named_modules(child, own, (*ancestors, module))


def _layers_in(name: str, module: nn.Module) -> list[Layer]:
    if isinstance(module, nn.MultiheadAttention):
        packed = module.kdim == module.vdim == module.embed_dim
        return [
            Layer(_join(name, role), module, Geometry(), "in_proj_weight", index)
            if packed
            else Layer(_join(name, role), module, Geometry(), f"{role}_weight")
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
    if isinstance(module, CONVOLUTIONS):
        hollow = torch.empty(1, 1, *module.kernel_size, device="meta")
        settings = (module.stride, module.dilation, module.groups, module.transposed)
        layer = replace(layer, geometry=checked_geometry(hollow, *settings, "auto", layer.label))
    if not any(map(is_sharded, layer.sources())):  # reading such a weight may need every rank
        check_kind(layer.weight(), layer.geometry, layer.label)
    return layer


def _identity(layer: Layer) -> object:
    """Equal for tied weights."""
    parameter = layer.parameter()
    return (id(layer.module), layer.attribute) if parameter is None else id(parameter), layer.third


def _other_matrices(modules: list[tuple[str, nn.Module]], found: list[Layer]) -> dict[str, str]:
    """The parameters of two or more dimensions that are no layer's weight."""
    known = {id(source) for layer in found for source in layer.sources()}
    return {
        (name if key == "weight" else _join(name, key)): f"unsupported, in {type(module).__name__}"
        for name, module in modules
        if not isinstance(module, ParametrizationList)
        for key, parameter in module.named_parameters(recurse=False)
        if id(parameter) not in known and parameter.ndim >= 2
    }


def _check_rule(argument: str, selection: Selection, names: list[str]) -> None:
    if isinstance(selection, str):
        if not any(fnmatchcase(name, selection) for name in names):
            inside = any(fnmatchcase(name, f"{selection}.*") for name in names)
            way_out = f"use '{selection}.*'" if inside else f"choose among {few(names, 5)}"
            raise ValueError(f"the pattern {selection!r} in {argument} names no layer; {way_out}.")
    elif isinstance(selection, (list, tuple)):
        for rule in selection:
            _check_rule(argument, rule, names)
    elif isinstance(selection, nn.Module) or not callable(selection):
        raise TypeError(
            f"{argument} must be a name pattern, a module type, a predicate of (name, module) "
            f"or a list of those, not an instance of {type(selection).__name__}."
        )


def _is_quantized(module: nn.Module) -> bool:
    return _inherits(module, "WeightedQuantizedModule")


def _inherits(module: nn.Module, name: str) -> bool:
    """By name, for classes of packages that are optional or deprecated."""
    return any(base.__name__ == name for base in type(module).__mro__)


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
