"""Speed and tightness of the proofs, and of the dual frame: ``python -m bench.certificates``.

It downloads four pretrained models, and needs the extra ``rivals``.
"""

import argparse
import math
import resource
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import timm
import torch
import torchvision
from torch import Tensor, nn

import frame_kernels as fk
from bench.common.measure import compare, hardware
from bench.common.tables import markdown, milliseconds
from frame_kernels.analysis.borders import Borders
from frame_kernels.analysis.flow import LinearMap
from frame_kernels.analysis.windows import Windows
from frame_kernels.core import timing
from frame_kernels.core.geometry import bank_of
from frame_kernels.model.example import convolution_calls
from frame_kernels.model.selection import find_layers

Row = dict[str, object]
IMAGE = torch.zeros(1, 3, 224, 224)
TIGHT = 1.1  # of the largest eigenvalue
_NETWORKS = {
    "resnet18": "resnet18.a1_in1k",
    "vgg16": "vgg16.tv_in1k",
    "mobilenet_v2": "mobilenetv2_100.ra_in1k",
}


def pretrained(name: str) -> nn.Module:
    model: nn.Module = timm.create_model(name, pretrained=True)
    return model.eval().requires_grad_(False)


def layers() -> Iterator[Row]:
    """Every layer of ResNet-50, against the exact spectrum of 32 x 32 cells."""
    modules: list[Any] = [layer.module for layer in find_layers(pretrained("resnet50.a1_in1k"))]
    uppers: dict[str, list[float]] = {}

    def run(name: str, function: Callable[[nn.Module], tuple[float, float]]) -> None:
        uppers[name] = [function(module)[1] for module in modules]

    functions: dict[str, Callable[[nn.Module], tuple[float, float]]] = {
        "certified_bounds": fk.certified_bounds,
        "unbounded_grid_bounds": fk.unbounded_grid_bounds,
        'method="gershgorin"': partial(fk.certified_bounds, method="gershgorin"),
    }
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    times = {name: timing.seconds(partial(run, name, f)) for name, f in functions.items()}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    exact = [fk.frame_bounds(x, [32 * s for s in getattr(x, "stride", ())]).upper for x in modules]
    for name, seconds in times.items():
        worst = max(bound / value for bound, value in zip(uppers[name], exact, strict=True))
        yield {
            "ResNet-50": name,
            "Seconds": f"{seconds:.2f}",
            "Worst upper bound over the exact one": f"{worst:.3f}",
            "Peak MB of the process": f"{peak:.0f}, from {before:.0f}",
        }


def gram_iteration(weight: Tensor, size: int, iterations: int) -> float:
    """Delattre et al. (2023): the largest eigenvalue on one circular grid, from above."""
    matrices = torch.fft.rfft2(weight, (size, size)).flatten(2).permute(2, 0, 1).contiguous()
    logarithms = torch.zeros(len(matrices))
    for _ in range(iterations):
        norms = torch.linalg.vector_norm(torch.view_as_real(matrices), dim=(1, 2, 3))
        matrices /= norms[:, None, None]
        matrices, logarithms = matrices.mH @ matrices, 2 * (logarithms + norms.log())
    logarithms += torch.linalg.vector_norm(torch.view_as_real(matrices), dim=(1, 2, 3)).log()
    return math.exp(logarithms.max().item() / 2 ** (iterations - 1))


def rivals() -> Iterator[Row]:
    """On one 3x3 layer of each width in ResNet-50. The rivals are tight only at stride 1."""
    from orthogonium.layers.conv.singular_values import get_conv_sv

    def orthogonium(layer: nn.Conv2d, mode: str, size: int, iterations: int) -> float:
        with mock.patch.object(layer, "padding_mode", mode):
            return float(get_conv_sv(layer, iterations, return_stab_rank=False, imsize=size)) ** 2

    def fewest(bound: Callable[[int], float], exact: float) -> Callable[[], float]:
        """With the fewest iterations that are as tight as we promise, which no user knows."""
        return partial(bound, next(n for n in range(1, 10) if bound(n) <= TIGHT * exact))

    for weights, model in [
        ("pretrained", pretrained("resnet50.a1_in1k")),
        ("random", torchvision.models.resnet50().requires_grad_(False)),
    ]:
        totals: dict[str, float] = {}
        calls = convolution_calls(model, IMAGE)
        for stage in range(1, 5):
            layer: Any = model.get_submodule(f"layer{stage}.1.conv2")
            (call,) = calls[layer]
            size = call.input[0] + 1  # the least circular grid that bounds the zero-padded layer
            exact = fk.frame_bounds(layer, size).upper
            times = compare(
                {
                    "certified_bounds, ms": partial(fk.certified_bounds, layer, call.input),
                    "Two-sided": partial(fk.unbounded_grid_bounds, layer),
                    "Gram iteration": fewest(partial(gram_iteration, layer.weight, size), exact),
                    "get_conv_sv": fewest(partial(orthogonium, layer, "circular", size), exact),
                },
                0.3,
            )
            totals = {name: totals.get(name, 0) + seconds for name, seconds in times.items()}
        (first, ours), *others = totals.items()
        ratios = {name: f"{seconds / ours:.1f}x" for name, seconds in others}
        yield {"Weights": weights, first: milliseconds(ours), **ratios}


