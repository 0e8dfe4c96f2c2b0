"""The step beside the penalty, a training step beside orthogonium's, and `project_`."""

import copy
import math
from collections.abc import Iterator
from functools import partial

import timm
import torch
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

Row = dict[str, object]


def step() -> Iterator[Row]:
    models = {
        "ResNet-34": resnets.resnet34(),
        "ResNet-50": resnets.resnet50(),
        "Small": resnets.small(16),
    }
    for name, model in models.items():
        fk.init_tight_frame_(model, (0.371, 0.371))
        for layer in find_layers(model):  # as dense as in training, and still inside
            layer.weight().data += 1e-7 * torch.randn_like(layer.weight())
        calls: dict[str, Call] = {"penalty": forward_backward(fk.FrameRegularizer(model), model)}
        for bounds in [(0.375, 0.375), (0.25, 0.5), (0, 0.5)]:
            constraint = fk.FrameConstraint(copy.deepcopy(model), bounds)
            calls[str(bounds)] = constraint.step
        times = compare(calls, 2)
        memory = {label: peak_memory(call, model) for label, call in calls.items()}
        workspace = memory["penalty"]
        memory["penalty"] += sum(layer.weight().nbytes for layer in find_layers(model))  # gradient
        penalty = times.pop("penalty")
        yield {
            "Model": name,
            "Penalty": f"{milliseconds(penalty)} ms, {memory['penalty'] / 1e6:.3g} MB",
            "MB without its gradient": f"{workspace / 1e6:.3g}",
            "Passes": constraint.passes,
        } | {x: f"{times[x] / penalty:.2f}x, {memory[x] / memory['penalty']:.2f}x" for x in times}


def training_step() -> Iterator[Row]:
    images, labels = (
        torch.rand(certified_classifier.BATCH, 32, 32, 3).permute(0, 3, 1, 2),
        torch.randint(10, (64,)),
    )

    def train(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        certified_classifier.margin_loss(model(images), labels).backward()
        optimizer.step()

    calls: dict[str, Call] = {}
    for name in ("unconstrained", "FrameConstraint", "orthogonium"):
        task = Certified(recipe="adam", rate=0, steps=0, batch=0, orthogonium=name == "orthogonium")
        model = task.model()
        optimizer = torch.optim.Adam(model.parameters(), 1e-4)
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
