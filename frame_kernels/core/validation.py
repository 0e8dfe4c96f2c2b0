"""Checks of arguments and weights. Every error names the culprit and the way out."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any, TypeGuard, get_args

import torch
from torch import Tensor

from frame_kernels.core.geometry import SIDES, Geometry, Side
from frame_kernels.core.job import BackendName, Bounds

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_BACKENDS = get_args(BackendName)


def checked_bounds(bounds: Sequence[float], label: str = "bounds") -> Bounds:
    if not (
        is_list(bounds)
        and len(bounds) == 2
        and all(isinstance(bound, numbers.Real) for bound in bounds)
    ):
        raise TypeError(f"{label} must be a pair of numbers (A, B), not {bounds!r}.")
    if not (0 <= bounds[0] <= bounds[1] < math.inf and bounds[1] > 0):
        raise ValueError(f"{label} must be finite with 0 <= A <= B and B > 0, not {tuple(bounds)}.")
    return Bounds(float(bounds[0]), float(bounds[1]))


def checked_strength(strength: float) -> float:
    if not isinstance(strength, numbers.Real):
        raise TypeError(
            f"strength must be a number, not {type(strength).__name__}; "
            "to use a tensor, multiply the result by it."
        )
    if not 0 <= strength < math.inf:
        raise ValueError(f"strength must be finite and at least 0, not {strength}.")
    return float(strength)


def checked_count(count: int, label: str, least: int) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"{label} must be an integer, not {count!r}.")
    if count < least:
        raise ValueError(f"{label} must be at least {least}, not {count}.")
    return int(count)


def checked_backend(backend: BackendName) -> BackendName:
    if backend not in _BACKENDS:
        raise ValueError(f"backend must be one of {_BACKENDS}, not {backend!r}.")
    return backend


def checked_geometry(
    weight: Tensor,
    stride: int | Sequence[int],
    dilation: int | Sequence[int],
    groups: int,
    transposed: bool,
    side: Side,
    label: str = "weight",
) -> Geometry:
    _check_shaped(weight, label)
    if not isinstance(groups, numbers.Integral) or groups < 1:
        raise ValueError(f"groups must be an integer of at least 1, not {groups!r}.")
    if side not in SIDES:
        raise ValueError(f"side must be one of {SIDES}, not {side!r}.")
    axes = weight.ndim - 2
    return Geometry(
        _per_axis(stride, axes, "stride", label),
        _per_axis(dilation, axes, "dilation", label),
        int(groups),
        bool(transposed),
        side,
    )


def check_weight(weight: Tensor, geometry: Geometry, label: str) -> None:
    """Raises unless `weight` is a dense floating-point tensor with values, that fits `geometry`."""
    check_kind(weight, geometry, label)
    if weight.is_meta:
        raise ValueError(f"{label} is on the meta device and has no values; load them first.")


def check_kind(weight: Tensor, geometry: Geometry, label: str) -> None:
    """`check_weight` for a weight that need not have been loaded yet."""
    _check_shaped(weight, label)
    if weight.is_quantized:
        raise TypeError(f"{label} is quantized; regularize the model before quantizing it.")
    if weight.dtype not in DTYPES:
        raise TypeError(
            f"{label} has dtype {weight.dtype}; use float64, float32, float16 or bfloat16."
        )
    if weight.layout != torch.strided:
        raise TypeError(f"{label} has layout {weight.layout}; convert it with .to_dense().")
    if weight.numel() == 0:
        raise ValueError(f"{label} is empty, with shape {tuple(weight.shape)}; leave it out.")
    if weight.ndim - 2 != len(geometry.stride):
        raise ValueError(
            f"{label} has shape {tuple(weight.shape)}, which does not fit its stride "
            f"{geometry.stride}; if the layer has changed, build the regularizer again."
        )
    if weight.shape[0] % geometry.groups:
        raise ValueError(
            f"groups={geometry.groups} does not divide the first dimension of {label}, "
            f"{weight.shape[0]}; pass the layer's own groups."
        )


def is_list(value: object) -> TypeGuard[Sequence[Any]]:
    """Or a tuple, or the list of a configuration library."""
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def is_sharded(weight: Tensor) -> bool:
    return type(weight).__name__ == "DTensor"  # by name: importing the class takes a second


def few(names: Collection[object], most: int) -> str:
    """A list for a message, cut short."""
    shown = ", ".join(map(repr, list(names)[:most])) or "none"
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def _check_shaped(weight: Tensor, label: str) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(f"{label} must be a tensor, not {type(weight).__name__}.")
    if isinstance(weight, (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)):
        raise ValueError(f"{label} is lazy and has no weight yet; run one forward pass first.")
    if weight.is_nested:
        raise TypeError(f"{label} is a nested tensor; pass its parts one at a time.")
    if not 2 <= weight.ndim <= 5:
        raise ValueError(
            f"{label} must have 2 dimensions (Linear) or 3 to 5 (a convolution), "
            f"not shape {tuple(weight.shape)}."
        )


def _per_axis(value: int | Sequence[int], axes: int, name: str, label: str) -> tuple[int, ...]:
    values = tuple(value) if is_list(value) else (value,)
    if not all(isinstance(entry, numbers.Integral) and int(entry) >= 1 for entry in values):
        raise ValueError(f"{name} of {label} must be integers of at least 1, not {value!r}.")
    if len(values) == 1 and (axes or values[0] == 1):
        values = (values[0],) * axes
    if len(values) != axes:
        raise ValueError(
            f"{name} {value!r} does not fit {label}, which has {axes} kernel axes; "
            "give one integer per axis."
        )
    return tuple(int(entry) for entry in values)
