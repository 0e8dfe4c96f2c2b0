"""What the command needs of each place that models come from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from frame_kernels.cli.checkpoints import State

Arguments = Mapping[str, Any]


class Input(NamedTuple):
    """The input that a model was made for."""

    leading: tuple[int, ...]  # batch and channels
    size: tuple[int, ...]  # what --input-size replaces
    tokens: bool = False
    keyword: str | None = None  # None for the only positional argument
    others: Mapping[str, Tensor] = {}


class Source(ABC):
    """Its ``str`` is its name on the command line."""

    @abstractmethod
    def call(self, arguments: Arguments) -> str:
        """The builder and its arguments, as Python."""

    @abstractmethod
    def build(self, arguments: Arguments) -> nn.Module:
        """The model, for a checkpoint to fill. No weights are downloaded."""

    @abstractmethod
    def pretrained(self, arguments: Arguments) -> nn.Module:
        """The model with its own weights."""

    def usual_input(self, model: nn.Module, arguments: Arguments) -> Input | None:
        return None

    def guess(self, state: State, model: nn.Module) -> Arguments:
        """Further arguments that `state` may have been saved with, as it does not fit `model`."""
        return {}

    def converted(self, state: State, arguments: Arguments) -> nn.Module | None:
        """The model, if its library saves under other names than the model's, and `state` fits."""
        return None

    def advice(self) -> str:
        """For a checkpoint that does not fit."""
        return "Name the model that it was saved from, and give its arguments with --args."


def spelled(function: str, *positional: str, arguments: Arguments) -> str:
    keywords = (f"{key}={value!r}" for key, value in arguments.items())
    return f"{function}({', '.join([*map(repr, positional), *keywords])})"
