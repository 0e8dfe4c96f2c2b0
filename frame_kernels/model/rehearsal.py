"""Runs a model as it would run in eval mode, and leaves it as it was."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

_COPIED_ENTRIES = 1 << 28


@contextlib.contextmanager
def rehearsal(model: nn.Module) -> Iterator[None]:
    """Eval mode with no gradient, on attributes, buffers and frozen parameters of its own.

    In a very large model a parameter shares the real one's memory, unless its module is of a kind
    that writes it: a parametrization may iterate, and an override of ``train`` may merge weights.
    """
    modules = list(model.modules())
    switching = [x for x in modules if x.training and _has_a_switch_of_its_own(x)]
    writers = [*switching, *(x for x in modules if isinstance(x, parametrize.ParametrizationList))]
    if sum(x.numel() for x in model.parameters() if type(x) is nn.Parameter) <= _COPIED_ENTRIES:
        writers = [model]
    written = {id(parameter) for writer in writers for parameter in writer.parameters()}
    stand_ins: dict[int, nn.Parameter] = {}

    def stand_in(real: Tensor | None) -> Any:
        if type(real) is not nn.Parameter:
            return real
        if id(real) not in stand_ins:
            values = real.detach().clone() if id(real) in written else real.detach()
            stand_ins[id(real)] = nn.Parameter(values, requires_grad=False)
        return stand_ins[id(real)]

    modes = [(module, module.training) for module in modules]
    # A lazy module must keep what its first call makes of it, and FSDP2 what it has gathered.
    states = [
        (module, vars(module))
        for module in modules
        if not isinstance(module, LazyModuleMixin) and "_is_fsdp_managed_module" not in vars(module)
    ]
    cache, parametrize._cache = parametrize._cache, {}
    try:
        for module, state in states:
            module.__dict__ = {
                k: x.copy() if type(x) in (list, dict) else x for k, x in state.items()
            }
            module._buffers = {k: x if x is None else x.clone() for k, x in module._buffers.items()}
            module._parameters = {k: stand_in(x) for k, x in module._parameters.items()}
        with torch.no_grad():
            if switching:
                model.eval()
            for module in modules:
                module.training = False
            yield
    finally:
        parametrize._cache = cache
        for module, state in states:
            module.__dict__ = state
        for module, training in modes:
            module.training = training


def _has_a_switch_of_its_own(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train or type(module).eval is not nn.Module.eval
