"""Trains one task with one penalty and one seed."""

import itertools
import math
import time
from collections.abc import Callable
from statistics import median
from typing import get_args

import torch
from torch import Tensor, nn

import frame_kernels as fk
from bench.defaults.task import Setup, Split, Task
from bench.thesis.methods import optimizer_of
from bench.thesis.store import Record
from frame_kernels.model.selection import find_layers

Penalty = Callable[[nn.Module], Callable[[], Tensor] | None]


def train(task: Task, penalty: Penalty, seed: int, setup: Setup) -> Record:
    """The run's figures; one that is not finite is None."""
    start = time.process_time()
    torch.manual_seed(seed)
    model = task.model().to(setup.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    regularizer = penalty(model)
    optimizer = optimizer_of(model, task.recipe, task.rate, task.decay)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, task.rate_factor)
    for loss in itertools.islice(task.losses(model, setup), task.steps):
        optimizer.zero_grad()
        (loss + regularizer() if regularizer else loss).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        figures = {"ratio": median_ratio(model)}
        for split in get_args(Split):
            torch.manual_seed(0)  # every run is scored on the same noise
            figures[split] = task.score(model.eval(), setup, split)
    figures["seconds"] = round(time.process_time() - start)
    return {name: round(x, 6) if math.isfinite(x) else None for name, x in figures.items()}


def median_ratio(model: nn.Module) -> float:
    """A layer's mean radius over its mean diagonal; the median over the layers that train."""
    ratios = []
    for layer in find_layers(model):
        if any(source.requires_grad for source in layer.sources()):
            diagonal, radius = fk.gram_row_sums(layer.weight(), **layer.geometry._asdict())
            ratios.append((radius.mean() / diagonal.mean()).item())
    return median(ratios)
