"""What a forward pass on an example input shows of a model."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from frame_kernels.core.modules import CONVOLUTIONS
from frame_kernels.model.rehearsal import rehearsal


class Call(NamedTuple):
    """The spatial sizes of one call of a convolution."""

    input: tuple[int, ...]
    output: tuple[int, ...]


def arguments_of(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """An example is a dict of keyword arguments, a tuple of arguments, or one argument."""
    if isinstance(example, Mapping):
        return (), dict(example)
    return example if isinstance(example, tuple) else (example,), {}


def convolution_calls(model: nn.Module, example: Any) -> dict[nn.Module, list[Call]]:
    """Every call that each convolution gets in one forward pass."""
    calls: dict[nn.Module, list[Call]] = {}

    def record(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], y: Any) -> None:
        x, axes = args[0] if args else next(iter(kwargs.values())), len(module.kernel_size)
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            calls.setdefault(module, []).append(Call((*x.shape[-axes:],), (*y.shape[-axes:],)))

    def own(x: Any) -> Any:
        return x.clone() if isinstance(x, Tensor) else x  # which the model may write

    args, kwargs = arguments_of(example)
    with contextlib.ExitStack() as hooks, rehearsal(model):
        for module in model.modules():
            if isinstance(module, CONVOLUTIONS):
                hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
        model(*map(own, args), **{name: own(x) for name, x in kwargs.items()})
    return calls
