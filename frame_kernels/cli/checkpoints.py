"""Reads a state dict from a file, without running code from it, and fits it to a model."""

import argparse
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from frame_kernels.core.modules import PARALLEL_WRAPPED, WRAPPED
from frame_kernels.core.validation import few

_NESTS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")


class LoadError(ValueError):
    """A model or a checkpoint cannot be loaded; the message says why."""


def read_state(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors or ``torch.save`` file, wherever it nests them."""
    state = _read(path)
    while isinstance(state, Mapping) and (
        nests := [key for key in _NESTS if isinstance(state.get(key), Mapping)]
    ):
        state = state[nests[0]]
    if not isinstance(state, Mapping):
        raise LoadError(f"{path} holds a {type(state).__name__}; save model.state_dict() instead.")
    tensors = {str(key): value for key, value in state.items() if isinstance(value, Tensor)}
    if not tensors:
        raise LoadError(
            f"{path} has no state dict at its top or under any of {', '.join(_NESTS)}; its keys "
            f"are {few(list(state), 3)}. Save model.state_dict() under one of those."
        )
    return tensors


def renamed(state: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """`state` under the model's own names, less the prefixes of whatever wrapped the model."""
    own = {_unwrapped(name): name for name in model.state_dict()}
    saved = {_unwrapped(name): tensor for name, tensor in state.items()}
    first = next(iter(own))
    prefixes = [name.removesuffix(first) for name in saved if f".{name}".endswith(f".{first}")]
    prefixes = [p for p in prefixes if sum(p + name in saved for name in own) > len(own) / 2]
    if len(prefixes) > 1 and "" not in prefixes:
        raise LoadError(
            f"the checkpoint holds several models, under {few(prefixes, 3)}; save one alone."
        )
    prefix = min(prefixes, key=len, default="")
    inner = {k.removeprefix(prefix): v for k, v in saved.items() if k.startswith(prefix)}
    return {own.get(name, name): tensor for name, tensor in inner.items()}


def misfit(state: Mapping[str, Tensor], model: nn.Module) -> str:
    """What keeps `state` from loading into `model`; empty if nothing does."""
    own = model.state_dict()
    missing = [name for name in own if name not in state and "num_batches_tracked" not in name]
    extra = [name for name in state if name not in own]
    problems = [f"it lacks {few(missing, 3)}"] if missing else []
    problems += [f"the model has no {few(extra, 3)}"] if extra else []
    problems += [
        f"{name!r} has shape {tuple(state[name].shape)}, not {tuple(own[name].shape)}"
        for name in reshaped(state, model)[:1]
    ]
    return "; ".join(problems)


def reshaped(state: Mapping[str, Tensor], model: nn.Module) -> list[str]:
    """The names, in the model's order, whose tensors have another shape in `state`."""
    own = model.state_dict()
    return [name for name in own if name in state and state[name].shape != own[name].shape]


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
        file.seek(0)
        try:
            if is_safetensors:
                return safetensors.torch.load_file(path)
            # timm's training script saves its arguments, which are plain data.
            with torch.serialization.safe_globals([argparse.Namespace]):
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file can raise nearly anything in an unpickler
            refused = re.search(r"GLOBAL (\S+)", str(error))
            if refused and isinstance(error, pickle.UnpicklingError):
                raise LoadError(
                    f"{path} holds the Python object {refused[1]!r}, and loading that could run "
                    "code. Save model.state_dict() alone, or as safetensors."
                ) from error
            if "TorchScript" in str(error):
                raise LoadError(
                    f"{path} is a TorchScript archive, which holds code; save its state_dict()."
                ) from error
            raise LoadError(
                f"{path} is cut short, damaged, or neither a safetensors file nor one from "
                "torch.save with the default pickle protocol; save or download it again."
            ) from error


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in (*WRAPPED, PARALLEL_WRAPPED))
