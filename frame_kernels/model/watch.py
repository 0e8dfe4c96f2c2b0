"""Reads the weights of chosen layers at each step, and notices when the model has changed."""

import weakref
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from frame_kernels.model.layer import Layer

Link = tuple[nn.Module, str, nn.Module, str]
"""A parent, a key, the child that it had there, and the label of a layer that this leads to."""

Read = tuple[dict[str, Any], str, Layer]
"""A layer's module as a dict, the name that its weight may be stored under, and the layer."""


class Watch:
    """Holds parents weakly: as an attribute of its model, it must not keep the model in memory.

    It reads no module until it is used, so it can be made while the model is half unpickled.
    """

    __match_args__ = ("layers", "links", "ties")

    def __init__(
        self,
        layers: Sequence[Layer],
        links: Sequence[Link] = (),
        ties: Sequence[tuple[Layer, Layer]] = (),
    ) -> None:
        self.layers, self.ties = layers, ties
        distinct: dict[tuple[int, str], Link] = {}
        for link in links:
            distinct.setdefault((id(link[0]), link[1]), link)
        self._links = [(weakref.ref(link[0]), link[1:]) for link in distinct.values()]
        self._passed: _Fingerprint | None = None

    @property
    def links(self) -> list[Link]:
        """From the root down; none from a parent that is gone."""
        links = [(reference(), rest) for reference, rest in self._links]
        return [(parent, *rest) for parent, rest in links if parent is not None]

    def weights(self) -> list[Tensor]:
        """After `check`, each layer's current weight; under FSDP2, this rank's shard of it."""
        self.check()
        passed = None if torch.compiler.is_compiling() else self._passed
        reads = _reads(self.layers) if passed is None else passed.reads
        for held, _, _ in reads:
            if "_is_fsdp_managed_module" in held:
                from frame_kernels.model import fsdp  # slow to import, and absent from some builds

                weights: list[Tensor] = fsdp.weights_of(self.layers)
                return weights
        if passed is None:
            return [layer.weight() for layer in self.layers]
        return _stored(reads)

    def check(self) -> None:
        """Raises if a layer has left its place, has another geometry, or is no longer tied."""
        if torch.compiler.is_compiling():
            self._inspect()  # whose every read becomes a guard
        elif self._passed is None or not self._passed.holds():
            self._passed = _Fingerprint(self._inspect(), self.layers)
        for layer, twin in self.ties:
            own = layer.module._parameters.get(layer.attribute)
            other = twin.module._parameters.get(twin.attribute)
            if own is not None and other is not None and own is not other:
                raise _changed(f"{twin.label} is no longer tied to {layer.label}")

    def _inspect(self) -> list[nn.Module]:
        """Returns the parents that it has looked into, from the root down."""
        parents = []
        for parent, key, child, label in self.links:
            parents.append(parent)
            found = parent._modules.get(key)
            while found is not child:
                # Wrappers such as those of torch.compile and checkpointing hold nothing else.
                if found is None or found._parameters or len(found._modules) != 1:
                    raise _changed(f"{label} has been replaced, moved or given an adapter")
                parents.append(found)
                (found,) = found._modules.values()
        for layer in self.layers:
            module, geometry = layer.module, layer.geometry
            if geometry.stride:
                now: object = (module.stride, module.dilation, module.groups)
                then = (geometry.stride, geometry.dilation, geometry.groups)
                if now != then and layer.current_geometry() != geometry:
                    raise _changed(f"{layer.label} has a new stride, dilation or number of groups")
        return parents


class _Fingerprint:
    """What an inspection has read, in modules' own dicts: their attributes take twice as long."""

    def __init__(self, parents: list[nn.Module], layers: Sequence[Layer]) -> None:
        root, *others = list(dict.fromkeys(parents)) or [nn.Module()]
        self._root, self._root_children = weakref.ref(root), root._modules.copy()
        self._parents = [vars(parent) for parent in others]
        self._children = [parent._modules.copy() for parent in others]
        self.reads = _reads(layers)
        self._convolutions = [
            (held, held["stride"], held["dilation"], held["groups"])
            for held, _, layer in self.reads
            if layer.geometry.stride
        ]

    def holds(self) -> bool:
        if list(map(itemgetter("_modules"), self._parents)) != self._children:
            return False
        for held, stride, dilation, groups in self._convolutions:
            if held["stride"] is not stride or held["dilation"] is not dilation:
                return False
            if held["groups"] is not groups:
                return False
        root = self._root()
        return root is None or root._modules == self._root_children


def _reads(layers: Sequence[Layer]) -> list[Read]:
    return [(x.module.__dict__, x.attribute if x.is_plain else "", x) for x in layers]


def _stored(reads: list[Read]) -> list[Tensor]:
    """`Layer.weight` of each, with no call where it is a parameter."""
    return [
        layer.weight() if (weight := held["_parameters"].get(key)) is None else weight
        for held, key, layer in reads
    ]


def _changed(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} since the layers were chosen; build the regularizer or constraint again, "
        "after the last change to the model."
    )
