"""The training runs."""

import time
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import get_args

import torch
from torch import Tensor, nn

import frame_kernels as fk
from bench.common import resnets
from bench.defaults.images import OnImages
from bench.defaults.task import Setup, Split, Task
from bench.defaults.tasks import TASKS
from bench.thesis.data import SIDE, Images
from bench.thesis.methods import optimizer_of
from bench.thesis.store import Record
from examples import audio_encoder, certified_classifier

_SAMPLED_EVERY = 97  # steps


@dataclass(frozen=True, kw_only=True)
class Certified(OnImages):
    """The network and the loss of the example, from plain layers or from orthogonium's."""

    measure = "certified accuracy at 36/255, %"

    orthogonium: bool = False
    train_size: int = 45_000

    def model(self) -> nn.Module:
        if not self.orthogonium:
            return certified_classifier.network()
        from orthogonium.layers import AdaptiveOrthoConv2d, OrthoLinear

        convolution = partial(AdaptiveOrthoConv2d, padding_mode="zeros")
        return certified_classifier.network(convolution, OrthoLinear)

    def inputs(self, pixels: Tensor) -> Tensor:
        return pixels.permute(0, 3, 1, 2) / 255

    def loss(self, model: nn.Module, images: Images, setup: Setup) -> Tensor:
        return certified_classifier.margin_loss(model(self.inputs(images.pixels)), images.labels)

    def score(self, model: nn.Module, setup: Setup, split: Split) -> float:
        images: Images = getattr(self._data(setup), split)
        bound = fk.lipschitz_bound(model, torch.zeros(1, 3, SIDE, SIDE))
        with nn.utils.parametrize.cached():
            logits = torch.cat([model(self.inputs(part)) for part in images.pixels.split(500)])
        radii = fk.certified_radius(logits, images.labels, bound)
        return 100 * (radii > certified_classifier.RADIUS).double().mean().item()


def certified(setup: Setup, seed: int, method: str, rate: float, steps: int) -> Record:
    theirs = method == "orthogonium"
    batch = certified_classifier.BATCH
    task = Certified(recipe="adam", rate=rate, steps=steps, batch=batch, orthogonium=theirs)
    return _train(task, None if theirs else (1, 1), (), seed, setup)


def resnet(setup: Setup, seed: int, bounds: tuple[float, float] | None) -> Record:
    return _train(TASKS["small-adamw"], bounds, (nn.Linear,), seed, setup)


def following(
    setup: Setup,
    seed: int,
    width: int,
    rate: float,
    bounds: tuple[float, float],
    passes: int | None,
) -> Record:
    """The exact extremes over the convolutions, at a constant rate with no warm-up."""
    torch.manual_seed(seed)
    model, task = resnets.small(width), replace(TASKS["small-adamw"], batch=32)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    constraint = fk.FrameConstraint(
        model, bounds, optimizer=optimizer, exclude=nn.Linear, passes=passes
    )
    early, late, taken = [], [], []
    for step, loss in zip(range(1, 101), task.losses(model, setup), strict=False):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        taken.append(constraint.passes)
        if step in (1, 3, 10):
            early += _extremes(model, constraint.names)
        elif step in (30, 50, 75, 100):
            late += _extremes(model, constraint.names)
    record = {"steps 1 to 10, least": min(early), "steps 1 to 10, most": max(early)}
    return record | {
        "later, least": min(late),
        "later, most": max(late),
        "later, passes": fmean(taken[30:]),
    }


def audio(setup: Setup, seed: int, steps: int) -> Record:
    return audio_encoder.train(steps, seed)


def _train(
    task: Task,
    bounds: tuple[float, float] | None,
    exclude: tuple[type[nn.Module], ...],
    seed: int,
    setup: Setup,
) -> Record:
    torch.manual_seed(seed)
    model = task.model()
    optimizer = optimizer_of(model, task.recipe, task.rate, task.decay)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, task.rate_factor)
    names = (
        fk.FrameConstraint(model, bounds, optimizer=optimizer, exclude=exclude).names
        if bounds
        else []
    )
    sampled, seconds, losses = [], 0.0, task.losses(model, setup)
    for step in range(1, task.steps + 1):
        start = time.process_time()
        optimizer.zero_grad()
        next(losses).backward()
        optimizer.step()
        schedule.step()
        seconds += (time.process_time() - start) * (step > 1)  # the first reads the data
        if step % _SAMPLED_EVERY == 0:
            sampled += _extremes(model, names)
    record: Record = {"ms a step": 1e3 * seconds / (task.steps - 1)}
    if bounds:
        lowers, uppers, moves, *_ = zip(
            *fk.project_(model, bounds, exclude=exclude).values(), strict=True
        )
        record |= {
            "sampled least": min(sampled),
            "sampled most": max(sampled),
            "last move, %": 100 * max(moves),
        }
        record |= {"proved least": min(lowers), "proved most": max(uppers)}
    with torch.no_grad():
        return record | {x: task.score(model.eval(), setup, x) for x in get_args(Split)}


def _extremes(model: nn.Module, names: list[str]) -> list[float]:
    """Both of each layer, on a circular grid of 16 x 16 cells."""
    layers = [model.get_submodule(name) for name in names]
    return [
        x
        for layer in layers
        for x in fk.frame_bounds(layer, [16 * s for s in getattr(layer, "stride", ())])
    ]
