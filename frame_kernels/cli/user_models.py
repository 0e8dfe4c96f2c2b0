"""Models and examples that a user's own function builds."""

import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from frame_kernels.cli.errors import LoadError, explained
from frame_kernels.cli.source import Arguments, Source, spelled


def imported(name: str) -> Callable[..., Any]:
    """``package.module:function``, with the current folder searched first, as by ``python -m``."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    way_out = "Write package.module:function, without .py, from the folder that holds the package."
    with explained(f"could not import {name}", way_out):
        try:
            function: Callable[..., Any] = pkgutil.resolve_name(name)
        except SystemExit as stop:
            raise LoadError(
                f"importing {name} ran a script, which exited; "
                'put that part under `if __name__ == "__main__":`.'
            ) from stop
    if isinstance(function, nn.Module) or not callable(function):
        raise LoadError(f"{name} is a {type(function).__name__}; name a function or a class.")
    return function


class UserModel(Source):
    def __init__(self, name: str) -> None:
        self.name, self.function = name, imported(name)

    def __str__(self) -> str:
        return self.name

    def call(self, arguments: Arguments) -> str:
        return spelled(self.name, arguments=arguments)

    def build(self, arguments: Arguments) -> nn.Module:
        model = self.function(**arguments)
        if not isinstance(model, nn.Module):
            raise LoadError(f"{self} returned a {type(model).__name__}; return an nn.Module.")
        return model

    def pretrained(self, arguments: Arguments) -> nn.Module:
        return self.build(arguments)
