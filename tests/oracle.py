"""The penalty from a dense float64 Toeplitz matrix. It shares no code with the package."""

import itertools
import math
import random
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Case:
    shape: tuple
    stride: tuple | int = 1
    dilation: tuple | int = 1
    groups: int = 1
    transposed: bool = False
    side: str = "auto"

    @property
    def options(self):
        return {name: value for name, value in vars(self).items() if name != "shape"}

    def __str__(self):
        changed = [f"{k}={v}" for k, v in self.options.items() if v != getattr(Case, k)]
        return "-".join(["x".join(map(str, self.shape)), *changed]).replace(" ", "")

    def per_axis(self, value):
        return (value,) * (len(self.shape) - 2) if isinstance(value, int) else value

    def normal(self, seed=0, dtype=torch.float64):
        """Scaled so that rows fall on both sides of the default bounds."""
        generator = torch.Generator().manual_seed(seed)
        weight = torch.randn(self.shape, generator=generator, dtype=torch.float64)
        return (weight * 0.5 / math.sqrt(weight[0].numel())).to(dtype)

    def integers(self, seed=0, dtype=torch.float32):
        """Small integers: every sign is exact, and many entries of the Gram are exactly zero."""
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(-2, 3, self.shape, generator=generator).to(dtype)


def random_case(seed):
    rng = random.Random(seed)
    axes = rng.choice([0, 1, 1, 2, 2, 2, 3])
    longest, widest = [(0, 90), (9, 24), (7, 7), (3, 4)][axes]
    groups = rng.choice([1, 1, 1, 2, 3])
    return Case(
        (
            groups * rng.randint(1, widest),
            *(rng.randint(1, n) for n in [widest] + [longest] * axes),
        ),
        tuple(rng.choice([1, 1, 2, 3, 4]) for _ in range(axes)),
        tuple(rng.choice([1, 1, 1, 2, 3]) for _ in range(axes)),
        groups,
        rng.random() < 0.3,
        rng.choice(["auto", "auto", "auto", "input", "output"]),
    )


def row_sums(weight, case, size=torch.abs):
    """The diagonal and the radius, for the Gram rows of one cell of a circular grid."""
    kernel = case.shape[2:]
    stride, dilation = case.per_axis(case.stride), case.per_axis(case.dilation)
    # Outputs per axis: enough that no lag wraps around.
    grid = [2 * ((k - 1) * d // s) + 1 for k, s, d in zip(kernel, stride, dilation, strict=True)]
    places = list(itertools.product(*map(range, grid)))
    taps = list(itertools.product(*map(range, kernel)))

    def pixel(place, tap):
        axes = zip(place, tap, stride, dilation, grid, strict=True)
        return tuple((p * s + t * d) % (m * s) for p, t, s, d, m in axes)

    def phase(tap):
        return tuple(t * d % s for t, s, d in zip(tap, stride, dilation, strict=True))

    read = sorted({pixel(place, tap) for place in places for tap in taps})
    pixels = {position: index for index, position in enumerate(read)}
    selects = torch.zeros(len(taps), len(places), len(pixels), dtype=torch.float64)
    for (t, tap), (p, place) in itertools.product(enumerate(taps), enumerate(places)):
        selects[t, p, pixels[pixel(place, tap)]] = 1
    phases = [pixels[position] for position in dict.fromkeys(map(phase, taps))]

    diagonals, radii = [], []
    for block in weight.double().chunk(case.groups):
        filters, channels = block.shape[:2]
        matrix = torch.einsum("oct,tpq->opcq", block.reshape(filters, channels, -1), selects)
        matrix = matrix.reshape(filters * len(places), channels * len(pixels))
        outputs = [o * len(places) for o in range(filters)]
        inputs = [c * len(pixels) + q for c in range(channels) for q in phases]
        if case.transposed:
            matrix, inputs, outputs = matrix.T, outputs, inputs
        if case.side == "input" or (case.side == "auto" and len(inputs) <= len(outputs)):
            matrix, outputs = matrix.T, inputs
        gram = matrix[outputs] @ matrix.T
        own = torch.nn.functional.one_hot(torch.tensor(outputs), len(matrix)).bool()
        diagonals.append(gram[own])
        radii.append(size(gram.masked_fill(own, 0)).sum(1))
    return torch.cat(diagonals), torch.cat(radii)


def penalty(weight, case, bounds=(0.25, 0.5)):
    """R. With `bounds` None they follow the layer."""
    diagonal, radius = row_sums(weight, case)
    if bounds is None:
        scale = diagonal.mean() / 0.375
        return _mean_hinge(diagonal, radius, (0.25 * scale, 0.5 * scale)) / (scale + 0.01) ** 2
    return _mean_hinge(diagonal, radius, (bounds[0] or -math.inf, bounds[1]))


def _mean_hinge(diagonal, radius, bounds):
    below = (diagonal - radius - bounds[0]).clamp(max=0)
    above = (bounds[1] - diagonal - radius).clamp(max=0)
    return (below**2 + above**2).mean()


def entries_per_row(case):
    """Rows x lags: the places in one Gram row that some weight could fill."""
    kernel = case.shape[2:]
    axes = zip(kernel, case.per_axis(case.stride), case.per_axis(case.dilation), strict=True)
    lags = math.prod(2 * math.ceil(k * math.gcd(s, d) / s) - 1 for k, s, d in axes)
    return len(row_sums(torch.zeros(case.shape), case)[0]) // case.groups * lags


def log_term(weight, case, bounds):
    return torch.log1p(penalty(weight, case, bounds) / entries_per_row(case))


def distances(weight, case, centre):
    """Of each group's Gram from the centre times the identity, squared."""
    diagonal, radius = row_sums(weight, case, torch.square)
    return ((diagonal - centre) ** 2 + radius).view(case.groups, -1).sum(1)


def change(weight, case, a, b):
    """(a I - b V) W, with an a and a b for each group: V W is a quarter of the gradient of |V|²."""
    weight = weight.detach().cpu().double()
    _, gradient = value_and_gradient(lambda w: b @ distances(w, case, 0) / 4, weight)
    return (weight.unflatten(0, (case.groups, -1)).movedim(0, -1) * a).movedim(-1, 0).flatten(
        0, 1
    ) - gradient


def value_and_gradient(function, weight):
    weight = weight.detach().requires_grad_()
    value = function(weight)
    return value.detach(), torch.autograd.grad(value, weight)[0]


def expected(weight, case, bounds=(0.25, 0.5)):
    return value_and_gradient(lambda w: penalty(w, case, bounds), weight.cpu().double())


def error(actual, wanted):
    """Relative, in norm. NaN, so that every comparison fails, unless `actual` is finite."""
    assert actual.shape == wanted.shape
    actual, wanted = actual.detach().cpu().double(), wanted.detach().cpu().double()
    return ((actual - wanted).norm() / wanted.norm().clamp(min=1e-300)).item()
