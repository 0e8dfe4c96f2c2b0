"""The ``frame-kernels`` command."""

import argparse
import dataclasses
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import torch
from rich.console import Console
from torch import Tensor, nn

from frame_kernels.core import timing
from frame_kernels.core.job import DEFAULT_BOUNDS, BackendName
from frame_kernels.core.validation import checked_bounds
from frame_kernels.regularizers.frame import FrameRegularizer
from frame_kernels.report.build import frame_report

_REPORT_EXTRA = ("timm", "torchvision", "safetensors", "matplotlib")
_TIMED_CALLS = 3


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    if missing := [name for name in _REPORT_EXTRA if not importlib.util.find_spec(name)]:
        sys.exit(
            f"frame-kernels: error: the report needs {', '.join(missing)}; "
            "install the package with its extra, as frame-kernels[report]."
        )
    try:
        _report(options)
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(f"frame-kernels: error: {error}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="frame-kernels")
    summary = "show how near each layer of a model is to a frame"
    commands = parser.add_subparsers(required=True, dest="command")
    add = commands.add_parser("report", help=summary, description=summary).add_argument
    add("model", help="a timm or torchvision name: resnet50.a1_in1k, torchvision/vgg16")
    add("--checkpoint", type=Path, metavar="FILE", help="weights in place of the pretrained ones")
    add("--exact", action="store_true", help="add each layer's exact spectrum")
    add(
        "--input-size",
        type=int,
        nargs="+",
        metavar="N",
        help="the image size for the spectra, if not the model's own; implies --exact",
    )
    add(
        "--plot",
        type=Path,
        nargs="?",
        const=Path("spectra.png"),
        metavar="FILE",
        help="draw the spectra (default: %(const)s); implies --exact",
    )
    add("--json", action="store_true", help="print JSON in place of the table")
    add(
        "--bounds",
        type=float,
        nargs=2,
        default=tuple(DEFAULT_BOUNDS),
        metavar=("A", "B"),
        help="for the penalty; A = 0 for an upper bound alone (default: %(default)s)",
    )
    add("--layers", nargs="+", default="*", metavar="PATTERN", help="cover only these layers")
    add("--exclude", nargs="+", default=(), metavar="PATTERN", help="leave these layers out")
    add("--backend", choices=get_args(BackendName), default="auto", help="for the penalty")
    add("--device", help="where the penalty runs (default: cuda if there is one, else cpu)")
    return parser


def _report(options: argparse.Namespace) -> None:
    from frame_kernels.cli import zoo

    bounds = checked_bounds(options.bounds, "--bounds")
    device = _checked_device(options.device)
    if options.plot:
        _check_plot_path(options.plot)
    name = zoo.resolve(options.model)
    model = zoo.load_model(name, options.checkpoint).to(device)
    example = None
    if options.exact or options.plot or options.input_size:
        example = _example(model, zoo.input_shape(name, model), options.input_size, device)
    settings: dict[str, Any] = {k: getattr(options, k) for k in ("layers", "exclude", "backend")}
    report = frame_report(model, example, bounds=bounds, **settings)
    seconds = _seconds(FrameRegularizer(model, bounds, **settings), model, device)
    report = dataclasses.replace(report, seconds=seconds)
    if options.json:
        print(report.to_json())
    elif sys.stdout.isatty():
        Console().print(report)
    else:
        print(report)
    if options.plot:
        report.plot(options.plot)
        print(f"Wrote {options.plot}", file=sys.stderr)


def _checked_device(text: str | None) -> torch.device:
    device = torch.device(text or ("cuda" if torch.cuda.is_available() else "cpu"))
    if (device.index or 0) >= torch.get_device_module(device).device_count():
        raise ValueError(f"this machine has no device {device}; use --device cpu.")
    return device


def _check_plot_path(path: Path) -> None:
    """Before the long work, not after it."""
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot {path} has no image suffix; use .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise ValueError(f"--plot {path} is in a folder that does not exist; create it first.")


def _example(
    model: nn.Module, usual: tuple[int, ...], size: list[int] | None, device: torch.device
) -> Tensor:
    channels, *usual_size = usual
    size = size or usual_size
    if len(size) not in (1, len(usual_size)) or min(size) < 1:
        raise ValueError(
            f"--input-size takes 1 or {len(usual_size)} positive integers, without batch and "
            f"channels; this model's own is {' '.join(map(str, usual_size))}."
        )
    example = torch.zeros(1, channels, *size * (len(usual_size) // len(size)), device=device)
    try:
        with torch.no_grad():
            model(example)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"the model cannot run on an input of shape {tuple(example.shape)}: {error}\n"
            "Give another --input-size, or leave out the exact spectra."
        ) from error
    return example


def _seconds(regularizer: FrameRegularizer, model: nn.Module, device: torch.device) -> float:
    """The fastest of a few calls of the penalty with its gradient; the first one plans."""
    model.requires_grad_()

    def call() -> None:
        model.zero_grad()
        regularizer().backward()

    return min(timing.seconds(call, device) for _ in range(_TIMED_CALLS))
