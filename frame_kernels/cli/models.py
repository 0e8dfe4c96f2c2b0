"""Builds the model that the command line names, with its own weights or a checkpoint's."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

from torch import nn

from frame_kernels.cli import matching
from frame_kernels.cli.checkpoints import State, read_states
from frame_kernels.cli.errors import LoadError, explained, require
from frame_kernels.cli.source import Arguments, Source
from frame_kernels.cli.user_models import UserModel
from frame_kernels.core.validation import few

TOP = "."  # how the command line spells the top of a checkpoint


class Loaded(NamedTuple):
    model: nn.Module
    arguments: Arguments  # those given, and those read from the checkpoint
    key: str | None = None  # where in the checkpoint the weights were
    other_keys: Sequence[str] = ()
    ignored: Sequence[str] = ()


def resolve(text: str) -> Source:
    """A name of timm or torchvision wins over a file or folder of that name."""
    path = Path(text)
    if ":" in text and not path.exists():
        return UserModel(text)
    if text.rpartition("/")[0] in ("", "timm", "torchvision") and not path.is_absolute():
        require("timm", "torchvision")
        from frame_kernels.cli import zoo

        try:
            return zoo.resolve(text)
        except LoadError:
            if not (text and path.exists()):
                raise
    if path.is_file():
        raise LoadError(f"{text} is a file; name the model, and pass the file as --checkpoint.")
    if not path.exists() and (text.count("/") != 1 or text.startswith((".", "/", "~"))):
        raise LoadError(f"there is no folder {text}; a Hugging Face model is named owner/model.")
    require("transformers")
    from frame_kernels.cli.hub import HubModel

    return HubModel(text)


def pretrained(source: Source, arguments: Arguments) -> Loaded:
    with _building(source, arguments):
        return Loaded(source.pretrained(arguments), arguments)


def restored(
    source: Source, arguments: Arguments, path: Path, key: str | None, ignore: Sequence[str]
) -> Loaded:
    """From the place `key` in the checkpoint, or else from the likeliest one that fits."""
    states = read_states(path)
    with _building(source, arguments):
        plain = source.build(arguments)
    found = {place or TOP: s for place, s in matching.candidates(states, plain).items()}
    for place, state in found.items():
        if key in (None, place) and (fitting := _fitting(source, arguments, plain, state, ignore)):
            with explained(f"could not load {path} into {source}", source.advice()):
                matching.load(state, fitting.model)
            ignored = matching.spare(state, fitting.model, ignore)
            others = [other for other in found if other != place]
            return fitting._replace(key=place, other_keys=others, ignored=ignored)
    if key in (None, TOP) and "" in states and not matching.uncastable(states[""], plain):
        ignored = matching.spare(states[""], plain, ignore)
        state = {name: tensor for name, tensor in states[""].items() if name not in ignored}
        guessed = {**source.guess(state, plain), **arguments}
        if (model := source.converted(state, guessed)) is not None:
            return Loaded(model, guessed, TOP, ignored=ignored)

    if found and key is not None and key not in found:
        raise LoadError(f"{path} has no weights under {key!r}; give --key one of {few(found, 9)}.")
    nearest = found[key or next(iter(found))] if found else max(states.values(), key=len)
    if problem := matching.uncastable(nearest, plain):
        raise LoadError(f"in {path}, {problem}.")
    problem = matching.misfit(nearest, plain, ignore)
    raise LoadError(f"{path} does not fit {source}: {problem}. {source.advice()}")


def _fitting(
    source: Source, arguments: Arguments, model: nn.Module, state: State, ignore: Sequence[str]
) -> Loaded | None:
    if matching.uncastable(state, model):
        return None
    if not matching.misfit(state, model, ignore):
        return Loaded(model, arguments)
    guessed = {**source.guess(state, model), **arguments}
    if guessed != arguments:
        with suppress(Exception):  # a builder may refuse a guess in any way
            other = source.build(guessed)
            if not matching.misfit(state, other, ignore):
                return Loaded(other, guessed)
    return None


def _building(source: Source, arguments: Arguments) -> AbstractContextManager[None]:
    return explained(f"{source.call(arguments)} failed", "Give its arguments as --args KEY=VALUE.")
