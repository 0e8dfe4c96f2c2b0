"""A layer as it really runs. Every bound, report and inverse of a module asks here what holds."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from frame_kernels.analysis.borders import Axis, Borders, Guarantee
from frame_kernels.analysis.spectrum import Operator
from frame_kernels.core.geometry import spans
from frame_kernels.core.modules import padding_of
from frame_kernels.model.behaviour import doubt_about
from frame_kernels.model.layer import Layer
from frame_kernels.model.rehearsal import rehearsal
from frame_kernels.model.selection import find_layers

Size = int | Sequence[int]


class RunningLayer(NamedTuple):
    layer: Layer
    operator: Operator
    borders: Borders
    doubt: str  # why nothing is known of what it computes; empty if something is

    @classmethod
    def of(cls, layer: Layer, evaluating: bool = True) -> "RunningLayer":
        """With its weight of eval mode, or else of the mode that it is in."""
        with (
            rehearsal(layer.outermost)
            if evaluating and layer.parameter() is None
            else torch.no_grad()
        ):
            return cls.with_weight(layer, layer.whole(layer.weight()))

    @classmethod
    def with_weight(cls, layer: Layer, weight: torch.Tensor) -> "RunningLayer":
        operator = Operator.of(weight, layer.geometry, layer.label)
        padding = padding_of(layer.module, spans(operator.bank, layer.geometry))
        doubt = doubt_about(layer.module, weight)
        if layer.adapter is not None:
            doubt = "an adapter wraps it"
        if not operator.is_finite():
            doubt = "a non-finite weight"
        return cls(layer, operator, Borders(operator.bank, layer.geometry, padding), doubt)

    def guarantee(self, runs: Sequence[Sequence[Axis]]) -> Guarantee:
        """What holds in each of these runs, or on an input of any size if there is none."""
        return Guarantee("neither", self.doubt) if self.doubt else self.borders.guarantee(runs)

    def vouched(self, runs: Sequence[Sequence[Axis]], way_out: str) -> Guarantee:
        """`guarantee`, which raises where there is none at all."""
        found = self.guarantee(runs)
        if found.copies is None:
            raise ValueError(
                f"nothing can be proved of {self.layer.label}: {found.reason}. {way_out}"
            )
        return found

    def axes(self, input_size: Size) -> list[Axis]:
        """Raises unless the layer can run on an input of this size."""
        size = checked_size(input_size, len(self.operator.bank.kernel), self.layer.label)
        if (axes := self.borders.axes(size)) is None:
            raise ValueError(
                f"input_size {size} is too small for the kernel and padding of {self.layer.label}."
            )
        return axes


def read_layer(module: nn.Module, evaluating: bool = True) -> RunningLayer:
    """Raises unless `module` is one layer, with a finite weight."""
    if not isinstance(module, nn.Module):
        raise TypeError(
            "layer must be a Linear, ConvNd or ConvTransposeNd module, "
            f"not {type(module).__name__}."
        )
    found, *others = find_layers(module)
    if others or found.module is not module:
        raise ValueError(
            f"{type(module).__name__} is not a single layer; pass one of its layers, such as "
            f"{found.name!r}, or use frame_report for all of them."
        )
    running = RunningLayer.of(found, evaluating)
    running.operator.check_finite(found.label)
    return running


def checked_size(input_size: Size | None, axes: int, label: str) -> tuple[int, ...]:
    if not axes:
        return ()
    size: tuple[Any, ...] = (
        tuple(input_size) if isinstance(input_size, Sequence) else (input_size,) * axes
    )
    lengths = tuple(int(n) for n in size if isinstance(n, numbers.Integral) and int(n) >= 1)
    if not len(lengths) == len(size) == axes:
        raise ValueError(
            f"input_size for {label} must be {axes} positive integers, or one for every axis, "
            f"without batch and channels; not {input_size!r}."
        )
    return lengths
