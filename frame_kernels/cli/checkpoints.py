"""Finds the state dicts in a checkpoint, without running code from it."""

import errno
import json
import pickle
import tempfile
import warnings
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from frame_kernels.cli.errors import LoadError, explained, require
from frame_kernels.cli.stand_ins import copy_tensors

State = dict[str, Tensor]

_INDEX = ".index.json"
_IN_A_FOLDER = [
    name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", _INDEX)
]


def read_states(path: Path) -> dict[str, State]:
    """Every dict of tensors, by the dotted keys that lead to it."""
    if not path.exists():
        raise LoadError(f"No such file or folder: {path}; check the path after --checkpoint.")
    if path.is_dir():
        path = _weights_in(path)
    states = _states_in(_read_shards(path) if path.name.endswith(_INDEX) else _read(path), Tensor)
    if not states:
        raise LoadError(f"{path} holds no dict of tensors; save model.state_dict() in it.")
    return states


def dotted(*keys: object) -> str:
    return ".".join(filter(None, map(str, keys)))


def _states_in(content: Any, tensor: type) -> dict[str, dict[str, Any]]:
    states: dict[str, dict[str, Any]] = {}
    waiting, seen = deque([("", content)]), set()
    while waiting:
        place, value = waiting.popleft()
        if not isinstance(value, (Mapping, list, tuple)) or id(value) in seen:
            continue
        seen.add(id(value))
        for key, entry in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(entry, tensor):
                waiting.append((dotted(place, key if isinstance(key, (str, int)) else "?"), entry))
            elif isinstance(key, str):
                states.setdefault(place, {})[key] = entry
    return states


def _weights_in(folder: Path) -> Path:
    for name in _IN_A_FOLDER:
        if (folder / name).is_file():
            return folder / name
    raise LoadError(f"{folder} is a folder with none of {', '.join(_IN_A_FOLDER)}; name a file.")


def _read_shards(index: Path) -> State:
    with explained(f"{index} is not an index of shards", "Save or download it again."):
        names = json.loads(index.read_bytes())["weight_map"].values()
        shards = sorted({index.parent / name for name in names})
    return {name: tensor for shard in shards for name, tensor in _read(shard).items()}


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # torch.load knows them only by their suffix
        if is_safetensors:
            require("safetensors")
        try:
            return _read_safetensors(path) if is_safetensors else _read_pickled(file)
        except Exception as error:  # a damaged file can raise nearly anything in an unpickler
            raise LoadError(f"{path} {_fault(error)}") from error


def _read_safetensors(path: Path) -> State:
    from safetensors.torch import load_file

    return load_file(path)


def _read_pickled(file: IO[bytes]) -> Any:
    try:
        return _restricted(file)
    except pickle.UnpicklingError:  # an unknown class or protocol
        file.seek(0)
    with tempfile.TemporaryFile() as copy:
        copy_tensors(file, copy, _states_in)
        return _restricted(copy)[0]


def _restricted(file: IO[bytes]) -> Any:
    file.seek(0)
    with warnings.catch_warnings(action="ignore"):  # of protocols and TorchScript
        return torch.load(file, map_location="cpu", weights_only=True)


def _fault(error: Exception) -> str:
    if "TorchScript" in str(error):
        return "is a TorchScript archive, which holds code; save its state_dict()."
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return f"needs a copy in {tempfile.gettempdir()}, which is full; set TMPDIR."
    return (
        "is cut short, damaged, or neither a safetensors file nor one from torch.save; "
        "save or download it again."
    )
