"""One covered weight of a model, and the ways to read it."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from frame_kernels.core.geometry import Geometry
from frame_kernels.core.validation import check_weight, is_sharded
from frame_kernels.model.computed import current_weight, sources


@dataclass(frozen=True, slots=True)
class Layer:
    name: str
    module: nn.Module
    geometry: Geometry
    attribute: str = "weight"
    third: int | None = None  # of attention's packed query, key and value projections

    @property
    def label(self) -> str:
        return f"layer {self.name or type(self.module).__name__!r}"

    def weight(self) -> Tensor:
        """The weight as the layer would use it now."""
        weight: Tensor | None
        weight = self.module._parameters.get(self.attribute)  # __getattr__ is 10 times slower
        if weight is None:
            weight = current_weight(self.module, self.attribute, self.label)
        return weight if self.third is None else weight.chunk(3)[self.third]

    def sources(self) -> list[Tensor]:
        """The parameters that the weight is, or is computed from."""
        return sources(self.module, self.attribute)

    def parameter(self) -> Tensor | None:
        """The weight, if the module stores it as it is."""
        own = self.module.named_parameters(recurse=False, remove_duplicate=False)
        return dict(own).get(self.attribute)

    def whole(self, weight: Tensor) -> Tensor:
        """The layer's `weight`, checked, and gathered from all ranks if it is a DTensor."""
        check_weight(weight, self.geometry, self.label)
        if is_sharded(weight):
            from frame_kernels.core.shards import Gather

            weight = Gather.apply(weight)
        return weight

    def writable_weight(self) -> Tensor:
        weight = self.weight()
        check_weight(weight, self.geometry, self.label)
        if type(self.parameter()) is not nn.Parameter:
            raise ValueError(
                f"{self.label} has a computed or sharded weight, which cannot be set; "
                "initialise it before weight_norm, pruning or sharding, or exclude it."
            )
        return weight


def is_fsdp_managed(layers: Sequence[Layer]) -> bool:
    return "torch.distributed.fsdp" in sys.modules and any(
        "_is_fsdp_managed_module" in layer.module.__dict__ for layer in layers
    )
