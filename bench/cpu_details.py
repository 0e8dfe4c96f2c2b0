"""The training step, threads, memory, scaling and interfaces: ``python -m bench.cpu_details``."""

import argparse
import copy
import os
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import frame_kernels as fk
from bench.common import baselines, measure, resnets
from bench.common.measure import Call, compare, forward_backward
from bench.common.models import MODELS
from bench.common.tables import markdown, milliseconds
from frame_kernels.core.geometry import bank_of
from frame_kernels.core.job import DEFAULT_BOUNDS
from frame_kernels.core.reference import hinge
from frame_kernels.model.selection import find_layers
from frame_kernels.runtime import parts

Rows = Iterator[dict[str, object]]


def ours(model: nn.Module) -> Call:
    return forward_backward(fk.FrameRegularizer(model, backend="cpu"), model)


def training_step(seconds: float) -> Rows:
    model = resnets.resnet34()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    images, labels = torch.randn(128, 3, 32, 32), torch.randint(10, (128,))
    regularizer = fk.FrameRegularizer(model)

    def step(regularized: bool) -> None:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        (loss + regularizer() if regularized else loss).backward()
        optimizer.step()

    calls: dict[str, Call] = {
        "step": partial(step, False),
        "with": partial(step, True),
        "alone": ours(model),
    }
    times = compare(calls, 10 * seconds)
    yield {
        "ResNet-34 step at batch 128, ms": milliseconds(times["step"]),
        "Regularizer alone": f"{times['alone'] / times['step']:.1%}",
        "Added to the step": f"{times['with'] / times['step'] - 1:.1%}",
    }


def threads(seconds: float) -> Rows:
    def with_threads(count: int, call: Call) -> None:
        torch.set_num_threads(count)
        call()

    before = torch.get_num_threads()
    for name, build in {"ResNet-34": resnets.resnet34, "ResNet-50": resnets.resnet50}.items():
        call = ours(build())
        times = compare({str(n): partial(with_threads, n, call) for n in (1, 2)}, seconds)
        yield {"Model": name, "Two threads over one": f"{times['1'] / times['2']:.2f}x"}
    torch.set_num_threads(before)


def memory(seconds: float) -> Rows:
    builds = {"ResNet-34": resnets.resnet34, "WRN-28-10": resnets.wide_resnet_28_10}
    for name, build in builds.items():
        model = build()
        peaks = {
            key: measure.peak_memory(forward_backward(penalty, model), model)
            for key, penalty in measure.penalties(model, ["cpu", "torch"]).items()
        }
        yield {"Peak MB": name} | {key: f"{peak / 1e6:,.0f}" for key, peak in peaks.items()}


def scaling(seconds: float) -> Rows:
    def stack(count: int, inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(*(nn.Conv2d(inputs, outputs, 3) for _ in range(count)))

    pairs = {
        "layers: 4 to 40 of 16 channels": (stack(4, 16, 16), stack(40, 16, 16)),
        "layers: 4 to 40 of 256 channels": (stack(4, 256, 256), stack(40, 256, 256)),
        "arithmetic: 256 to 552 channels": (stack(1, 256, 256), stack(1, 552, 552)),
        "arithmetic: 256 to 2,560 outputs": (stack(1, 256, 256), stack(1, 256, 2560)),
    }
    for name, (small, large) in pairs.items():
        times = compare({"small": ours(small), "large": ours(large)}, seconds / 2)
        yield {"Ten times the": name, "Time": f"{times['large'] / times['small']:.1f}x"}


def instruction_sets(seconds: float) -> Rows:
    def forced(name: str, call: Call, cache: dict[object, object]) -> None:
        with (
            mock.patch.dict(os.environ, FRAME_KERNELS_ISA=name),
            mock.patch.object(parts, "_cache", cache),
        ):
            call()

    call = ours(resnets.resnet34())
    names = fk.backends.native.load("_cpu").instruction_sets()
    times = compare({name: partial(forced, name, call, {}) for name in names}, seconds)
    yield {"ResNet-34, ms": ""} | {name: milliseconds(time) for name, time in times.items()}


def sixteen_bits(seconds: float) -> Rows:
    """At "high". The gradient's errors are against float64, beside that from float16 operands."""

    def at_high(call: Call) -> None:
        torch.set_float32_matmul_precision("high")
        call()
        torch.set_float32_matmul_precision("highest")

    def gradient(model: nn.Module, run: Callable[[Call], object] = lambda call: call()) -> Tensor:
        run(ours(model))
        return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])

    builds: dict[str, Callable[[], nn.Module]] = {
        name: MODELS[name] for name in ("ResNet-34", "ResNet-50", "ConvNeXt-T", "DenseNet-121")
    }
    builds["Pretrained ResNet-18"] = partial(timm.create_model, "resnet18.a1_in1k", pretrained=True)
    for name, build in builds.items():
        model = build()
        calls = {
            key: forward_backward(baselines.regularizer(model, baselines.GRAMS[key]), model)
            for key in baselines.SELF_CONVOLUTIONS
        }
        times = compare(
            calls | {"full": ours(model), "high": partial(at_high, ours(model))}, seconds
        )
        full, high = times.pop("full"), times.pop("high")
        exact = gradient(copy.deepcopy(model).double())
        rounded = [gradient(model, at_high), gradient(copy.deepcopy(model).half().double())]
        own, theirs = ((x - exact).norm() / exact.norm() for x in rounded)
        yield {
            "Model": name,
            '"high", ms': milliseconds(high),
            "Over float32": f"{full / high:.2f}x",
            "Over the self-convolution": f"{min(times.values()) / high:.1f}x",
            "Error": f"{own:.1e}",
            "With float16": f"{theirs:.1e}",
        }