def power_iteration(layer: LinearMap, *_: object) -> tuple[float, bool]:
    """The layer's own norm at its own size, from below."""
    weight, geometry = layer.weight, layer.geometry
    if layer.scale is not None:
        weight = weight * layer.scale.float().view(-1, *[1] * (weight.ndim - 1))
    if weight.ndim == 2:
        there, back, x = weight.mv, weight.T.mv, torch.randn(weight.shape[1])
    else:
        bank = bank_of(weight.shape, geometry)
        axes = Borders(bank, geometry, layer.padding).axes(layer.size) or []
        windows = Windows(bank, geometry, axes, weight.device)
        there, back = (
            partial(f, windows.filters(weight)) for f in (windows.forward, windows.adjoint)
        )
        x = torch.randn(1, bank.groups * bank.channels, windows.pixel_count)
    for _step in range(100):
        x = back(there(x / x.norm()))
    return math.sqrt(x.norm().item()), True


def networks() -> Iterator[Row]:
    """torchvision's models, with timm's weights for the same architectures."""
    for name, source in _NETWORKS.items():
        model = torchvision.models.get_model(name)
        for own, trained in zip(
            model.state_dict().values(), pretrained(source).state_dict().values(), strict=True
        ):
            own.copy_(trained.view_as(own))
        seconds = timing.seconds(partial(fk.lipschitz_bound, model, IMAGE))
        bound = fk.lipschitz_bound(model, IMAGE).value
        with mock.patch.object(LinearMap, "norm", power_iteration), torch.no_grad():
            exact = fk.lipschitz_bound(model, IMAGE).value
        excess = (bound / exact) ** (1 / len(find_layers(model))) - 1
        yield {
            "Network": name,
            "Bound": f"{bound:.3g}",
            "Over exact norms, for each layer": f"{excess:.1%}",
            "Seconds": f"{seconds:.1f}",
        }


def audio() -> Iterator[Row]:
    """Encoders with B / A of about 1.03, at 16 kHz."""
    for channels, kernel, stride, batch, seconds in [
        (256, 512, 128, 1, 8),
        (256, 512, 128, 8, 8),
        (128, 32, 8, 1, 8),
        (512, 16, 8, 4, 4),
        (256, 512, 128, 1, 1),
    ]:
        layer = nn.Conv1d(1, channels, kernel, stride, kernel - stride).requires_grad_(False)
        fk.init_tight_frame_(layer, (1, 1))
        layer.weight += torch.randn_like(layer.weight) * 0.005 / math.sqrt(kernel)
        x = torch.randn(batch, 1, 16_000 * seconds)
        y = layer(x)
        ours = partial(fk.reconstruct, layer, y, x.shape[-1])
        transpose = partial(torch.conv_transpose1d, y, layer.weight, None, stride, kernel - stride)
        times = compare({"ours": ours, "transpose": transpose}, 1)
        yield {
            "Encoder": f"{channels} x {kernel}, stride {stride}",
            "Input": f"{batch} x {seconds} s",
            "reconstruct, ms": milliseconds(times["ours"]),
            "Over one transposed convolution": f"{times['ours'] / times['transpose']:.1f}x",
            "Error": f"{(ours() - x).norm() / x.norm():.0e}",
        }


def main() -> None:
    parts = {part.__name__: part for part in (layers, rivals, networks, audio)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().only
    torch.manual_seed(0)
    print(hardware())
    for name in chosen:
        print("\n" + markdown(list(parts[name]())), flush=True)


if __name__ == "__main__":
    main()
