"""The frame penalty of a whole model."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from frame_kernels import backends
from frame_kernels.base import Regularizer
from frame_kernels.dispatch import evaluate, parts_of
from frame_kernels.gain import normalised_layers
from frame_kernels.job import DEFAULT_BOUNDS, BackendName, Bounds, Job, Term
from frame_kernels.layers import Selection, Site, check_rule, matches
from frame_kernels.ranks import Split
from frame_kernels.validation import checked_backend, checked_bounds

GivenBounds = tuple[float, float] | Mapping[Any, tuple[float, float] | None] | None
Weighting = Literal["log", "scaled", "sum"]

# What multiplies the strength on a layer with no given bounds; docs/defaults.md has the runs.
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
        weighting: "scaled" divides each layer's R by its rows x lags; "log" takes log1p of that,
            so that no layer can overpower the task; "sum" adds the R as they are.
        layers: which layers to cover, by name pattern, type or predicate.
        exclude: which of those to leave out.
        backend: one of `available_backends`, or "auto" for the best.
        group: a process group over which DDP averages gradients. Each rank then computes a share
            of the layers, and all must call the regularizer together.
    """

    def __init__(
        self,
        model: nn.Module,
        bounds: GivenBounds = None,
        *,
        strength: float = 0.01,
        weighting: Weighting = "log",
        layers: Selection = "*",
        exclude: Selection = (),
        backend: BackendName = "auto",
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(model, strength=strength, layers=layers, exclude=exclude)
        if weighting not in get_args(Weighting):
            raise ValueError(f"weighting must be 'log', 'scaled' or 'sum', not {weighting!r}.")
        terms = _terms(model, self._sites, bounds, may_follow=weighting == "log")
        self._job = Job(terms, weighting, checked_backend(backend))
        self._layers_job = self._job._replace(output="layers")
        self._split = None if group is None else Split(group, self._job, self._weights())

    @property
    def bounds(self) -> dict[str, tuple[float, float] | None]:
        """Each covered layer's (A, B), by name; None where they follow the layer."""
        pairs = zip(self.names, self._job.terms, strict=True)
        return {name: None if term.follows else term.bounds for name, term in pairs}

    @property
    def backends(self) -> list[str]:
        """The back ends that a call would use now: one for each device and dtype."""
        weights = self._weights()
        names = []
        for part in parts_of(self._job, weights):
            if part.route == "sharded" and part.job.backend == "auto":
                names.append(backends.available_backends(weights[part.indices[0]].device)[0])
            elif part.route == "sharded":
                names.append(part.job.backend)
            else:
                names.append(part.program.backend if part.program else "torch")
        return names

    def __call__(self) -> Tensor:
        """`strength` times the weighted sum of the layers' R."""
        if self._split is not None:
            return self._split.evaluate(self._weights(), self._factor())
        return evaluate(self._job, self._weights(), self._factor())

    def per_layer(self) -> Tensor:
        """Each layer's R, unweighted and differentiable; at its own scale if its bounds follow it.

        It is not split among a group's ranks.
        """
        return evaluate(self._layers_job, self._weights())

    def _settings(self) -> str:
        job = self._job
        ranks = f", split among {len(self._split.shares)} ranks" if self._split else ""
        return f"{super()._settings()}, weighting={job.output!r}, backend={job.backend!r}{ranks}"

    def _describe(self, index: int) -> str:
        term = self._job.terms[index]
        bounds = "follow its scale" if term.follows else tuple(term.bounds)
        pull = "" if term.pull == 1 else f", {term.pull:g} x strength"
        reason = " before a batch norm" if pull and not term.follows else ""
        return f"{super()._describe(index)}{reason}, bounds {bounds}{pull}"


def _terms(
    model: nn.Module, sites: Sequence[Site], bounds: GivenBounds, may_follow: bool
) -> tuple[Term, ...]:
    given, normalised = _given_bounds(sites, bounds), normalised_layers(model)
    terms = []
    for index, site in enumerate(sites):
        term = Term(site.label, site.geometry, given.get(index) or DEFAULT_BOUNDS)
        if may_follow and index not in given and site.module in normalised:
            term = term._replace(pull=NORMALISED_PULL)
        elif may_follow and given.get(index) is None:
            term = term._replace(follows=True, pull=FOLLOWING_PULL)
        terms.append(term)
    return tuple(terms)


def _given_bounds(sites: Sequence[Site], bounds: GivenBounds) -> Mapping[int, Bounds | None]:
    """By the site's index, for the sites that `bounds` names."""
    if bounds is None:
        return {}
    if not isinstance(bounds, Mapping):
        return dict.fromkeys(range(len(sites)), checked_bounds(bounds))
    chosen: dict[int, Bounds | None] = {}
    for rule, pair in bounds.items():
        check_rule("bounds", rule, [site.name for site in sites])
        checked = None if pair is None else checked_bounds(pair, f"bounds[{rule!r}]")
        taken = [i for i, site in enumerate(sites) if i not in chosen and matches(rule, site)]
        if not taken and rule != "*":
            raise ValueError(
                f"bounds[{rule!r}] applies to no layer; a layer takes its first match, "
                "so put narrower rules first."
            )
        chosen |= dict.fromkeys(taken, checked)
    return chosen


def absolute_bounds(sites: Sequence[Site], bounds: GivenBounds) -> list[Bounds]:
    """Each site's own, or else the default ones."""
    given = _given_bounds(sites, bounds)
    return [given.get(index) or DEFAULT_BOUNDS for index in range(len(sites))]
