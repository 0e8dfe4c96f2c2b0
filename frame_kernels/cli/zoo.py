"""Builds a timm or torchvision model by name, with pretrained weights or a checkpoint's."""

import difflib
import inspect
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torchvision
from timm.data.config import resolve_model_data_config
from torch import nn

from frame_kernels.cli.checkpoints import LoadError, misfit, read_state, renamed, reshaped

_USUAL_SIZE = (224, 224)
_VIDEO_FRAMES = 16


class Name(NamedTuple):
    """``[library/]architecture[.tag]``, resolved."""

    library: str
    architecture: str
    tag: str

    def __str__(self) -> str:
        return f"{self.library}/{self.architecture}{'.' * bool(self.tag)}{self.tag}"


def resolve(text: str) -> Name:
    """A name with no library is timm's if timm knows it, and otherwise torchvision's."""
    wanted, _, rest = text.rpartition("/")
    architecture, _, tag = rest.partition(".")
    known = {"timm": timm.list_models(), "torchvision": torchvision.models.list_models()}
    tags: list[Name] = []
    for library, architectures in known.items():
        if wanted in ("", library) and architecture in architectures:
            name = Name(library, architecture, tag)
            tags += [name._replace(tag=other) for other in _tags(name)]
            if not tag or name in tags:
                return name
    if tags:
        raise LoadError(f"{architecture} has no weights {tag!r}; use {', '.join(map(str, tags))}.")
    if Path(text).is_file():
        raise LoadError(f"{text} is a file; name the model, and pass the file as --checkpoint.")
    close = difflib.get_close_matches(architecture, {*known["timm"], *known["torchvision"]})
    hint = f"did you mean {' or '.join(close)}?" if close else "try resnet50.a1_in1k."
    raise LoadError(f"{text!r} is not a model of {wanted or 'timm or torchvision'}; {hint}")


def load_model(name: Name, checkpoint: Path | None) -> nn.Module:
    """The model in eval mode. With a checkpoint, nothing is downloaded."""
    if checkpoint is not None:
        return _restored(name, checkpoint).eval()
    if not _tags(name):
        raise LoadError(f"{name} has no pretrained weights; pass a file as --checkpoint.")
    try:
        return _build(name, pretrained=True).eval()
    except Exception as error:  # each of the download clients has its own exceptions
        raise LoadError(
            f"could not load the pretrained weights of {name}: {error}\n"
            "Check the connection, or pass a file as --checkpoint."
        ) from error


def input_shape(name: Name, model: nn.Module) -> tuple[int, ...]:
    """The shape of one input of the size that the model was made for."""
    if name.library == "timm":
        return tuple(resolve_model_data_config(model)["input_size"])
    weights = torchvision.models.get_model_weights(name.architecture)[name.tag or "DEFAULT"]
    size = list(getattr(weights.transforms(), "crop_size", _USUAL_SIZE))
    frames = [_VIDEO_FRAMES] if any(isinstance(m, nn.Conv3d) for m in model.modules()) else []
    return (3, *frames, size[0], size[-1])


def _tags(name: Name) -> list[str]:
    if name.library == "timm":
        return [full.partition(".")[2] for full in timm.list_pretrained(f"{name.architecture}.*")]
    return list(torchvision.models.get_model_weights(name.architecture).__members__)


def _build(name: Name, pretrained: bool = False, **options: Any) -> nn.Module:
    model: nn.Module
    if name.library == "timm":
        model = timm.create_model(str(name).removeprefix("timm/"), pretrained, **options)
        return model
    builder = torchvision.models.get_model_builder(name.architecture)
    weights = {"weights": (name.tag or "DEFAULT") if pretrained else None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        weights["weights_backbone"] = None
    model = builder(**weights, **options)
    return model


def _restored(name: Name, checkpoint: Path) -> nn.Module:
    saved = read_state(checkpoint)
    model = _build(name)
    state = renamed(saved, model)
    problem = misfit(state, model)
    if problem:
        others = [state[key] for key in reshaped(state, model)]
        # The classifier comes last. If it is missing, the model may have been saved with none.
        if others and others[-1].ndim:
            model = _build(name, num_classes=len(others[-1]))
        elif name.library == "timm":
            model = _build(name, num_classes=0)
        if misfit(state, model):
            hint = "Name the model that it was saved from"
            if name.library == "timm" and name.architecture in torchvision.models.list_models():
                hint += f", which may be torchvision/{name.architecture}"
            raise LoadError(f"{checkpoint} does not fit {name}: {problem}. {hint}.")
    model.load_state_dict(state)
    return model
