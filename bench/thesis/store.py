"""A run's folder. Files appear whole or not at all, so a kill loses one epoch at most."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from filelock import FileLock, Timeout

Record = dict[str, Any]


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A place to fill, which becomes `folder` once it is whole."""
    if folder.exists():
        raise ValueError(f"{folder} exists already; choose another folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
        partial = Path(scratch, "new")
        partial.mkdir()
        yield partial
        partial.rename(folder)


@contextmanager
def reading(path: Path, way_out: str) -> Iterator[None]:
    """Names a damaged file, which can raise nearly anything in an unpickler."""
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(f"{path} is empty, cut short or damaged; {way_out}.") from error


def write_json(path: Path, record: Record) -> None:
    with _replacing(path) as file:
        file.write(json.dumps(record, indent=1, allow_nan=False).encode())


def completed(runs: Mapping[Path, Callable[[], Record]]) -> list[Record]:
    """Makes the files that are missing, then waits for any that another process has taken."""

    def finished(path: Path, wait: bool) -> Record:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), blocking=wait):
            if not path.exists():
                print(f"training {path.stem}", file=sys.stderr, flush=True)
                write_json(path, runs[path]())
        return read_json(path)

    for path in runs:
        with suppress(Timeout):
            finished(path, wait=False)
    return [finished(path, wait=True) for path in runs]


def write_results(path: Path, records: Iterable[Record]) -> None:
    """One run on each line."""
    lines = ",\n".join(json.dumps(record, separators=(",", ":")) for record in records)
    with _replacing(path) as file:
        file.write(f'{{"runs":[\n{lines}\n]}}\n'.encode())


def read_json(path: Path) -> Record:
    try:
        record: Record = json.loads(path.read_text())
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not JSON: {error}.") from error
    if not isinstance(record, dict):
        raise ValueError(f"{path} does not hold a JSON object.")
    return record


def save(path: Path, state: Record) -> None:
    with _replacing(path) as file:
        torch.save(state, file)


def load(path: Path, way_out: str = "restore it, or delete the run and train again") -> Record:
    with reading(path, way_out):
        state: Record = torch.load(path, map_location="cpu", weights_only=True)
    return state


def weights_path(run: Path, epoch: int) -> Path:
    return run / f"epoch{epoch:04}.pt"


def kept_epochs(run: Path) -> list[int]:
    return sorted(int(path.stem.removeprefix("epoch")) for path in run.glob("epoch*.pt"))


def require_same(path: Path, wanted: Record) -> None:
    """Refuses to go on from a file that was made with other values."""
    found = read_json(path)
    for key, value in json.loads(json.dumps(wanted)).items():
        if found.get(key) != value:
            raise ValueError(
                f"{path} was made with {key} = {found.get(key)}, not {value}; "
                "repeat that, or move it away."
            )
