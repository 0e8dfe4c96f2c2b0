"""The ``frame-kernels`` command."""

import argparse
import ast
import contextlib
import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from frame_kernels.cli import examples, models, output
from frame_kernels.cli.errors import explained
from frame_kernels.cli.source import Source
from frame_kernels.cli.user_models import UserModel
from frame_kernels.core import timing
from frame_kernels.core.job import DEFAULT_BOUNDS, BackendName
from frame_kernels.core.validation import checked_bounds, few
from frame_kernels.regularizers.frame import FrameRegularizer
from frame_kernels.report.build import FrameReport, frame_report

_TIMED_CALLS = 3
_NOT_PROVED = 3
_INTERRUPTED = 130  # 128 + SIGINT, as a shell reports it
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NO_EXAMPLE = (
    "exact spectra need an example input, and none is known for {}; give its whole shape, as in "
    "--input-shape 1 3 32 32, or a function that returns one, as --example module:function."
)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        _run(options)
    except BrokenPipeError:  # as under `| head`; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (ValueError, TypeError, OSError, RuntimeError) as error:
        sys.exit(f"frame-kernels: error: {error}")
    except MemoryError:
        sys.exit("frame-kernels: error: out of memory; use fewer --layers or a smaller input.")
    except KeyboardInterrupt:
        print("frame-kernels: interrupted", file=sys.stderr)
        sys.exit(_INTERRUPTED)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="frame-kernels")
    summary = "show how near each layer of a model is to a frame"
    commands = parser.add_subparsers(required=True, dest="command")
    report = commands.add_parser("report", help=summary, description=summary)
    add = report.add_argument
    add(
        "model",
        help="a name of timm or torchvision (resnet50.a1_in1k, torchvision/vgg16), a Hugging Face "
        "name or folder (openai/whisper-tiny), or package.module:function",
    )
    add(
        "--args",
        type=_keyword,
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="for the model's builder: in_chans=1 output_stride=8",
    )
    add("--checkpoint", type=Path, metavar="FILE", help="weights in place of the pretrained ones")
    add("--key", help="which of several sets of weights in the checkpoint: state_dict_ema")
    add(
        "--ignore",
        nargs="+",
        default=(),
        metavar="PATTERN",
        help="tensors of the checkpoint that the model has no place for",
    )
    add("--exact", action="store_true", help="add each layer's exact spectrum")
    add_input = report.add_mutually_exclusive_group().add_argument
    add_input(
        "--input-size",
        type=int,
        nargs="+",
        metavar="N",
        help="the image size or length, if not the model's own; implies --exact",
    )
    add_input(
        "--input-shape",
        type=int,
        nargs="+",
        metavar="N",
        help="the input's whole shape, with batch and channels; implies --exact",
    )
    add_input(
        "--example",
        metavar="MODULE:FUNCTION",
        help="returns a tensor, or a tuple or dict of arguments; implies --exact",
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
        help="for the verdict and the penalty; A = 0 for B alone (default: %(default)s)",
    )
    add(
        "--check",
        nargs="?",
        choices=("running", "grid"),
        const="running",
        help=f"exit with status {_NOT_PROVED} unless every layer is proved inside --bounds: as it "
        "runs (the default), or on an unbounded grid",
    )
    add("--layers", nargs="+", default="*", metavar="PATTERN", help="cover only these layers")
    add("--exclude", nargs="+", default=(), metavar="PATTERN", help="leave these layers out")
    add("--backend", choices=get_args(BackendName), default="auto", help="for the penalty")
    add("--device", help="where the penalty runs (default: cuda if there is one, else cpu)")
    return parser


def _keyword(text: str) -> tuple[str, Any]:
    """The value is a Python literal, or else a string."""
    key, equals, value = text.partition("=")
    if not (equals and key.isidentifier()):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE; put the model before --args")
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError) as error:
        if value.startswith(("[", "(", "{")):
            raise argparse.ArgumentTypeError(
                f"{value!r} is not a Python literal; write it as in \"sizes=[1, True, 'a']\""
            ) from error
        return key, _WORDS.get(value, value)


