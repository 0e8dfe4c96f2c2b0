"""The input whose forward pass shows each layer's size."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from frame_kernels.cli.errors import LoadError, explained
from frame_kernels.cli.source import Input
from frame_kernels.cli.user_models import imported
from frame_kernels.model.example import arguments_of

_MOST_VALUES = 2**28  # 1 GiB in float32, before the model's own activations


def check_shape(shape: Sequence[int], option: str) -> None:
    if min(shape) < 1:
        raise LoadError(f"{option} takes positive integers.")
    if math.prod(shape) > _MOST_VALUES:
        raise LoadError(
            f"{option} gives an input of over {_MOST_VALUES:,} values; use a smaller one."
        )


def zeros(
    usual: Input | None,
    size: Sequence[int] | None,
    shape: Sequence[int] | None,
    model: nn.Module,
) -> Any:
    """The usual input, or one of another `size` or whole `shape`; None where none is known."""
    if shape:
        usual = (usual or Input((), ()))._replace(leading=(), size=tuple(shape))
    if usual is None:
        return None
    size = size or usual.size
    if len(size) not in (1, len(usual.size)):
        raise LoadError(
            f"--input-size takes 1 or {len(usual.size)} positive integers, without batch and "
            f"channels; this model's own is {' '.join(map(str, usual.size))}."
        )
    shape = (*usual.leading, *tuple(size) * (len(usual.size) // len(size)))
    check_shape(shape, "--input-size")
    dtypes = (p.dtype for p in model.parameters() if p.is_floating_point())
    first = torch.zeros(shape, dtype=torch.long if usual.tokens else next(dtypes, None))
    return first if usual.keyword is None else {usual.keyword: first, **usual.others}


def from_function(name: str) -> Any:
    function = imported(name)
    with explained(f"{name}() failed", "--example names a function without arguments."):
        example = function()
    if example is None:
        raise LoadError(f"{name} returned None; return a tensor, a tuple or a dict of arguments.")
    return example


def moved(example: Any, device: torch.device) -> Any:
    if isinstance(example, Mapping):
        return {key: moved(value, device) for key, value in example.items()}
    if type(example) in (tuple, list):
        return type(example)(moved(value, device) for value in example)
    return example.to(device) if isinstance(example, Tensor) else example


def check_runs(model: nn.Module, example: Any) -> None:
    positional, keywords = arguments_of(example)
    shapes = [tuple(x.shape) for x in (*positional, *keywords.values()) if isinstance(x, Tensor)]
    what = f"the model cannot run on an input of shape {', '.join(map(str, shapes)) or 'unknown'}"
    way_out = "Give another --input-size, --input-shape or --example, or leave out the spectra."
    with explained(what, way_out), torch.no_grad():
        model(*positional, **keywords)
