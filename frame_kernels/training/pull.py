"""One step of the constraint, for layers that are treated alike: as many passes as they need."""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch import Tensor

from frame_kernels.core.geometry import Bank
from frame_kernels.core.job import BackendName, Bounds, Job, LayerSpec
from frame_kernels.model.layer import Layer
from frame_kernels.runtime.step import NEWTON_SCHULZ, prepare, step
from frame_kernels.training.readings import Readings


class Pull(ABC):
    """Its layers come in the order of their `work`. A pass covers the first so many.

    So a small layer that needs many passes costs little, and there are few plans to keep. They are
    matrices alone, or kernels alone.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        banks: Sequence[Bank],
        bounds: Sequence[Bounds],
        passes: int | None,
        backend: BackendName,
    ) -> None:
        specs = [
            LayerSpec(layer.label, layer.geometry, Bounds(pair.middle, pair.middle))
            for layer, pair in zip(layers, bounds, strict=True)
        ]
        self._job = Job(tuple(specs), "layers", backend, "step")
        self._banks, self._bounds, self._passes = banks, bounds, passes
        self._has_taps = banks[0].tap_count > 1
        works = [work(bank) for bank in banks]
        self._ends = [bisect.bisect(works, own) for own in works]  # layers of one size go together
        self._readings: dict[int, Readings] = defaultdict(Readings)
        self._steps = 0

    def check(self, weights: Sequence[Tensor]) -> None:
        prepare(self._job, weights)

    def __call__(self, weights: list[Tensor]) -> int:
        """Returns the number of passes."""
        self._steps += 1
        return self._step(weights)

    @abstractmethod
    def _step(self, weights: list[Tensor]) -> int: ...

    def _pass(
        self,
        weights: list[Tensor],
        count: int,
        factors: Sequence[Tensor] = (),
        strength: float = NEWTON_SCHULZ,
    ) -> Tensor:
        return step(self._job.only(range(count)), weights[:count], factors[:count], strength)

    def _covering(self, needs: Iterable[bool]) -> int:
        """How many layers a pass covers that is to reach all those that need it."""
        return max(itertools.compress(self._ends, needs), default=0)


def work(bank: Bank) -> int:
    return bank.groups * bank.rows**2 * bank.columns * bank.lags
