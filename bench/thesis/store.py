"""A run's folder. Files appear whole or not at all, so a kill loses one epoch at most."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch

Record = dict[str, Any]


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, record: Record) -> None:
    with _replacing(path) as file:
        file.write(json.dumps(record, indent=1, allow_nan=False).encode())


def write_results(path: Path, records: Iterable[Record]) -> None:
    """One run on each line."""
    lines = ",\n".join(json.dumps(record, separators=(",", ":")) for record in records)
    with _replacing(path) as file:
        file.write(f'{{"runs":[\n{lines}\n]}}\n'.encode())


def read_json(path: Path) -> Record:
    try:
        record: Record = json.loads(path.read_text())
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not JSON: {error}.") from error
    if not isinstance(record, dict):
        raise ValueError(f"{path} does not hold a JSON object.")
    return record


def save(path: Path, state: Record) -> None:
    with _replacing(path) as file:
        torch.save(state, file)


def load(path: Path) -> Record:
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
