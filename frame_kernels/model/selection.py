"""Finds the layers of a model that a regularizer covers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from frame_kernels.core.geometry import Geometry
from frame_kernels.core.validation import check_form, checked_geometry, is_sharded
from frame_kernels.model.computed import current_weight, sources

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
# Where torch.compile, activation checkpointing and FSDP keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)

Rule = str | type[nn.Module] | Callable[[str, nn.Module], bool]
Selection = Rule | Sequence[Rule]
"""A name pattern, a module type or a predicate of (name, module); or a list of alternatives."""


@dataclass(frozen=True, slots=True)
class Site:
    """One covered weight of a model."""

    name: str
    module: nn.Module
    geometry: Geometry
    attribute: str = "weight"
    third: int | None = None  # of attention's packed query, key and value projections

    @property
    def label(self) -> str:
        return f"layer {self.name or type(self.module).__name__!r}"

    def weight(self) -> Tensor:
        """The weight as the layer would use it now."""
        weight: Tensor | None
        weight = self.module._parameters.get(self.attribute)  # __getattr__ is 10 times slower
        if weight is None:
            weight = current_weight(self.module, self.attribute, self.label)
        return weight if self.third is None else weight.chunk(3)[self.third]

    def sources(self) -> list[Tensor]:
        """The parameters that the weight is, or is computed from."""
        return sources(self.module, self.attribute)


class Survey(NamedTuple):
    sites: list[Site]
    passed_over: dict[str, str]  # the reason, by name


def find_sites(model: nn.Module, layers: Selection = "*", exclude: Selection = ()) -> list[Site]:
    """The selected layers, in order; a tied weight once."""
    return survey(model, layers, exclude).sites


def survey(model: nn.Module, layers: Selection, exclude: Selection) -> Survey:
    """The selected layers, and why each other layer or matrix of `model` is left alone."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
    modules = list(_named_modules(model, ""))
    found = [site for name, module in modules for site in _sites_in(name, module)]
    if not found:
        raise ValueError(
            f"model ({type(model).__name__}) has no Linear, ConvNd or ConvTransposeNd layer; "
            "pass a module that holds one, before scripting or exporting it."
        )
    others = _other_matrices(modules, found)
    check_rule("layers", layers, [site.name for site in found])
    check_rule("exclude", exclude, [*(site.name for site in found), *others])

    excluded = {_identity(site): site.name for site in found if matches(exclude, site)}
    covered: dict[object, Site] = {}
    reasons = {}
    for site in found:
        identity = _identity(site)
        if identity in excluded:
            reasons[site.name] = "excluded"
        elif not matches(layers, site):
            reasons[site.name] = "not selected"
        elif identity in covered:
            reasons[site.name] = f"tied to {covered[identity].name!r}"
        else:
            covered[identity] = _checked(site)
    if not covered:
        raise ValueError(
            f"layers={layers!r} and exclude={exclude!r} leave no layer; "
            f"choose among {_some([site.name for site in found])}."
        )
    return Survey(list(covered.values()), reasons | others)


def matches(selection: Selection, site: Site) -> bool:
    if isinstance(selection, str):
        return fnmatchcase(site.name, selection)
    if isinstance(selection, type):
        return isinstance(site.module, selection)
    if isinstance(selection, Sequence):
        return any(matches(rule, site) for rule in selection)
    return selection(site.name, site.module)


def _named_modules(
    module: nn.Module, name: str, ancestors: tuple[nn.Module, ...] = ()
) -> Iterator[tuple[str, nn.Module]]:
    """Every name of every module, as it would be without wrappers."""
    yield name, module
    for key, child in module._modules.items():
        if child is not None and child is not module and child not in ancestors:
            wrapped = key in _WRAPPED or (key == "module" and isinstance(module, _PARALLEL))
            own = name if wrapped else _join(name, key)
            yield from _named_modules(child, own, (*ancestors, module))


def _sites_in(name: str, module: nn.Module) -> list[Site]:
    if isinstance(module, nn.MultiheadAttention):
        packed = module._qkv_same_embed_dim
        return [
            Site(_join(name, role), module, Geometry(), "in_proj_weight", index)
            if packed
            else Site(_join(name, role), module, Geometry(), f"{role}_weight")
            for index, role in enumerate(["q_proj", "k_proj", "v_proj"])
        ]
    if isinstance(module, (nn.Linear, *_CONVOLUTIONS)) or _is_quantized(module):
        return [Site(name, module, Geometry())]
    if _inherits(module, "Conv1D") and hasattr(module, "nf"):  # GPT-2's: [inputs, outputs]
        return [Site(name, module, Geometry(transposed=True))]
    return []


def _checked(site: Site) -> Site:
    """`site` with its geometry. Only selected layers are checked, so a bad one can be excluded."""
    module = site.module
    if _is_quantized(module):
        raise TypeError(f"{site.label} is quantized; regularize the model before quantizing it.")
    if isinstance(module, _CONVOLUTIONS):
        hollow = torch.empty(1, 1, *module.kernel_size, device="meta")
        settings = (module.stride, module.dilation, module.groups, module.transposed)
        site = replace(site, geometry=checked_geometry(hollow, *settings, "auto", site.label))
    if not any(map(is_sharded, site.sources())):  # reading such a weight may need every rank
        check_form(site.weight(), site.geometry, site.label)
    return site


def _identity(site: Site) -> object:
    """Equal for tied weights."""
    parameter = site.module._parameters.get(site.attribute)
    return (id(site.module), site.attribute) if parameter is None else id(parameter), site.third


def _other_matrices(modules: list[tuple[str, nn.Module]], found: list[Site]) -> dict[str, str]:
    """The parameters of two or more dimensions that are no layer's weight."""
    known = {id(source) for site in found for source in site.sources()}
    return {
        (name if key == "weight" else _join(name, key)): f"unsupported, in {type(module).__name__}"
        for name, module in modules
        if not isinstance(module, ParametrizationList)
        for key, parameter in module.named_parameters(recurse=False)
        if id(parameter) not in known and parameter.ndim >= 2
    }


def check_rule(argument: str, selection: Selection, names: list[str]) -> None:
    if isinstance(selection, str):
        if not any(fnmatchcase(name, selection) for name in names):
            inside = any(fnmatchcase(name, f"{selection}.*") for name in names)
            way_out = f"use '{selection}.*'" if inside else f"choose among {_some(names)}"
            raise ValueError(f"the pattern {selection!r} in {argument} names no layer; {way_out}.")
    elif isinstance(selection, (list, tuple)):
        for rule in selection:
            check_rule(argument, rule, names)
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


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if names[5:] else "")
