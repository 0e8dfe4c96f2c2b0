"""The step beside the penalty, a training step beside orthogonium's, and `project_`."""

import copy
import math
from collections.abc import Iterator
from functools import partial
from statistics import fmean

import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import frame_kernels as fk
from bench.common import resnets
from bench.common.measure import Call, compare, forward_backward, peak_memory
from bench.common.tables import milliseconds
from bench.constraint.training import Certified
from examples import certified_classifier
from frame_kernels.core import timing
from frame_kernels.model.selection import find_layers

_WARM_UP, _STEPS = 16, 16

Row = dict[str, object]


def step() -> Iterator[Row]:
    """After Adam's updates on random images, with every layer at its upper bound from the start."""
    for name, start, rates in [
        ("ResNet-34", resnets.resnet34(), (1e-5, 3e-4)),
        ("ResNet-50", resnets.resnet50(), (1e-5,)),
        ("Small", resnets.small(16), (1e-5, 3e-3)),
    ]:
        fk.init_tight_frame_(start, (0.499, 0.499))
        for rate in rates:
            yield {"Model": name, "Rate": rate} | {
                str(bounds): _step_over_penalty(copy.deepcopy(start), bounds, rate)
                for bounds in [(0.5, 0.5), (0.25, 0.5), (0, 0.5)]
            }


def _step_over_penalty(model: nn.Module, bounds: tuple[float, float], rate: float) -> str:
    """Passes, time and peak memory. The penalty's memory is given with and without its gradient."""
    optimizer = torch.optim.Adam(model.parameters(), rate)
    constraint = fk.FrameConstraint(model, bounds)
    penalty = forward_backward(fk.FrameRegularizer(model), model)
    ours, theirs, passes = [], [], []
    for index in range(_WARM_UP + _STEPS):
        optimizer.zero_grad()
        F.cross_entropy(model(torch.randn(4, 3, 32, 32)), torch.randint(10, (4,))).backward()
        optimizer.step()
        seconds = timing.seconds(constraint.step)
        if index >= _WARM_UP:
            ours.append(seconds)
            passes.append(constraint.passes)
            theirs.append(timing.seconds(penalty))
    workspace = peak_memory(penalty, model)
    gradient = sum(layer.weight().nbytes for layer in find_layers(model))
    memory = max(peak_memory(constraint.step, model) for _ in range(8))
    return (
        f"{fmean(passes):.1f} passes, {fmean(ours) / fmean(theirs):.2f}x; "
        f"{memory / (workspace + gradient):.2f}x, {memory / workspace:.2f}x"
    )


def training_step() -> Iterator[Row]:
    def train(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        images = torch.rand(certified_classifier.BATCH, 32, 32, 3).permute(0, 3, 1, 2)
        labels = torch.randint(10, (len(images),))
        optimizer.zero_grad()
        certified_classifier.margin_loss(model(images), labels).backward()
        optimizer.step()

    calls: dict[str, Call] = {}
    for name in ("unconstrained", "FrameConstraint", "orthogonium"):
        task = Certified(recipe="adam", rate=0, steps=0, batch=0, orthogonium=name == "orthogonium")
        model = task.model()
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        if name == "FrameConstraint":
            fk.FrameConstraint(model, (1, 1), optimizer=optimizer)
        calls[name] = partial(train, model, optimizer)
    times = compare(calls, 3)
    for name, seconds in times.items():
        ratio = seconds / times["FrameConstraint"]
        yield {"Training step": name, "ms": milliseconds(seconds), "Over ours": f"{ratio:.2f}x"}


def projection() -> Iterator[Row]:
    """Halving a layer's top eigenvalue by rescaling moves it by 29%."""
    trained = timm.create_model("resnet18.a1_in1k", pretrained=True)
    halves = {
        layer.name: (0, fk.unbounded_grid_bounds(layer.module, tolerance=0.005).upper / 2)
        for layer in find_layers(trained)
    }
    for name, model, label, bounds in [
        ("Pretrained ResNet-18", trained, "(0, half the top eigenvalue)", halves),
        ("New ResNet-18", torchvision.models.resnet18(), "(1, 1)", (1, 1)),
        ("New ResNet-50", torchvision.models.resnet50(), "(0.25, 0.5)", (0.25, 0.5)),
        ("New MobileNetV2", torchvision.models.mobilenet_v2(), "(0.25, 0.5)", (0.25, 0.5)),
    ]:
        before = [layer.weight().detach().clone() for layer in find_layers(model)]
        seconds = timing.seconds(partial(fk.project_, model, bounds))  # type: ignore[arg-type]
        pairs = zip(before, find_layers(model), strict=True)
        moves = [(layer.weight().detach() - old).norm().item() for old, layer in pairs]
        norms = [old.norm().item() for old in before]
        yield {
            "Model": name,
            "Bounds": label,
            "Seconds": f"{seconds:.0f}",
            "Moved": f"{math.hypot(*moves) / math.hypot(*norms):.1%}",
            "Most for a layer": f"{max(a / b for a, b in zip(moves, norms, strict=True)):.1%}",
        }
