"""Prints a report with what it assumed, and writes its plot whole or not at all."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from frame_kernels.cli.errors import explained, require
from frame_kernels.cli.models import TOP
from frame_kernels.core.validation import few
from frame_kernels.report.build import FrameReport


class Origin(NamedTuple):
    """Where the model and its weights came from: the field "model" of the JSON."""

    name: str
    builder: str
    checkpoint: str | None
    key: str | None
    other_keys: Sequence[str]
    ignored: Sequence[str]


def show(report: FrameReport, origin: Origin, as_json: bool) -> None:
    if as_json:
        print(json.dumps(json.loads(report.to_json()) | {"model": origin._asdict()}, indent=2))
        for line in _choices(origin):
            print(line, file=sys.stderr)
        return
    weights = f"Weights: those of {origin.name}."
    if origin.checkpoint:
        under = f", under {origin.key!r}" * (origin.key != TOP)
        weights = (
            f"Weights: {origin.checkpoint}{under}. Strides, dilation and padding are the "
            "builder's; --args changes them."
        )
    print(f"Model: {origin.builder}", weights, *_choices(origin), "", sep="\n")
    if sys.stdout.isatty():
        Console().print(report)
    else:
        print(report)


def _choices(origin: Origin) -> Iterator[str]:
    if origin.other_keys:
        yield (
            f"Took the weights under {origin.key!r}; --key picks from "
            f"{few([origin.key, *origin.other_keys], 9)}."
        )
    if origin.ignored:
        yield f"Ignored, as the model has no place for them: {few(origin.ignored, 3)}."


def check_plot_path(path: Path) -> None:
    """Before the long work, not after it."""
    require("matplotlib")
    from matplotlib.backend_bases import FigureCanvasBase

    if path.is_dir():
        raise ValueError(f"--plot {path} is a folder; name a file, such as {path / 'spectra.png'}.")
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot {path} has no image suffix; use .png, .svg or .pdf.")
    folder = path.resolve().parent
    if not folder.is_dir():
        raise ValueError(f"--plot {path} is in a folder that does not exist; create it first.")
    if not all(os.access(place, os.W_OK) for place in (folder, path) if place.exists()):
        raise ValueError(f"--plot {path} or its folder is read-only; choose another place.")


def write_plot(report: FrameReport, path: Path) -> None:
    if not any(layer.finite for layer in report.layers):
        raise ValueError(
            "every layer has a NaN or infinite weight, so there is no spectrum to plot; "
            "use a checkpoint from before the run diverged."
        )
    if not any(layer.spectrum for layer in report.layers):
        raise ValueError(
            "the example reaches no layer with finite weights, so there is no spectrum to plot; "
            "choose other --layers or another --example."
        )
    target = path.resolve()  # through a link, not over it
    with (
        explained(f"could not write {path}", "Choose another place or format for --plot."),
        tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as scratch,
    ):
        partial = Path(scratch, path.name)
        report.plot(partial)
        partial.replace(target)
    print(f"Wrote {path}", file=sys.stderr)