def _run(options: argparse.Namespace) -> None:
    _check(options)
    with contextlib.redirect_stdout(sys.stderr):  # what builders print must not enter the JSON
        report, origin = _report(options)
    try:
        if options.plot:
            output.write_plot(report, options.plot)
    finally:  # neither is lost when the other cannot be written
        output.show(report, origin, options.json)
    if options.check:
        running = options.check == "running"
        failed = [x.name for x in report.layers if not (x.inside if running else x.inside_on_grid)]
        if failed:
            print(f"frame-kernels: not proved inside --bounds: {few(failed, 3)}", file=sys.stderr)
            sys.exit(_NOT_PROVED)
        where = "as it runs" if running else "on an unbounded grid"
        print(f"frame-kernels: every layer is proved inside --bounds, {where}", file=sys.stderr)


def _check(options: argparse.Namespace) -> None:
    """All that can be checked without the model."""
    checked_bounds(options.bounds, "--bounds")
    if options.plot:
        output.check_plot_path(options.plot)
    if options.input_size:
        examples.check_shape(options.input_size, "--input-size")
    if options.input_shape:
        examples.check_shape(options.input_shape, "--input-shape")
    if not options.checkpoint and (options.key or options.ignore):
        raise ValueError("--key and --ignore choose within a file; pass it as --checkpoint.")


def _report(options: argparse.Namespace) -> tuple[FrameReport, output.Origin]:
    device = _checked_device(options.device)
    source = models.resolve(options.model)
    given = options.input_shape or options.example
    exact = bool(options.exact or options.plot or options.input_size or given)
    if exact and not given and isinstance(source, UserModel):
        raise ValueError(_NO_EXAMPLE.format(source))
    own_example = examples.from_function(options.example) if options.example else None
    loaded = _load(source, options)
    model = loaded.model
    model.eval()
    settings: dict[str, Any] = {k: getattr(options, k) for k in ("layers", "exclude", "backend")}
    settings["bounds"] = tuple(options.bounds)

    example = own_example
    if example is None:
        usual = source.usual_input(model, loaded.arguments)
        example = examples.zeros(usual, options.input_size, options.input_shape, model)
    model, example = model.to(device), examples.moved(example, device)
    if exact and example is None:
        raise ValueError(_NO_EXAMPLE.format(source))
    try:
        if example is not None:
            examples.check_runs(model, example)
    except ValueError:
        if exact:
            raise
        example = None  # only a guess, which nobody asked for

    report = frame_report(model, example, spectra=exact, **settings)
    seconds = _seconds(FrameRegularizer(model, **settings), model, device)
    origin = output.Origin(
        str(source),
        source.call(loaded.arguments),
        options.checkpoint and str(options.checkpoint),
        loaded.key,
        loaded.other_keys,
        loaded.ignored,
    )
    return dataclasses.replace(report, seconds=seconds), origin


def _load(source: Source, options: argparse.Namespace) -> models.Loaded:
    arguments = dict(options.args)
    if options.checkpoint is None:
        return models.pretrained(source, arguments)
    return models.restored(source, arguments, options.checkpoint, options.key, options.ignore)


def _checked_device(text: str | None) -> torch.device:
    with explained(f"--device {text} cannot be used", "Use cpu, cuda or cuda:1."):
        device = torch.device(text or ("cuda" if torch.cuda.is_available() else "cpu"))
        count = torch.get_device_module(device).device_count()
    if (device.index or 0) >= count:
        raise ValueError(f"this machine has no device {device}; use --device cpu.")
    return device


def _seconds(regularizer: FrameRegularizer, model: nn.Module, device: torch.device) -> float:
    """The fastest of a few calls of the penalty with its gradient; the first one plans."""
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())

    def call() -> None:
        model.zero_grad()
        regularizer().backward()

    return min(timing.seconds(call, device) for _ in range(_TIMED_CALLS))