def weightings(seconds: float) -> Rows:
    """What the ceiling and following bounds add to the time of the same model under "scaled"."""
    for name in ("ResNet-34", "ResNeXt-50", "MobileNetV3", "ConvNeXt-T", "ViT-B16", "Tiny"):
        model = MODELS[name]()
        row: dict[str, object] = {'"log" over "scaled"': name}
        for backend in ("cpu", "torch"):
            calls: dict[str, Call] = {
                key: forward_backward(
                    fk.FrameRegularizer(model, weighting=key, backend=backend), model
                )
                for key in ("log", "scaled")
            }
            times = compare(calls, seconds)
            row[backend] = f"{times['log'] / times['scaled'] - 1:+.1%}"
        yield row


def interfaces(seconds: float) -> Rows:
    for channels in (16, 384):
        layer = nn.Conv2d(channels, channels, 3)
        modes: dict[str, Callable[[measure.Penalty], Call]] = {
            "No gradient": torch.no_grad(),
            "Gradient": partial(forward_backward, model=layer),
        }
        for name, functions in _interfaces(layer).items():
            row: dict[str, object] = {"Interface": name, "3x3 layer": f"{channels} channels"}
            for mode, wrap in modes.items():
                times = compare({key: wrap(f) for key, f in functions.items()}, seconds / 4)
                own = times.pop("ours")
                row[f"{mode}, ms"] = f"{milliseconds(own)} ({min(times.values()) / own:.1f}x)"
            yield row


def _interfaces(layer: nn.Conv2d) -> dict[str, dict[str, Callable[[], Tensor]]]:
    """Each of ours, and the same by self-convolution."""
    weight, regularizer = layer.weight, fk.FrameRegularizer(layer, DEFAULT_BOUNDS)
    bank = bank_of(weight.shape, find_layers(layer)[0].geometry)

    def usual(gram: str, finish: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return finish(*baselines.row_sums(baselines.GRAMS[gram](bank, weight)))

    def penalty(diagonal: Tensor, radius: Tensor) -> Tensor:
        return hinge(diagonal, radius, DEFAULT_BOUNDS).mean()

    def product(diagonal: Tensor, radius: Tensor) -> Tensor:
        return (diagonal * radius).sum()

    interfaces: dict[str, tuple[Callable[[], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
        "`FrameRegularizer`": (regularizer, penalty),
        "The same, with no bounds": (fk.FrameRegularizer(layer), penalty),
        "The same, with (0, B)": (fk.FrameRegularizer(layer, (0, 0.5)), penalty),
        "`per_layer`": (lambda: regularizer.per_layer().sum(), penalty),
        "`frame_penalty`": (lambda: fk.frame_penalty(weight), penalty),
        "`gram_row_sums`": (lambda: product(*fk.gram_row_sums(weight)), product),
    }
    return {
        name: {"ours": own} | {g: partial(usual, g, finish) for g in baselines.SELF_CONVOLUTIONS}
        for name, (own, finish) in interfaces.items()
    }


SECTIONS = {
    section.__name__: section
    for section in (
        training_step,
        threads,
        memory,
        scaling,
        instruction_sets,
        sixteen_bits,
        weightings,
        interfaces,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--seconds", type=float, default=2, help="for each contender")
    options = parser.parse_args()
    print(measure.hardware())
    for name in options.sections:
        torch.manual_seed(0)
        print(f"\n{markdown(list(SECTIONS[name](options.seconds)))}", flush=True)


if __name__ == "__main__":
    main()
