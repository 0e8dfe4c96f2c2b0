"""Trains under the constraint, or times it. Repeat a training command after an interrupt, or start
it once for each core. The comparisons with orthogonium need the extra ``rivals``.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.common.measure import hardware
from bench.common.tables import markdown
from bench.constraint import speed, training
from bench.defaults.task import Setup
from bench.thesis import store
from bench.thesis.groups import spread
from bench.thesis.settings import digest
from bench.thesis.store import Record

RATES = (1e-3, 3e-3, 1e-2, 3e-2)


class Runs:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.setup = (
            options,
            Setup(options.data, torch.device("cpu"), options.precision),
        )

    def of(
        self, train: Callable[..., Record], seeds: Sequence[int], **settings: Any
    ) -> list[Record]:
        identity = settings | {"precision": self.setup.precision}
        return store.completed(
            {
                self.options.runs / f"{train.__name__}-seed{seed}-{digest(identity)}.json": partial(
                    train, self.setup, seed, **settings
                )
                for seed in seeds
            }
        )

    def row(self, train: Callable[..., Record], **settings: Any) -> dict[str, object]:
        records = self.of(train, self.options.seeds, **settings)
        row: dict[str, object] = dict(settings)
        for name in records[0]:
            values = [record[name] for record in records]
            extreme = {"least": min, "most": max}.get(name.split()[-1])
            row[name] = f"{extreme(values):.4f}" if extreme else spread(values, 2)
        return row

    def certified(self) -> Iterator[dict[str, object]]:
        """Each method gets the rate that is best for it on validation, with the first seed."""
        steps, first = self.options.steps, self.options.seeds[:1]
        for method in ("FrameConstraint", "orthogonium"):
            trials = {
                rate: self.of(training.certified, first, method=method, rate=rate, steps=steps)[0]
                for rate in RATES
            }
            rate = max(RATES, key=lambda rate: trials[rate]["validation"])
            yield self.row(training.certified, method=method, rate=rate, steps=steps)
            if method == "FrameConstraint":  # in less time than orthogonium takes
                yield self.row(training.certified, method=method, rate=rate, steps=3 * steps)

    def resnet(self) -> Iterator[dict[str, object]]:
        for bounds in (None, (0.25, 0.5)):
            yield self.row(training.resnet, bounds=bounds)

    def following(self) -> Iterator[dict[str, object]]:
        """One seed. Passes of None are the default."""
        for width, rate, passes in [
            (16, 3e-3, None),
            (48, 3e-3, None),
            (48, 3e-4, None),
            (48, 3e-3, 1),
        ]:
            for bounds in [(1, 1), (0.25, 0.5), (0, 0.5)]:
                settings = {"width": width, "rate": rate, "passes": passes, "bounds": bounds}
                (record,) = self.of(training.following, self.options.seeds[:1], **settings)
                yield settings | {name: f"{value:.3f}" for name, value in record.items()}

    def audio(self) -> Iterator[dict[str, object]]:
        yield self.row(training.audio, steps=self.options.steps)


def main(argv: Sequence[str] | None = None) -> None:
    timings = {part.__name__: part for part in (speed.step, speed.training_step, speed.projection)}
    parser = argparse.ArgumentParser("python -m bench.constraint", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="+", choices=["certified", "resnet", "following", "audio", *timings])
    add("--data", type=Path, help="CIFAR-10 as DATA/train/<class>/* and DATA/test/<class>/*")
    add("--runs", type=Path, default=Path("results/constraint"), help="(default: %(default)s)")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="(default: %(default)s)")
    add("--steps", type=int, default=2000, help="but for the ResNet (default: %(default)s)")
    add("--precision", choices=("bfloat16", "float32"), default="bfloat16", help="of the ResNet")
    options = parser.parse_args(argv)
    if options.data is None and {"certified", "resnet", "following"} & set(options.parts):
        parser.error("certified, resnet and following need --data")
    torch.manual_seed(0)
    print(hardware())
    for name in options.parts:
        part = timings.get(name) or getattr(Runs(options), name)
        print("\n" + markdown(list(part())), flush=True)
