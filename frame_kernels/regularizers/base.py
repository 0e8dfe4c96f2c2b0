"""What every model-level regularizer shares: the layers that it covers, and its strength."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from frame_kernels.core.validation import checked_strength
from frame_kernels.model.selection import Selection, cover
from frame_kernels.model.watch import Watch
from frame_kernels.regularizers import stored


class Regularizer(ABC):
    """Not an ``nn.Module``: as an attribute of its model it adds nothing to the state dict."""

    _watch: Watch | None = None  # pickles before format 3 have none, and no way to the model

    def __init__(
        self,
        model: nn.Module,
        *,
        strength: float = 0.01,
        layers: Selection = "*",
        exclude: Selection = (),
        merge_adapters: bool = False,
    ) -> None:
        self.strength = strength
        # Pickles hold these attributes by name, also those of users' subclasses.
        self._sites, self._passed_over, self._watch = cover(model, layers, exclude, merge_adapters)

    @property
    def strength(self) -> float:
        return self._strength

    @strength.setter
    def strength(self, strength: float) -> None:
        self._strength = checked_strength(strength)
        with torch.inference_mode(False):
            self._strength_input = torch.tensor(self._strength, dtype=torch.float64, device="cpu")

    @property
    def names(self) -> list[str]:
        """The qualified names of the covered layers, in the order of `per_layer`."""
        return [layer.name for layer in self._sites]

    @property
    def passed_over(self) -> dict[str, str]:
        """Why each other layer, or parameter of two or more dimensions, is not covered."""
        return dict(self._passed_over)

    @abstractmethod
    def per_layer(self) -> Tensor:
        """Each layer's penalty, unweighted and differentiable."""

    def __call__(self) -> Tensor:
        """The term to add to the loss."""
        return self._times_strength(self.per_layer().sum())

    def parameter_groups(self, parameters: nn.Module | Iterable[Any]) -> list[dict[str, Any]]:
        """Optimizer groups in which the covered weights have no weight decay.

        `parameters` is a model, or what the optimizer would have been given: parameters, named
        parameters or groups. Each group is divided in two, and keeps its other settings.
        """
        self._watched().check()
        given = parameters.parameters() if isinstance(parameters, nn.Module) else parameters
        items: list[Any] = list(given)
        groups = items if items and isinstance(items[0], dict) else [{"params": items}]
        covered = {id(source) for layer in self._sites for source in layer.sources()}
        divided, found = [], False
        for group in groups:
            members = group["params"]
            decayed: list[Any] = []
            spared: list[Any] = []
            for member in [members] if isinstance(members, Tensor) else members:
                parameter = member[1] if isinstance(member, tuple) else member
                (spared if id(parameter) in covered else decayed).append(member)
            divided += [
                group | {"params": decayed},
                group | {"params": spared, "weight_decay": 0.0},
            ]
            found = found or bool(spared)
        if not found:
            raise ValueError(
                "parameters holds no covered weight; pass those of the regularizer's own model."
            )
        return [group for group in divided if group["params"]]

    def __repr__(self) -> str:
        width = max(map(len, [*self.names, *self._passed_over]))
        lines = [f"{type(self).__name__}({self._settings()})", f"  covers {len(self._sites)}:"]
        lines += [
            f"    {layer.name:{width}}  {self._describe(index)}"
            for index, layer in enumerate(self._sites)
        ]
        if self._passed_over:
            lines.append(f"  passes over {len(self._passed_over)}:")
            lines += [f"    {name:{width}}  {why}" for name, why in self._passed_over.items()]
        return "\n".join(lines)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        usual = super().__reduce_ex__(max(int(protocol), 2))
        ours = type(self).__module__.startswith("frame_kernels.")
        return (stored.regularizer, (type(self).__name__,), *usual[2:]) if ours else usual

    def _settings(self) -> str:
        return f"strength={self._strength}"

    def _describe(self, index: int) -> str:
        layer = self._sites[index]
        merged = "" if layer.adapter is None else " merged with its adapter"
        return f"{type(layer.module).__name__}{merged}{', standardised' * layer.standardises}"

    def _factor(self) -> float | Tensor:
        """The strength: a tensor under ``torch.compile``, which would recompile for a new float."""
        return self._strength_input if torch.compiler.is_compiling() else self._strength

    def _times_strength(self, total: Tensor) -> Tensor:
        return (self._factor() * total).to(total.dtype)

    def _weights(self) -> list[Tensor]:
        return self._watched().weights()

    def _watched(self) -> Watch:
        if self._watch is None:
            self._watch = Watch(self._sites)
        return self._watch
