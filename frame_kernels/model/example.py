"""What a forward pass on an example input shows of a model."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from frame_kernels.core.modules import CONVOLUTIONS


class Call(NamedTuple):
    """The spatial sizes of one call of a convolution."""

    input: tuple[int, ...]
    output: tuple[int, ...]


def arguments_of(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """An example is a dict of keyword arguments, a tuple of arguments, or one argument."""
    if isinstance(example, Mapping):
        return (), dict(example)
    return example if isinstance(example, tuple) else (example,), {}


@contextlib.contextmanager
def rehearsal(model: nn.Module) -> Iterator[None]:
    """Eval mode with no gradient. Afterwards attributes and buffers are as they were.

    Not through ``eval()``, whose overrides can merge or freeze weights.
    """
    modes = [(module, module.training) for module in model.modules()]
    # A lazy module must keep what its first call makes of it.
    states = [(x, dict(vars(x))) for x, _ in modes if not isinstance(x, LazyModuleMixin)]
    try:
        for module, _ in modes:
            module.training = False
        for module, _ in states:
            module._buffers = {k: x if x is None else x.clone() for k, x in module._buffers.items()}
        with torch.no_grad():
            yield
    finally:
        for module, state in states:
            module.__dict__ = state
        for module, training in modes:
            module.training = training


def convolution_calls(model: nn.Module, example: Any) -> dict[nn.Module, list[Call]]:
    """Every call that each convolution gets in one forward pass."""
    calls: dict[nn.Module, list[Call]] = {}

    def record(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], y: Any) -> None:
        x, axes = args[0] if args else next(iter(kwargs.values())), len(module.kernel_size)
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            calls.setdefault(module, []).append(Call((*x.shape[-axes:],), (*y.shape[-axes:],)))

    args, kwargs = arguments_of(example)
    with contextlib.ExitStack() as hooks, rehearsal(model):
        for module in model.modules():
            if isinstance(module, CONVOLUTIONS):
                hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
        model(*args, **kwargs)
    return calls
