"""Runs the command that the arguments name."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist

from bench.thesis import grids
from bench.thesis.arguments import build_parser, given_settings
from bench.thesis.certify import certify
from bench.thesis.corruptions import make_corrupted
from bench.thesis.data import read
from bench.thesis.finished import Run
from bench.thesis.report import report
from bench.thesis.settings import Settings
from bench.thesis.shift import read_domains, shift
from bench.thesis.simba import simba
from bench.thesis.train import processes, train

_TRAINING = ("train", "tune", "sweep")
_INTERRUPTED = 130  # 128 + SIGINT, as a shell reports it


def chosen_device(name: str | None) -> torch.device:
    if name == "cpu" or not (name or torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError("PyTorch sees no GPU; use --device cpu.")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    torch.backends.cudnn.deterministic = True  # for exact resumption
    return torch.device("cuda", torch.cuda.current_device())


@contextmanager
def _process_group(device: torch.device) -> Iterator[None]:
    if not dist.is_torchelastic_launched():
        yield
        return
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield
    finally:
        dist.destroy_process_group()


def _train(arguments: Namespace, device: torch.device) -> None:
    implied = {"precision": "bfloat16"} if device.type == "cuda" else {}
    if arguments.command == "sweep":
        implied["method"] = "frame"
    base = Settings.of(**implied | given_settings(arguments), seed=arguments.seeds[0])
    if arguments.download and processes()[1] > 1:
        raise ValueError("processes would download over each other; download without torchrun.")

    def run(settings: Settings) -> Run:
        data = read(settings.dataset, arguments.data, arguments.download)
        return Run(train(settings, data, arguments.runs, device, arguments.keep))

    chosen = [base]
    if arguments.command == "tune":
        chosen = [grids.tuned(base, method, run) for method in arguments.methods]
    elif arguments.command == "sweep":
        chosen = grids.sweep(base, arguments.lower, arguments.upper)
    for settings in [replace(each, seed=seed) for each in chosen for seed in arguments.seeds]:
        folder = run(settings).folder
        if processes()[0] == 0:
            print(folder, flush=True)


def _measure(arguments: Namespace) -> None:
    runs = [Run(folder) for folder in arguments.folders]
    if arguments.command == "shift":
        domains = read_domains(arguments.corrupted, arguments.cinic, runs)
        shift(
            runs, arguments.data, domains, not arguments.no_match, chosen_device(arguments.device)
        )
    elif arguments.command == "simba":
        options = (arguments.images, arguments.iterations, arguments.step)
        for run in runs:
            simba(run, arguments.data, *options, chosen_device(arguments.device))
    else:
        for run in runs:
            certify(run)


def _dispatch(arguments: Namespace) -> None:
    if arguments.command in _TRAINING:
        device = chosen_device(arguments.device)
        with _process_group(device):
            _train(arguments, device)
    elif dist.is_torchelastic_launched():
        raise ValueError(f"torchrun is for {', '.join(_TRAINING)}; run this command without it.")
    elif arguments.command == "corrupt":
        make_corrupted(read(arguments.dataset, arguments.data), arguments.out, arguments.images)
    elif arguments.command == "report":
        print(report(arguments.source, arguments.out), end="")
    else:
        _measure(arguments)


def main(argv: Sequence[str] | None = None) -> None:
    try:
        _dispatch(build_parser().parse_args(argv))
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from error
    except KeyboardInterrupt:
        print("interrupted; the same command resumes", file=sys.stderr)
        raise SystemExit(_INTERRUPTED) from None
