"""A folder with one file for each finished run, which several processes can fill together."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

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
    files = {}
    for run in runs:  # bad data is refused here, before any training
        identity = _identity(run, setup)
        name = f"{run.task}-{run.penalty}-seed{run.seed}-{digest(identity)}"
        files[folder / f"{name}.json"] = partial(_trained, run, identity, setup)
    return store.completed(files)


def _identity(run: Run, setup: Setup) -> Record:
    task = TASKS[run.task]
    where = {"device": setup.device.type, "precision": setup.precision}
    return run._asdict() | asdict(task) | where | {"fingerprint": task.fingerprint(setup)}


def _trained(run: Run, identity: Record, setup: Setup) -> Record:
    return identity | train(TASKS[run.task], PENALTIES[run.penalty], run.seed, setup)
