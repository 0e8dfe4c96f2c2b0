"""Bounds on the eigenvalues of one layer's Gram matrix, in float64 on the CPU."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from frame_kernels.analysis.spectrum import Operator
from frame_kernels.core.geometry import grid_of
from frame_kernels.core.job import Interval
from frame_kernels.model.layer import Layer
from frame_kernels.model.selection import find_layers
from frame_kernels.regularizers.functional import gram_row_sums


def certified_bounds(layer: nn.Module) -> Interval:
    """Gershgorin's (lower, upper) on the eigenvalues of the layer's smaller Gram matrix.

    Both hold on a circular grid of any size. With zero padding only the upper one does, and with
    reflect or replicate padding neither; `frame_report` says which for each layer. A lower bound
    that is not positive proves nothing.
    """
    _, operator = read_layer(layer)
    return gershgorin(*row_sums(operator))


def frame_bounds(layer: nn.Module, input_size: int | Sequence[int] | None = None) -> Interval:
    """The smallest and the largest eigenvalue of the layer's smaller Gram on a circular grid.

    They are exact for that grid alone, and are no guarantee for another size or padding.

    Args:
        layer: a Linear, ConvNd or ConvTransposeNd layer.
        input_size: the size of its input, without batch and channels. A layer whose windows do
            not overlap, such as a Linear or a 1x1 convolution, needs none.
    """
    found, operator = read_layer(layer)
    grid = _checked_grid(input_size, operator, found.label)
    extremes = [(v.min().item(), v.max().item()) for v in operator.eigenvalues(grid)]
    return Interval(min(lower for lower, _ in extremes), max(upper for _, upper in extremes))


def row_sums(operator: Operator) -> tuple[Tensor, Tensor]:
    """The diagonal and the radius."""
    return gram_row_sums(operator.weight, **operator.geometry._asdict())


def gershgorin(diagonal: Tensor, radius: Tensor) -> Interval:
    return Interval((diagonal - radius).min().item(), (diagonal + radius).max().item())


def read_layer(layer: nn.Module, device: torch.device | str = "cpu") -> tuple[Layer, Operator]:
    """Raises unless `layer` is one layer, with a finite weight."""
    if not isinstance(layer, nn.Module):
        raise TypeError(
            f"layer must be a Linear, ConvNd or ConvTransposeNd module, not {type(layer).__name__}."
        )
    found, *others = find_layers(layer)
    if others or found.module is not layer:
        raise ValueError(
            f"{type(layer).__name__} is not a single layer; pass one of its layers, such as "
            f"{found.name!r}, or use frame_report for all of them."
        )
    operator = Operator.of(found, device)
    if not operator.weight.isfinite().all():
        raise ValueError(f"{found.label} has a NaN or infinite weight; load an earlier checkpoint.")
    return found, operator


def _checked_grid(
    input_size: int | Sequence[int] | None, operator: Operator, label: str
) -> tuple[int, ...]:
    geometry, axes = operator.geometry, len(operator.bank.kernel)
    if operator.bank.tap_count == 1:
        return (1,) * axes
    size: tuple[Any, ...] = (
        tuple(input_size) if isinstance(input_size, Sequence) else (input_size,) * axes
    )
    lengths = tuple(int(n) for n in size if isinstance(n, numbers.Integral) and int(n) >= 1)
    if not len(lengths) == len(size) == axes:
        raise ValueError(
            f"input_size for {label} must be {axes} positive integers, or one for every axis, "
            f"without batch and channels; not {input_size!r}."
        )
    grid = grid_of(lengths, geometry)
    whole = tuple(cells * stride for cells, stride in zip(grid, geometry.stride, strict=True))
    if whole != lengths and not geometry.transposed:
        raise ValueError(
            f"input_size {lengths} is not a multiple of the stride {geometry.stride} of {label}, "
            f"so no circular grid has that size; use {whole}."
        )
    return grid
