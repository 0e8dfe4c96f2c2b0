"""Finds a model's weights among a checkpoint's tensors, and says what does not fit."""

from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from frame_kernels.cli.checkpoints import State, dotted
from frame_kernels.core.modules import PARALLEL_WRAPPED, WRAPPED
from frame_kernels.core.validation import DTYPES, few

_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")
_COUNTERS = ("total_ops", "total_params", "n_averaged", "num_batches_tracked")  # thop's, SWA's


def candidates(states: Mapping[str, State], model: nn.Module) -> dict[str, State]:
    """Each place with over half of the model's names, under those names; the likeliest first.

    A place is the keys that lead to a state dict, then the prefix of whatever wrapped the model.
    """
    own = {_unwrapped(name): name for name in _tensors(model)}
    found = {}
    for place, state in states.items():
        saved = {_unwrapped(name): tensor for name, tensor in state.items()}
        counts = Counter(
            name[:start]
            for name in saved
            for start in (0, *(i + 1 for i, letter in enumerate(name) if letter == "."))
            if name[start:] in own
        )
        prefixes = [prefix for prefix, count in counts.items() if count > len(own) / 2]
        for prefix in prefixes:
            beside = tuple(p for p in prefixes if p != prefix and p.startswith(prefix))
            inner = {
                name.removeprefix(prefix): tensor
                for name, tensor in saved.items()
                if name.startswith(prefix)
                and (name.removeprefix(prefix) in own or not name.startswith(beside))
            }
            found[dotted(place, prefix[:-1])] = {own.get(n, n): t for n, t in inner.items()}
    return {place: found[place] for place in sorted(found, key=_unusualness)}


def spare(state: State, model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """The tensors that the model has no use for, and whose presence is no sign of another model."""
    own = _tensors(model)
    return [
        name
        for name in state
        if name not in own
        and (
            name.rpartition(".")[2] in _COUNTERS
            or is_auxiliary(name)
            or any(fnmatchcase(name, pattern) for pattern in patterns)
        )
    ]


def is_auxiliary(name: str) -> bool:
    """Of a head that only training uses: ``aux1``, ``AuxLogits``, ``auxiliary_head``..."""
    return any(part.lower().startswith("aux") for part in name.split("."))


def uncastable(state: State, model: nn.Module) -> str:
    """The first tensor that copying into the model would give a wrong value or none."""
    for name, own in _tensors(model).items():
        if name in state and own.is_floating_point():
            if state[name].dtype not in DTYPES and state[name].dtype != own.dtype:
                return f"{name!r} has dtype {state[name].dtype}; save the weights unquantized"
            if state[name].is_meta or state[name].layout != torch.strided:
                return f"{name!r} is sparse or on the meta device; save dense weights"
    return ""


def misfit(state: State, model: nn.Module, patterns: Sequence[str]) -> str:
    """What keeps `state` from loading into `model`; empty if nothing does."""
    own, unused = _tensors(model), set(spare(state, model, patterns))
    given = {id(own[name]) for name in state if name in own}  # safetensors has a tied weight once
    missing = [n for n in own if id(own[n]) not in given and "num_batches_tracked" not in n]
    extra = [name for name in state if name not in own and name not in unused]
    problems = [f"it lacks {few(missing, 3)}"] if missing else []
    problems += [f"the model has no {few(extra, 3)} (--ignore skips tensors)"] if extra else []
    problems += [
        f"{name!r} has shape {tuple(state[name].shape)}, not {tuple(own[name].shape)}"
        for name in _reshaped(state, model)[:1]
    ]
    return "; ".join(problems)


def class_count(state: State, model: nn.Module) -> int:
    """The rows of the last tensor whose shape differs, as the classifier comes last; or 0."""
    others = [state[name] for name in _reshaped(state, model)]
    return len(others[-1]) if others and others[-1].ndim else 0


def _reshaped(state: State, model: nn.Module) -> list[str]:
    """The names, in the model's order, whose tensors have another shape in `state`."""
    return [
        name
        for name, own in _tensors(model).items()
        if name in state and not nn.parameter.is_lazy(own) and state[name].shape != own.shape
    ]


def load(state: State, model: nn.Module) -> None:
    """Through the model's own state dict, which carries the versions that some modules ask for."""
    whole, own = model.state_dict(keep_vars=True), _tensors(model)
    given = {id(own[name]): state[name] for name in own if name in state}
    whole.update({name: state.get(name, given.get(id(t), t)) for name, t in own.items()})
    model.load_state_dict(whole)


def _tensors(model: nn.Module) -> State:
    return {n: t for n, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}


def _unusualness(place: str) -> tuple[int, list[int]]:
    keys = place.split(".") if place else []
    ranks = [_USUAL_KEYS.index(key) for key in keys if key in _USUAL_KEYS]
    return len(keys) - len(ranks), ranks


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in (*WRAPPED, PARALLEL_WRAPPED))
