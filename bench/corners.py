"""Looks for layers on which we are slow: ``python -m bench.corners --seeds 1000 1300``.

Each seed is a random layer. "auto", "torch" and the plain forms take turns on it, forward and
backward. The plain forms are the self-convolution and the FFT, under autograd. The cost
estimates were fitted to seeds below 1,000.
"""

import argparse
import math
import random
import statistics
from collections.abc import Iterator
from functools import partial

from torch import nn

import frame_kernels as fk
from bench.common import baselines, measure
from bench.common.tables import markdown, milliseconds
from frame_kernels.core.geometry import Bank, bank_of
from frame_kernels.model.selection import find_layers

_MOST_ENTRIES = 4e6  # of a weight, and of its Gram
_HOPELESS = 300  # taps, from which a self-convolution takes seconds and has never won
_NOTICEABLE = 1e-3  # seconds

Row = dict[str, object]


def random_layer(seed: int) -> nn.Module:
    """Sizes are log-uniform: 1 to 2,048 channels, and 1 to 4,096 taps on one to three axes."""
    rng = random.Random(seed)

    def size(most: float) -> int:
        return int((most + 1) ** rng.random())

    while True:
        axes, taps = rng.choice([1, 1, 2, 2, 3]), size(4096)
        kernel = [max(1, round(taps ** (1 / axes) * rng.uniform(0.8, 1.25))) for _ in range(axes)]
        groups, stride = rng.choice([1, 1, size(2048)]), rng.choice([1, 1, size(min(kernel))])
        inputs, outputs = (groups * size(2048 // groups) for _ in range(2))
        kind = getattr(nn, f"Conv{rng.choice(['', '', '', 'Transpose'])}{axes}d")
        make = partial(kind, inputs, outputs, kernel, stride, groups=groups, bias=False)
        bank = bank_in(make(device="meta"))
        entries = (
            bank.groups * bank.rows * max(bank.columns * bank.tap_count, bank.rows * bank.lags)
        )
        if entries <= _MOST_ENTRIES and math.prod(kernel) <= 4096:
            layer: nn.Module = make()
            return layer


def bank_in(layer: nn.Module) -> Bank:
    (found,) = find_layers(layer)
    return bank_of(found.weight().shape, found.geometry)


def times_of(layer: nn.Module, seconds: float) -> dict[str, float]:
    """Of "auto", "torch" and the best plain form."""
    grams: dict[str, baselines.Gram] = {"FFT": baselines.fourier}
    if bank_in(layer).tap_count < _HOPELESS:
        grams |= {name: baselines.GRAMS[name] for name in baselines.SELF_CONVOLUTIONS}
    penalties: dict[str, measure.Penalty] = {
        "auto": fk.FrameRegularizer(layer),
        "torch": fk.FrameRegularizer(layer, backend="torch"),
    }
    penalties |= {name: baselines.regularizer(layer, gram) for name, gram in grams.items()}
    calls = {name: measure.forward_backward(x, layer) for name, x in penalties.items()}
    times = measure.compare(calls, seconds)
    return {"plain": min(times.pop(name) for name in grams)} | times


def search(seeds: range, seconds: float, shown: int) -> Iterator[list[Row]]:
    found = {seed: times_of(random_layer(seed), seconds) for seed in seeds}
    slow = {seed: times for seed, times in found.items() if times["plain"] > _NOTICEABLE}
    ratios = {
        other: {seed: times[other] / times["auto"] for seed, times in slow.items()}
        for other in ("plain", "torch")
    }
    yield [
        {
            'Time over "auto"': other,
            "Layers over 1 ms": len(slow),
            "Median": f"{statistics.median(ratios[other].values()):.1f}x",
            "Least": f"{min(ratios[other].values()):.2f}x",
            "Under the aim": f"{sum(x < aim for x in ratios[other].values())} under {aim:.2f}x",
        }
        for other, aim in [("plain", 2), ("torch", 1 / 1.2)]
    ]
    for other in ratios:
        yield [
            {"Seed": seed, "Layer": random_layer(seed), "ms": milliseconds(slow[seed]["auto"])}
            | {name: f"{ratios[name][seed]:.2f}x" for name in ratios}
            for seed in sorted(slow, key=ratios[other].__getitem__)[:shown]
        ]


def growth(seconds: float) -> Iterator[Row]:
    """Of the time of "auto" with ten times the taps."""
    for inputs, outputs in [(1, 64), (4, 4), (16, 16), (64, 64)]:
        layers = {
            taps: nn.Conv1d(inputs, outputs, taps) for taps in (4, 13, 40, 130, 400, 1300, 4000)
        }
        calls = {
            str(taps): measure.forward_backward(fk.FrameRegularizer(layer), layer)
            for taps, layer in layers.items()
        }
        times = measure.compare(calls, seconds)
        yield {"Channels": f"{inputs} to {outputs}"} | {
            f"{taps} to {10 * taps}": f"{times[str(10 * taps)] / times[str(taps)]:.1f}x"
            for taps in layers
            if 10 * taps in layers
        }


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.corners", description=__doc__)
    add = parser.add_argument
    add("--seeds", type=int, nargs=2, default=[1000, 1300], metavar=("FIRST", "END"))
    add("--seconds", type=float, default=0.05, help="for each contender on each layer")
    add("--shown", type=int, default=5, help="how many of the worst layers to list")
    options = parser.parse_args()
    print(measure.hardware())
    for rows in search(range(*options.seeds), options.seconds, options.shown):
        print("\n" + markdown(rows), flush=True)
    print("\n" + markdown(list(growth(4 * options.seconds))))


if __name__ == "__main__":
    main()
