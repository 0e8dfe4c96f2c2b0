"""A job applied to weights of known shapes: what every back end is handed."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from frame_kernels.core import gradient_pool
from frame_kernels.core.geometry import Bank, bank_of
from frame_kernels.core.job import Bounds, Form, Job, LayerSpec

MEMORY_BUDGET = 1 << 30
"""Bytes of GPU workspace for one launch, and of gradient kept from forward to backward."""

LAYER_LIMIT = 8 << 30
"""Bytes of workspace past which a layer is refused. Linear(16384, 16384) needs 2 GiB."""

GRADIENT_BLOCK = 256
"""Each layer's gradient starts at a multiple of this, so one multiply can scale layers apart."""


class LayerPlan(NamedTuple):
    label: str
    bank: Bank
    bounds: Bounds
    follows: bool
    share: float  # it adds pull * log1p(share * R) to the total; with no ceiling, no log1p
    pull: float
    ceiling: bool
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    gradient_strides: tuple[int, ...]  # in the form "step", the weight's own
    gradient_start: int  # in the flat gradient; -1 if none is wanted; 0 in the form "step"
    row_start: int  # in the row sums

    @property
    def last_offset(self) -> int:
        """Of the weight's last entry from its first."""
        return sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    @property
    def rows(self) -> slice:
        """Its part of the row sums."""
        return slice(self.row_start, self.row_start + self.bank.groups * self.bank.rows)

    def gradient_in(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.gradient_strides, self.gradient_start)


class Buffers(NamedTuple):
    """What one launch writes, and the coefficients that it may read. Those have `Plan.real`."""

    total: Tensor  # []: strength * sum of the weighted R
    penalties: Tensor  # [layers]: R
    sums: Tensor  # [2, rows]: diagonal, radius
    gradient: Tensor | None  # flat: of the total, or of sum(coefficients * sums)
    coefficients: Tensor | None  # [2, rows]; in the form "step", each row's group's a and b
    # A back end may leave a single layer's signs here in a launch with no gradient, and then finds
    # them in one with a gradient, on the same weights.
    signs: list[Tensor] | None = None


Launch = Callable[[Sequence[Tensor], Buffers, float], None]
"""A back end, prepared for one plan: ``launch(weights, buffers, strength)``."""


@dataclass(frozen=True)
class Plan:
    """Layers that share a device and a dtype."""

    layers: tuple[LayerPlan, ...]
    device: torch.device
    dtype: torch.dtype
    form: Form
    row_count: int
    gradient_size: int

    @cached_property
    def real(self) -> torch.dtype:
        return result_dtype(self.dtype)

    def gradients_in(self, flat: Tensor) -> list[Tensor | None]:
        return [x.gradient_in(flat) if x.gradient_start >= 0 else None for x in self.layers]

    def cloned(self, indices: Container[int]) -> "Plan":
        """The plan for when these layers' weights are replaced by dense clones."""
        layers = [
            layer._replace(strides=layer.gradient_strides) if index in indices else layer
            for index, layer in enumerate(self.layers)
        ]
        return replace(self, layers=tuple(layers))

    def buffers(
        self, gradient: bool, coefficients: Tensor | None = None, signs: list[Tensor] | None = None
    ) -> Buffers:
        def empty(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=self.real, device=self.device)

        flat = gradient_pool.empty(self.gradient_size, self.real, self.device) if gradient else None
        return Buffers(
            empty(), empty(len(self.layers)), empty(2, self.row_count), flat, coefficients, signs
        )


def result_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def share_of(job: Job, spec: LayerSpec, bank: Bank) -> tuple[float, float, bool]:
    """The share, the pull and the ceiling of `LayerPlan`."""
    share = 1 / (bank.rows * bank.lags) if job.output in ("scaled", "log") else 1.0
    ceiling = job.output == "log"
    return share, spec.pull if ceiling else 1.0, ceiling


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def check_workspace(label: str, size: int) -> None:
    if size > LAYER_LIMIT:
        raise ValueError(
            f"{label} needs {size / 2**30:.1f} GiB of workspace, above the limit of "
            f"{LAYER_LIMIT >> 30} GiB for one layer; leave it out, or use its smaller side."
        )


def check_size(label: str, bank: Bank, dtype: torch.dtype) -> None:
    """Refuses a layer whose Gram is too large, before anything is allocated for it."""
    entries = bank.groups * bank.rows * (bank.rows + bank.columns) * bank.lags
    check_workspace(label, entries * result_dtype(dtype).itemsize)


def make_plan(job: Job, weights: Sequence[Tensor], wanted: Sequence[bool]) -> Plan:
    """Lays out checked `weights`; `wanted` says which of them need a gradient."""
    dtype, steps = weights[0].dtype, job.form == "step"
    layers = []
    rows = elements = 0
    for spec, weight, want in zip(job.specs, weights, wanted, strict=True):
        bank = bank_of(weight.shape, spec.geometry)
        check_size(spec.label, bank, dtype)
        layers.append(
            LayerPlan(
                spec.label,
                bank,
                spec.bounds,
                spec.follows,
                *share_of(job, spec, bank),
                tuple(weight.shape),
                weight.stride(),
                (weight if steps else torch.empty_like(weight, device="meta")).stride(),
                elements if want else -1,
                rows,
            )
        )
        rows += bank.groups * bank.rows
        elements += round_up(weight.numel(), GRADIENT_BLOCK) if want and not steps else 0
    return Plan(tuple(layers), weights[0].device, dtype, job.form, rows, elements)
