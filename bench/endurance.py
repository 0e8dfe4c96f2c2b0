"""Resident memory over a long run: ``python -m bench.endurance [MODEL] [--steps N]``.

Each step is the regularizer's forward and backward at a new strength, and an optimizer step.
Exits with an error if the second half of the run needs more memory than the first.
"""

import argparse
import resource
import sys
from collections.abc import Callable

import torch
from torch import nn

import frame_kernels as fk
from bench.common.resnets import CifarResNet

MODELS: dict[str, Callable[[], nn.Module]] = {
    "resnet20": lambda: CifarResNet(16, (16, 32, 64), (3, 3, 3)),
    "wide-convolution": lambda: nn.Conv2d(2048, 2048, 3),
    "wide-linear": lambda: nn.Linear(25088, 4096),
}
_NOISE = 1.0  # MiB that the allocator may add of its own


def peak_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**20
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=MODELS, default="resnet20")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()
    if arguments.steps < 10:
        parser.error("--steps must be at least 10")

    model = MODELS[arguments.model]().to(arguments.device)
    regularizer = fk.FrameRegularizer(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    print(f"{arguments.model}, before the first step: peak {peak_mib(arguments.device):.1f} MiB")
    peaks = []
    for step in range(1, arguments.steps + 1):
        regularizer.strength = step / arguments.steps
        optimizer.zero_grad()
        regularizer().backward()
        optimizer.step()
        if step % (arguments.steps // 10) == 0:
            peaks.append(peak_mib(arguments.device))
            print(f"step {step:6}: peak {peaks[-1]:.1f} MiB", flush=True)
    if (growth := peaks[-1] - peaks[4]) > _NOISE:
        sys.exit(f"memory grew by {growth:.1f} MiB in the second half of the run")


if __name__ == "__main__":
    main()
