"""What ``group=`` saves: ``python -m bench.split [--ranks N]``, one CPU thread for each rank.

Times the regularizer's forward and backward on the slowest rank, its all-reduce included.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import frame_kernels as fk
from bench.common import resnets

MODELS = {"ResNet-34": resnets.resnet34, "ResNet-50": resnets.resnet50}


def seconds(model: nn.Module, regularizer: fk.FrameRegularizer) -> float:
    model.zero_grad()
    dist.barrier()
    start = time.perf_counter()
    regularizer().backward()
    slowest = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def work(rank: int, ranks: int, rounds: int, store: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    for name, build in MODELS.items():
        torch.manual_seed(0)
        model = build()
        both = [fk.FrameRegularizer(model, group=group) for group in (None, dist.group.WORLD)]
        times = [[seconds(model, each) for each in both] for _ in range(1 + rounds)][1:]
        whole, split = (1e3 * statistics.median(column) for column in zip(*times, strict=True))
        if rank == 0:
            print(f"{name}: whole {whole:.0f} ms, split {split:.0f} ms, {whole / split:.2f}x")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = (arguments.ranks, arguments.rounds, Path(folder, "store").as_uri())
        torch.multiprocessing.spawn(work, settings, arguments.ranks)  # type: ignore[attr-defined]


if __name__ == "__main__":
    main()
