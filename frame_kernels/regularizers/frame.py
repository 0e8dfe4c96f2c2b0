"""The frame penalty of a whole model."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from frame_kernels.backends.choice import Choice, resolve
from frame_kernels.core.job import DEFAULT_BOUNDS, BackendName, Job, LayerSpec
from frame_kernels.core.validation import checked_backend, checked_count
from frame_kernels.model.gain import normalised_layers
from frame_kernels.model.layer import Layer
from frame_kernels.model.selection import GivenBounds, Selection, given_bounds
from frame_kernels.regularizers.base import Regularizer
from frame_kernels.regularizers.turns import Turns
from frame_kernels.runtime.dispatch import evaluate
from frame_kernels.runtime.parts import parts_of
from frame_kernels.runtime.ranks import Split

Weighting = Literal["log", "scaled", "sum"]

# What multiplies the strength on a layer with no given bounds; docs/experiments.md has the runs.
NORMALISED_PULL = 5.0  # at 1, a small ResNet's radius over diagonal fell by only a quarter
FOLLOWING_PULL = 0.3  # at 0.9, a denoiser under Adam lost 0.23 dB


class FrameRegularizer(Regularizer):
    """``loss = criterion(model(x), y) + regularizer()``.

    Args:
        model: its Linear, ConvNd and ConvTransposeNd layers and attention projections are covered.
        bounds: (A, B), the interval for the eigenvalues of each layer's Gram matrix, where A = 0
            asks for an upper bound alone; or a dict of them by name pattern, type or predicate, in
            which a layer takes its first match. A layer with none gets (0.25, 0.5). Under "log"
            those follow the layer's own scale, unless a batch normalisation comes after it; None
            in a dict makes them follow in any case.
        strength: the coefficient; it can be changed between steps. Under "log", a layer with no
            given bounds gets a multiple of it, which printing the regularizer shows.
        every: k computes the penalty on one training call in k, with k times its gradient. Only
            a call whose result is backpropagated counts. The others repeat the last value, and a
            call with grad mode off always computes it. It can be changed between steps.
        weighting: "scaled" divides each layer's R by its rows x lags; "log" takes log1p of that,
            so that no layer can overpower the task; "sum" adds the R as they are.
        layers: which layers to cover, by name pattern, type or predicate.
        exclude: which of those to leave out.
        merge_adapters: whether a layer with a LoRA or DoRA adapter of peft counts as one, by the
            weight that they apply together. Otherwise its base layer and factors count apart.
        backend: one of `available_backends`, or "auto" for the best.
        group: a process group over which DDP averages gradients. Each rank then computes a share
            of the layers, and all must call the regularizer together.
    """

    _turns: Turns | None = None  # until `every` is above 1, and in pickles before format 4

    def __init__(
        self,
        model: nn.Module,
        bounds: GivenBounds = None,
        *,
        strength: float = 0.01,
        every: int = 1,
        weighting: Weighting = "log",
        layers: Selection = "*",
        exclude: Selection = (),
        merge_adapters: bool = False,
        backend: BackendName = "auto",
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(
            model, strength=strength, layers=layers, exclude=exclude, merge_adapters=merge_adapters
        )
        self.every = every
        if weighting not in get_args(Weighting):
            raise ValueError(f"weighting must be 'log', 'scaled' or 'sum', not {weighting!r}.")
        specs = _specs(model, self._sites, bounds, may_follow=weighting == "log")
        self._job = Job(specs, weighting, checked_backend(backend))
        self._split = None if group is None else Split.of(group, self._job, self._weights())

    @property
    def every(self) -> int:
        return 1 if self._turns is None else self._turns.every

    @every.setter
    def every(self, every: int) -> None:
        every = checked_count(every, "every", least=1)
        if self._turns is not None:
            self._turns.set(every, self._turns.wait)  # the last turn has paid for that wait
        elif every > 1:
            self._turns = Turns(every)

    def resume(self, calls: int) -> None:
        """Puts the turns of `every` where they are after this many training calls."""
        calls = checked_count(calls, "calls", least=0)
        if self._turns is not None:
            self._turns = Turns(self.every, -calls % self.every)

    @property
    def bounds(self) -> dict[str, tuple[float, float] | None]:
        """Each covered layer's (A, B), by name; None where they follow the layer."""
        pairs = zip(self.names, self._job.specs, strict=True)
        return {name: None if spec.follows else spec.bounds for name, spec in pairs}

    @property
    def backends(self) -> list[str]:
        """The back end that a call would use now, for each device and dtype."""
        return [choice.name for choice in self._choices()]

    @property
    def tiles(self) -> list[dict[str, int] | None]:
        """For each of `backends`, the shape that tuning chose; None if nothing was timed."""
        return [choice.tiles._asdict() if choice.tiles else None for choice in self._choices()]

    def _choices(self) -> list[Choice]:
        weights, choices = self._weights(), []
        for part in parts_of(self._job, weights):
            name = "torch" if part.route == "reference" else self._job.backend
            first = weights[part.indices[0]]
            choices.append(
                part.program.choice
                if part.program
                else Choice(resolve(name, first.device, first.dtype))
            )
        return choices

    def __call__(self) -> Tensor:
        """`strength` times the weighted sum of the layers' R."""
        if self._turns is None or not self._turns.thins:
            return self._total(self._factor())
        self._watched().check()
        return self._times_strength(self._turns.term(self._total, self._sites))

    def per_layer(self) -> Tensor:
        """Each layer's R, unweighted and differentiable; at its own scale if its bounds follow it.

        It is computed at each call, whatever `every` is, and not split among a group's ranks.
        """
        return evaluate(self._job.by_layer(), self._weights())

    def _total(self, strength: float | Tensor = 1.0) -> Tensor:
        if self._split is not None:
            return self._split.evaluate(self._weights(), strength)
        return evaluate(self._job, self._weights(), strength)

    def _settings(self) -> str:
        job = self._job
        first = super()._settings() + (f", every={self.every}" if self.every > 1 else "")
        ranks = f", split among {len(self._split.assignments)} ranks" if self._split else ""
        return f"{first}, weighting={job.output!r}, backend={job.backend!r}{ranks}"

    def _describe(self, index: int) -> str:
        spec = self._job.specs[index]
        bounds = "follow its scale" if spec.follows else tuple(spec.bounds)
        pull = "" if spec.pull == 1 else f", {spec.pull:g} x strength"
        reason = " before a batch norm" if pull and not spec.follows else ""
        return f"{super()._describe(index)}{reason}, bounds {bounds}{pull}"


def _specs(
    model: nn.Module, layers: Sequence[Layer], bounds: GivenBounds, may_follow: bool
) -> tuple[LayerSpec, ...]:
    given, normalised = given_bounds(layers, bounds), normalised_layers(model)
    specs = []
    for index, layer in enumerate(layers):
        spec = LayerSpec(layer.label, layer.geometry, given.get(index) or DEFAULT_BOUNDS)
        gain_is_free = layer.outermost in normalised and not layer.standardises
        if may_follow and index not in given and gain_is_free:
            spec = spec._replace(pull=NORMALISED_PULL)
        elif may_follow and given.get(index) is None:
            spec = spec._replace(follows=True, pull=FOLLOWING_PULL)
        specs.append(spec)
    return tuple(specs)
