"""One covered weight of a model, and the ways to read it."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from frame_kernels.core.geometry import Geometry
from frame_kernels.core.modules import CONVOLUTIONS
from frame_kernels.core.validation import check_kind, check_weight, checked_geometry, is_sharded
from frame_kernels.model.adapters import merged_weight
from frame_kernels.model.reading import all_but_biases, current_weight, sources
from frame_kernels.model.standardised import standardised


@dataclass(frozen=True, slots=True)
class Layer:
    name: str
    module: nn.Module
    geometry: Geometry
    attribute: str = "weight"
    third: int | None = None  # of attention's packed query, key and value projections
    adapter: nn.Module | None = None  # which wraps `module`, and is merged into its weight
    standardises: bool = False  # `forward` standardises the stored weight
    # The types of the containers that it lies in. Only rules read them, so they are not pickled.
    within: tuple[type, ...] = field(default=(), kw_only=True, compare=False)

    @property
    def label(self) -> str:
        return f"layer {self.name or type(self.module).__name__!r}"

    @property
    def alters_weight(self) -> bool:
        """Whether `weight` is something else than the module's attribute."""
        return self.standardises or self.adapter is not None

    @property
    def is_plain(self) -> bool:
        """Whether `weight` is the whole of the module's attribute."""
        return self.third is None and not self.alters_weight

    @property
    def outermost(self) -> nn.Module:
        """The module that the model calls."""
        return self.module if self.adapter is None else self.adapter

    def weight(self) -> Tensor:
        """The weight as the layer would use it now."""
        weight: Tensor | None = self.module._parameters.get(self.attribute)
        if weight is None or self.alters_weight:
            weight = self._computed()
        return weight if self.third is None else weight.chunk(3)[self.third]

    def current_geometry(self) -> Geometry:
        """As the module has it now."""
        module = self.module
        if not isinstance(module, CONVOLUTIONS):
            return self.geometry
        hollow = torch.empty(1, 1, *module.kernel_size, device="meta")
        settings = (module.stride, module.dilation, module.groups, module.transposed)
        return checked_geometry(hollow, *settings, "auto", self.label)

    def sources(self) -> list[Tensor]:
        """The parameters that the weight is, or is computed from."""
        if self.alters_weight:
            return all_but_biases(self.outermost)
        return sources(self.module, self.attribute)

    def parameter(self) -> Tensor | None:
        """The weight, if the module stores it and no adapter adds to it; before standardising."""
        own = self.module.named_parameters(recurse=False, remove_duplicate=False)
        return dict(own).get(self.attribute) if self.adapter is None else None

    def whole(self, weight: Tensor) -> Tensor:
        """The layer's `weight`, checked, and gathered from all ranks if it is a DTensor."""
        check_weight(weight, self.geometry, self.label)
        if is_sharded(weight):
            from frame_kernels.core.shards import Gather

            weight = Gather.apply(weight)
        return weight

    def _computed(self) -> Tensor:
        kinds = [parameter.device.type for parameter in self.module.parameters()]
        kind = kinds[0] if kinds else "meta"
        with nullcontext() if kind == "meta" else torch.autocast(kind, enabled=False):
            weight: Tensor = current_weight(self.module, self.attribute, self.label)
            if self.alters_weight:
                check_kind(weight, self.geometry, self.label)
            if self.standardises:
                weight = standardised(self.module, weight)
            if self.adapter is not None:
                weight = merged_weight(self.adapter, weight, self.label)
        return weight
