"""Runs a module's own code without changing the module.

The code runs on a stand-in, so a power iteration does not advance, nothing is cached, and other
threads see nothing happen.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

Lookup = Callable[[nn.Module, str, Tensor], Tensor]
"""What stands in for a parameter, given its module and its name there."""

_DYNAMO_LISTS_ATTRIBUTES = torch.__version__ >= "2.14"
_DROPOUTS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)


def snapshot(module: nn.Module, lookup: Lookup | None = None) -> nn.Module:
    """A copy of `module` in eval mode, with the same parameters and buffers of its own."""
    copy = object.__new__(type(module))
    state = dict(module.__dict__)
    state.pop("_compiled_call_impl", None)  # which would call the original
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


def isolated(
    read: Callable[[nn.Module], Any],
    module: nn.Module,
    copy: Callable[[Tensor], Tensor],
    training: bool,
) -> Any:
    """``read(module)`` in one mode, with no dropout, on a `copy` of each parameter.

    Parameters are copied because some packages keep a power iteration's vectors in them.
    """
    if torch.compiler.is_dynamo_compiling():
        # Dynamo 2.11 cannot copy a module. It only simulates the writes, which cancel out.
        return _meanwhile(lambda: read(module), module, training, _parts(module), copy)
    stand_in = snapshot(module, lambda _, __, parameter: copy(parameter))
    for part in stand_in.modules():
        state = vars(part)
        state |= {name: x.clone() for name, x in state.items() if isinstance(x, Tensor)}
        state["training"] = _trains(part, training)
    return _past_the_cache(lambda: read(stand_in))


def _meanwhile(
    call: Callable[[], Any],
    module: nn.Module,
    training: bool,
    guarded: Collection[nn.Module],
    copy: Callable[[Tensor], Tensor],
) -> Any:
    """``call()``, while `module` is in one mode and its `guarded` parts hold copies of tensors."""
    modes = [(part, part.training) for part in _parts(module)]
    tables: list[Any] = [table for part in guarded for table in (part._parameters, part._buffers)]
    held = [(table, name, x) for table in tables for name, x in table.items() if x is not None]
    can_list = _DYNAMO_LISTS_ATTRIBUTES or not torch.compiler.is_dynamo_compiling()
    plain = [
        (part, name, x)
        for part in (guarded if can_list else [])
        for name, x in part.__dict__.items()
        if isinstance(x, Tensor) or (x is None and training)  # where a cache may go
    ]
    try:
        for part, name, x in plain:
            setattr(part, name, None if x is None else copy(x))
        for part, _ in modes:
            part.training = _trains(part, training)
        for table, name, tensor in held:
            table[name] = copy(tensor)
        return _past_the_cache(call)
    finally:
        for part, mode in modes:
            part.training = mode
        for table, name, tensor in held:
            table[name] = tensor
        for part, name, x in plain:
            setattr(part, name, x)


def _parts(module: nn.Module, above: tuple[nn.Module, ...] = ()) -> list[nn.Module]:
    """``modules()``, which Dynamo refuses for a module that it has seen being written to."""
    above = (*above, module)
    children = [x for x in module._modules.values() if x is not None]
    return [module] + [
        part for x in children if all(x is not y for y in above) for part in _parts(x, above)
    ]


def _past_the_cache(call: Callable[[], Any]) -> Any:
    """Inside ``parametrize.cached``, a copy would share the entries of the module itself."""
    if not parametrize._cache_enabled:
        return call()
    held, parametrize._cache = parametrize._cache, {}
    try:
        return call()
    finally:
        parametrize._cache = held


def _trains(part: nn.Module, training: bool) -> bool:
    return training and not isinstance(part, _DROPOUTS)
