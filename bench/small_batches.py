"""What ``every=`` saves at a small batch: ``python -m bench.small_batches``.

Times training steps of timm's ResNet-18 on 32x32 images, in float32 under SGD with momentum. The
contenders take turns on one model, a cycle of 16 steps at a time. Each place in the cycle gets its
own median, as a median of all steps has no turn.
"""

import argparse
import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import timm
import torch
import torch.nn.functional as F

import frame_kernels as fk
from bench.common import measure
from bench.common.tables import markdown, milliseconds
from frame_kernels.core import timing

EVERY = (1, 4, 16)
STEPS = math.lcm(*EVERY)


def step_times(batch: int, cycles: int) -> dict[str, float]:
    torch.manual_seed(0)
    model = timm.create_model("resnet18", num_classes=10)
    # A tiny rate: a model that has learnt its one batch has denormal gradients, which are slow.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)
    x, y = torch.randn(batch, 3, 32, 32), torch.randint(10, (batch,))

    def step(regularizer: fk.FrameRegularizer | None) -> None:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        (loss if regularizer is None else loss + regularizer()).backward()
        optimizer.step()

    steps = {"none": partial(step, None)}
    steps |= {f"every={k}": partial(step, fk.FrameRegularizer(model, every=k)) for k in EVERY}
    times = [
        [[timing.seconds(call) for _ in range(STEPS)] for call in steps.values()]
        for _ in range(cycles)
    ]
    return dict(zip(steps, np.median(times, 0).mean(1), strict=True))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--cycles", type=int, default=15, help="for each contender")
    parser.add_argument("--precision", choices=("highest", "high"), default="highest")
    options = parser.parse_args(argv)
    torch.set_float32_matmul_precision(options.precision)
    times = step_times(options.batch, options.cycles)
    rows = [
        {
            "Penalty": name,
            "Step, ms": milliseconds(time),
            "Ratio": f"{time / times['none']:.2f}",
            "Added": f"{time / times['none'] - 1:.0%}",
        }
        for name, time in times.items()
    ]
    print(f"{measure.hardware()}; batch {options.batch}\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()
