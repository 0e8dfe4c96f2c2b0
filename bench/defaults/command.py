"""Trains each task without the default penalty and with it, and prints the table.

Repeat the command after an interrupt, or start it once for each core.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from filelock import FileLock

from bench.defaults.penalties import PENALTIES
from bench.defaults.runs import Run, complete
from bench.defaults.table import table
from bench.defaults.task import Setup, Split
from bench.defaults.tasks import TASKS
from bench.thesis import store
from bench.thesis.commands import chosen_device
from bench.thesis.store import Record


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench.defaults", description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--data", type=Path, help="CIFAR-10 as DATA/train/<class>/* and DATA/test/<class>/*")
    source("--show", type=Path, metavar="JSON", help="train nothing, and print these results")
    add = parser.add_argument
    add("--runs", type=Path, default=Path("results/defaults"), help="(default: %(default)s)")
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="(default: all)")
    compared = [name for name in PENALTIES if name != "none"]
    add(
        "--penalties", nargs="+", choices=compared, default=["default"], help="to compare with none"
    )
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="(default: %(default)s)")
    add("--split", choices=get_args(Split), default="test", help="to print (default: %(default)s)")
    add("--device", choices=("cpu", "cuda"), help="(default: a GPU if there is one)")
    add(
        "--precision",
        choices=("bfloat16", "float32"),
        default="bfloat16",
        help="of autocast; float32 is faster where bfloat16 is emulated (default: %(default)s)",
    )
    return parser


def _records(options: argparse.Namespace) -> list[Record]:
    runs = [
        Run(task, penalty, seed)
        for task in options.tasks
        for penalty in ["none", *options.penalties]
        for seed in options.seeds
    ]
    runs = list(dict.fromkeys(runs))
    if options.show:
        found = store.read_json(options.show).get("runs", [])
        stored = {tuple(map(record.get, Run._fields)): record for record in found}
        records = [stored[run] for run in runs if run in stored]
        if all(record["penalty"] == "none" for record in records):
            raise ValueError(f"{options.show} holds no run of these tasks, penalties and seeds.")
        return records
    setup = Setup(options.data, chosen_device(options.device), options.precision)
    records = complete(runs, setup, options.runs)
    with FileLock(options.runs / "results.lock"):
        store.write_results(options.runs / "results.json", records)
    return records


def main(argv: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(argv)
    try:
        print(table(_records(options), options.split))
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from error
    except KeyboardInterrupt:
        raise SystemExit("interrupted; repeat the command to go on from the last run.") from None
