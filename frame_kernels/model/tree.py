"""Where each module lies in a model, as it would without wrappers."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from frame_kernels.core.modules import PARALLEL, PARALLEL_WRAPPED, WRAPPED

Path = tuple[tuple[nn.Module, str], ...]
"""From the root down: each parent, and its key for the next module."""


class Place(NamedTuple):
    name: str
    module: nn.Module
    path: Path

    def links(self) -> list[tuple[nn.Module, str, nn.Module]]:
        """Each parent, key and child on the way to the module."""
        steps = [step for step in self.path if not _is_wrapper(*step)]
        modules = [*(parent for parent, _ in steps), self.module]
        return [(*step, child) for step, child in zip(steps, modules[1:], strict=True)]


def places_in(module: nn.Module, name: str = "", path: Path = ()) -> Iterator[Place]:
    """Every name of every module."""
    yield Place(name, module, path)
    ancestors = [module, *(parent for parent, _ in path)]
    for key, child in module._modules.items():
        if child is not None and child not in ancestors:
            own = name if _is_wrapper(module, key) else join(name, key)
            yield from places_in(child, own, (*path, (module, key)))


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _is_wrapper(module: nn.Module, key: str) -> bool:
    return key in WRAPPED or (key == PARALLEL_WRAPPED and isinstance(module, PARALLEL))
