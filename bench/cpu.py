"""CPU speed on every model, beside the baselines: ``python -m bench.cpu``.

Times are of forward plus backward in float32. Each model's result is saved when it is known.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from bench.common import baselines, measure
from bench.common.models import HELD_OUT, MODELS
from bench.common.tables import markdown, milliseconds, plot_ratios
from frame_kernels.backends.cpu_methods import product_operations
from frame_kernels.core.geometry import bank_of
from frame_kernels.model.selection import find_layers

OTHERS = {"compiled": "compiled", "im2col": "im2col", "flattened": baselines.INEXACT}


def operations(model: nn.Module) -> tuple[float, float]:
    """The floating-point operations of the kernel's products, and the share of one-tap layers."""
    banks = [bank_of(layer.weight().shape, layer.geometry) for layer in find_layers(model)]
    counts = list(map(product_operations, banks))
    one_tap = sum(count for count, bank in zip(counts, banks, strict=True) if bank.tap_count == 1)
    return sum(counts), one_tap / sum(counts)


def time_model(name: str, seconds: float, others: Sequence[str]) -> dict[str, Any]:
    torch.manual_seed(0)
    torch.compiler.reset()
    model = MODELS[name]()
    penalties = measure.penalties(model, ["cpu", "torch"])
    penalties["compiled"] = torch.compile(penalties["self-convolution"], dynamic=False)
    keys = ["cpu", "torch", *baselines.SELF_CONVOLUTIONS, *(OTHERS[name] for name in others)]
    calls = {key: measure.forward_backward(penalties[key], model) for key in keys}
    # The ceiling, timed in the same turns: oneDNN on a convolution that suits it.
    images = torch.randn(16, 256, 30, 30).to(memory_format=torch.channels_last)
    filters = torch.randn(256, 256, 3, 3).to(memory_format=torch.channels_last)
    times = measure.compare(calls | {"peak": lambda: F.conv2d(images, filters)}, seconds)
    peak = 2 * 16 * 28 * 28 * filters.numel() / times.pop("peak")
    flops, one_tap = operations(model)
    return {"seconds": times, "flops": flops, "one_tap": one_tap, "peak_flops": peak}


def report(results: dict[str, Any], folder: Path) -> str:
    rows, slower, ratios = [], [], {}
    for name in (name for name in MODELS if name in results):
        result, label = results[name], f"{name} (held out)" if name in HELD_OUT else name
        times = result["seconds"]
        ours, eager = times["cpu"], min(times[key] for key in baselines.SELF_CONVOLUTIONS)
        ratios[label] = {'"cpu"': eager / ours, '"torch"': eager / times["torch"]}
        others = {x: f"{times[key] / eager:.2f}x" for x, key in OTHERS.items() if key in times}
        slower += [{"Over the self-convolution": label} | others] * bool(others)
        rows.append(
            {
                "Model": label,
                '"cpu", ms': milliseconds(ours),
                "Self-convolution": f"{eager / ours:.1f}x",
                '"torch" over self-convolution': f"{eager / times['torch']:.1f}x",
                "Share of peak": f"{result['flops'] / ours / result['peak_flops']:.0%}",
                "Linear and 1x1": f"{result['one_tap']:.0%}",
            }
        )
    label = "speed over the self-convolution"
    plot_ratios(ratios, label, measure.hardware(), folder / "cpu.png")
    peaks = [result["peak_flops"] / 1e9 for result in results.values()]
    heading = f"{measure.hardware()}; peak {min(peaks):.0f} to {max(peaks):.0f} GFLOP/s"
    return "\n\n".join([heading, *(markdown(table) for table in (rows, slower) if table)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=3, help="for each contender")
    parser.add_argument(
        "--others", nargs="*", choices=OTHERS, default=list(OTHERS), help="baselines"
    )
    parser.add_argument("--output", type=Path, default=Path("results/cpu"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / "cpu.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in options.models:
        results[name] = time_model(name, options.seconds, options.others)
        path.write_text(json.dumps(results, indent=1))
        print(f"{name}: {milliseconds(results[name]['seconds']['cpu'])} ms", flush=True)
    print(report(results, options.output))


if __name__ == "__main__":
    main()
