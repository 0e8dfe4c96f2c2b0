"""The models of timm and torchvision."""

import difflib
import inspect
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import timm
import torchvision
from timm.data.config import resolve_model_data_config
from timm.layers.helpers import to_2tuple
from torch import nn

from frame_kernels.cli.checkpoints import State
from frame_kernels.cli.errors import LoadError, explained
from frame_kernels.cli.matching import class_count, is_auxiliary
from frame_kernels.cli.source import Arguments, Input, Source, spelled

_USUAL_SIZE = (224, 224)
_VIDEO_FRAMES = 16


def resolve(text: str) -> Source:
    """``[library/]architecture[.tag]``; with no library, timm's if timm knows it."""
    wanted, _, rest = text.rpartition("/")
    architecture, _, tag = rest.partition(".")
    known = {_Timm: timm.list_models(), _Torchvision: torchvision.models.list_models()}
    tagged: list[_Named] = []
    for kind, architectures in known.items():
        if wanted in ("", kind.library) and architecture in architectures:
            source = kind(architecture, tag)
            tagged += [replace(source, tag=other) for other in source.tags()]
            if not tag or source in tagged:
                return source
    if tagged:
        raise LoadError(
            f"{architecture} has no weights {tag!r}; use {', '.join(map(str, tagged))}."
        )
    close = difflib.get_close_matches(architecture, {*known[_Timm], *known[_Torchvision]})
    hint = f"did you mean {' or '.join(close)}?" if close else "try resnet50.a1_in1k."
    raise LoadError(
        f"{text!r} is not a model of {wanted or 'timm or torchvision'}; {hint} "
        "A Hugging Face model is named owner/model, and your own as module:function."
    )


@dataclass(frozen=True)
class _Named(Source):
    library: ClassVar[str]
    architecture: str
    tag: str

    def __str__(self) -> str:
        return f"{self.library}/{self.name}"

    @property
    def name(self) -> str:
        return f"{self.architecture}{'.' * bool(self.tag)}{self.tag}"

    @abstractmethod
    def tags(self) -> list[str]:
        """The names of its pretrained weights."""

    @abstractmethod
    def build(self, arguments: Arguments, pretrained: bool = False) -> nn.Module: ...

    def pretrained(self, arguments: Arguments) -> nn.Module:
        if not self.tags():
            raise LoadError(f"{self} has no pretrained weights; pass a file as --checkpoint.")
        suspects = "--args and the connection" if arguments else "the connection"
        way_out = f"Check {suspects}, or pass a file as --checkpoint."
        with explained(f"could not load the pretrained weights of {self}", way_out):
            return self.build(arguments, pretrained=True)


class _Timm(_Named):
    library = "timm"

    def tags(self) -> list[str]:
        return [full.partition(".")[2] for full in timm.list_pretrained(f"{self.architecture}.*")]

    def call(self, arguments: Arguments) -> str:
        return spelled("timm.create_model", self.name, arguments=arguments)

    def build(self, arguments: Arguments, pretrained: bool = False) -> nn.Module:
        usual = timm.models.get_pretrained_cfg_value(self.name, "num_classes") if pretrained else 0
        if pretrained and arguments.get("num_classes") not in (None, 0, usual):
            raise LoadError(
                f"{self} has weights for {usual} classes, so another head would be random; "
                "pass its weights as --checkpoint."
            )
        model: nn.Module = timm.create_model(self.name, pretrained, **arguments)
        return model

    def usual_input(self, model: nn.Module, arguments: Arguments) -> Input:
        channels, *size = resolve_model_data_config(model)["input_size"]
        size = to_2tuple(arguments.get("img_size") or size)
        return Input((1, arguments.get("in_chans") or channels), tuple(size))

    def guess(self, state: State, model: nn.Module) -> Arguments:
        return {"num_classes": class_count(state, model)}  # 0 builds it with no classifier

    def advice(self) -> str:
        if self.architecture in torchvision.models.list_models():
            return f"{super().advice()} It may be torchvision/{self.architecture}."
        return super().advice()


class _Torchvision(_Named):
    library = "torchvision"

    def tags(self) -> list[str]:
        return list(torchvision.models.get_model_weights(self.architecture).__members__)

    def call(self, arguments: Arguments) -> str:
        return spelled("torchvision.models.get_model", self.architecture, arguments=arguments)

    def build(self, arguments: Arguments, pretrained: bool = False) -> nn.Module:
        builder = torchvision.models.get_model_builder(self.architecture)
        weights: dict[str, Any] = {"weights": (self.tag or "DEFAULT") if pretrained else None}
        if "weights_backbone" in inspect.signature(builder).parameters:
            weights["weights_backbone"] = None
        model: nn.Module = builder(**weights, **arguments)
        return model

    def usual_input(self, model: nn.Module, arguments: Arguments) -> Input:
        weights = torchvision.models.get_model_weights(self.architecture)[self.tag or "DEFAULT"]
        size = list(getattr(weights.transforms(), "crop_size", _USUAL_SIZE))
        size = [arguments["image_size"]] if "image_size" in arguments else size
        frames = [_VIDEO_FRAMES] if any(isinstance(m, nn.Conv3d) for m in model.modules()) else []
        return Input((1, 3), (*frames, size[0], size[-1]))

    def guess(self, state: State, model: nn.Module) -> Arguments:
        guess: dict[str, Any] = {}
        if classes := class_count(state, model):
            guess["num_classes"] = classes
        if getattr(model, "aux_logits", False) and not any(map(is_auxiliary, state)):
            guess["aux_logits"] = False
        return guess

    def advice(self) -> str:
        return f"{super().advice()} A model that was edited needs a module:function."
