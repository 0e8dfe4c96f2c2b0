"""What ``every=`` saves at a small batch: ``python -m bench.small_batches``.

Times training steps of timm's ResNet-18 on 32x32 images, in float32 under SGD with momentum. Each
sample is the mean over whole cycles of every contender, as a median of single steps has no turn.
"""

import argparse
import math
from collections.abc import Sequence

import timm
import torch
import torch.nn.functional as F

import frame_kernels as fk
from bench.common import measure
from bench.common.tables import markdown, milliseconds

EVERY = (1, 4, 16)
STEPS = math.lcm(*EVERY)


def training(batch: int, every: int | None) -> measure.Call:
    """`STEPS` steps of a model of its own; with no penalty if `every` is None."""
    torch.manual_seed(0)
    model = timm.create_model("resnet18", num_classes=10)
    regularizer = None if every is None else fk.FrameRegularizer(model, every=every)
    # A tiny rate: a model that has learnt its one batch has denormal gradients, which are slow.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)
    x, y = torch.randn(batch, 3, 32, 32), torch.randint(10, (batch,))

    def call() -> None:
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            (loss if regularizer is None else loss + regularizer()).backward()
            optimizer.step()

    return call


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=20, help="for each contender")
    parser.add_argument("--precision", choices=("highest", "high"), default="highest")
    options = parser.parse_args(argv)
    torch.set_float32_matmul_precision(options.precision)
    calls = {"none": training(options.batch, None)}
    calls |= {f"every={every}": training(options.batch, every) for every in EVERY}
    times = measure.compare(calls, options.seconds)
    rows = [
        {
            "Penalty": name,
            "Step, ms": milliseconds(time / STEPS),
            "Ratio": f"{time / times['none']:.2f}",
            "Added": f"{time / times['none'] - 1:.0%}",
        }
        for name, time in times.items()
    ]
    print(f"{measure.hardware()}; batch {options.batch}\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()
