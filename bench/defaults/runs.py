"""A folder with one file for each finished run, which several processes can fill together."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from bench.defaults.penalties import PENALTIES
from bench.defaults.task import Setup
from bench.defaults.tasks import TASKS
from bench.defaults.train import train
from bench.thesis import store
from bench.thesis.settings import digest
from bench.thesis.store import Record


class Run(NamedTuple):
    task: str
    penalty: str
    seed: int


def complete(runs: Sequence[Run], setup: Setup, folder: Path) -> list[Record]:
    """Trains those that are missing, then waits for any that another process has taken."""
    folder.mkdir(parents=True, exist_ok=True)
    identities = [_identity(run, setup) for run in runs]  # bad data is refused before any training
    for run, identity in zip(runs, identities, strict=True):
        with suppress(Timeout):
            _finished(run, identity, setup, folder, wait=False)
    return [
        _finished(*each, setup, folder, wait=True) for each in zip(runs, identities, strict=True)
    ]


def _identity(run: Run, setup: Setup) -> Record:
    task = TASKS[run.task]
    where = {"device": setup.device.type, "precision": setup.precision}
    return run._asdict() | asdict(task) | where | {"fingerprint": task.fingerprint(setup)}


def _finished(run: Run, identity: Record, setup: Setup, folder: Path, wait: bool) -> Record:
    name = f"{run.task}-{run.penalty}-seed{run.seed}-{digest(identity)}"
    path = folder / f"{name}.json"
    with FileLock(folder / f"{name}.lock", blocking=wait):
        if not path.exists():
            print(f"training {name}", file=sys.stderr, flush=True)
            figures = train(TASKS[run.task], PENALTIES[run.penalty], run.seed, setup)
            store.write_json(path, identity | figures)
    return store.read_json(path)
