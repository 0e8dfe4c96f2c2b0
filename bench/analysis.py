"""Times the analysis tools and the rival regularizers: ``python -m bench.analysis``."""

import argparse
import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torchvision
from torch import Tensor, nn

import frame_kernels as fk
from bench.common import baselines, resnets
from bench.common.measure import Call, forward_backward
from frame_kernels.core import timing
from frame_kernels.core.geometry import bank_of
from frame_kernels.model.selection import find_layers

_LONG = 3.0  # seconds; a longer call is timed once


def seconds(call: Call, repeats: int = 5) -> float:
    """The fastest of several calls."""
    times: list[float] = []
    while len(times) < repeats and sum(times) < _LONG:
        times.append(timing.seconds(call))
    return min(times)


def step(penalty: Callable[[], Tensor], model: nn.Module) -> Call:
    """The penalty and its gradient, after a first call that plans and warms up."""
    call = forward_backward(penalty, model)
    call()
    return call


def usual_orthogonal_convolutions(model: nn.Module, channels_last: bool) -> Callable[[], Tensor]:
    """One self-convolution per layer, under plain autograd."""
    layers = [(s.weight(), bank_of(s.weight().shape, s.geometry)) for s in find_layers(model)]

    def penalty() -> Tensor:
        norms = []
        for weight, bank in layers:
            z = baselines.self_convolution(bank, weight, channels_last)
            identity = torch.zeros_like(z)
            identity[..., bank.lags // 2] = torch.eye(bank.rows)
            norms.append(torch.linalg.vector_norm(z - identity))
        return torch.stack(norms).sum()

    return penalty


def aol(layer: nn.Conv2d) -> Tensor:
    diagonal, radius = fk.gram_row_sums(layer.weight, side="input")
    return layer.weight * (diagonal + radius).rsqrt()[:, None, None]


def layer_calls(inputs: int, outputs: int, size: int) -> Iterator[tuple[str, Call]]:
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="circular").requires_grad_(False)
    yield "certified_bounds", partial(fk.certified_bounds, layer)
    yield "frame_bounds", partial(fk.frame_bounds, layer, size)
    yield "reconstruct", partial(fk.reconstruct, layer, layer(torch.randn(8, inputs, size, size)))
    yield "AOL rescaling", partial(aol, layer)
    yield (
        "project_",
        lambda: fk.project_(copy.deepcopy(layer).requires_grad_(), (0, 0.25), progress=False),
    )


def model_calls(model: nn.Module, size: int) -> Iterator[tuple[str, Call]]:
    yield "frame_report", partial(fk.frame_report, model, progress=False)
    example = torch.zeros(1, 3, size, size)
    yield "frame_report, exact", partial(fk.frame_report, model, example, progress=False)
    for rival in (
        fk.HypersphericalEnergy,
        fk.WeightOrthogonalization,
        fk.SRIP,
        fk.OrthogonalConvolutions,
        fk.FlattenedFrameRegularizer,
    ):
        yield rival.__name__, step(rival(model), model)
    yield "lipschitz_bound", partial(fk.lipschitz_bound, model, example)
    yield "init_tight_frame_", partial(fk.init_tight_frame_, model)


def time_features() -> None:
    small_model = resnets.CifarResNet(16, (16, 32, 64), (3, 3, 3))
    print(f"{'milliseconds':28}{'small':>10}{'large':>10}")
    for small, large in [
        (layer_calls(16, 32, 32), layer_calls(256, 512, 14)),
        (model_calls(small_model, 32), model_calls(torchvision.models.resnet50(), 224)),
    ]:
        for (name, first), (_, second) in zip(small, large, strict=True):
            print(f"{name:28}{1e3 * seconds(first):10.2f}{1e3 * seconds(second):10.1f}", flush=True)


def time_orthogonal_convolutions() -> None:
    model = resnets.resnet34()
    ours = fk.OrthogonalConvolutions(model, strength=1)
    own_time = seconds(step(ours, model))
    print(f"Orthogonal convolutions, CIFAR ResNet-34: {1e3 * own_time:.0f} ms")
    for channels_last in (False, True):
        usual = usual_orthogonal_convolutions(model, channels_last)
        with torch.no_grad():
            torch.testing.assert_close(ours(), usual(), rtol=1e-3, atol=0)
        other = seconds(step(usual, model))
        print(
            f"  self-convolution, {channels_last=}: {1e3 * other:.0f} ms, {other / own_time:.1f}x"
        )


def main() -> None:
    parts = {"features": time_features, "orthogonal": time_orthogonal_convolutions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for part in [only] if only else parts:
        parts[part]()


if __name__ == "__main__":
    main()
