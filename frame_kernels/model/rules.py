"""Which layers a name pattern, a type or a predicate selects."""

import bisect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from frame_kernels.core.validation import few, is_list
from frame_kernels.model.layer import Layer

Rule = str | type[nn.Module] | Callable[[str, nn.Module], bool]
Selection = Rule | Sequence[Rule]
"""A name pattern, a module type or a predicate of (name, module); or a list of alternatives."""


class Matcher:
    """Applies rules to `layers`. A pattern must name one of them, or one of the `others`."""

    def __init__(self, layers: Sequence[Layer], others: Iterable[str] = ()) -> None:
        self._layers = layers
        self._names = [*(layer.name for layer in layers), *others]
        self._sorted = sorted(zip(self._names, itertools.count()))

    def select(self, selection: Selection, argument: str) -> set[int]:
        """The indices of the layers that match. Errors name the `argument`."""
        if isinstance(selection, str):
            if not (named := list(self._named(selection))):
                inside = list(self._named(f"{selection}.*"))
                way_out = (
                    f"use '{selection}.*'" if inside else f"choose among {few(self._names, 5)}"
                )
                raise ValueError(
                    f"the pattern {selection!r} in {argument} names no layer; {way_out}."
                )
            return {index for index in named if index < len(self._layers)}
        if is_list(selection):
            return {index for rule in selection for index in self.select(rule, argument)}
        layers = enumerate(self._layers)
        if isinstance(selection, type):
            return {index for index, layer in layers if _is_or_lies_in(layer, selection)}
        if isinstance(selection, nn.Module) or not callable(selection):
            raise TypeError(
                f"{argument} must be a name pattern, a module type, a predicate of (name, module) "
                f"or a list of those, not an instance of {type(selection).__name__}."
            )
        return {index for index, layer in layers if selection(layer.name, layer.module)}

    def _named(self, pattern: str) -> Iterator[int]:
        """Tries only names that start as `pattern` does, so a rule for each layer stays cheap."""
        start = re.split(r"[*?[]", pattern, maxsplit=1)[0]
        for at in range(bisect.bisect_left(self._sorted, (start,)), len(self._sorted)):
            name, index = self._sorted[at]
            if not (name == start if start == pattern else name.startswith(start)):
                return
            if start == pattern or fnmatchcase(name, pattern):
                yield index


def _is_or_lies_in(layer: Layer, kind: type) -> bool:
    return isinstance(layer.module, kind) or any(issubclass(outer, kind) for outer in layer.within)
