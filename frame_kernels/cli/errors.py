"""Turns what goes wrong in other people's code into one message."""

import importlib.util
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class LoadError(ValueError):
    """A model, a checkpoint or an example cannot be loaded; the message says why."""


@contextmanager
def explained(what: str, way_out: str) -> Iterator[None]:
    """For builders, forward passes and download clients, each of which has its own exceptions."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        cause = cause or traceback.extract_tb(error.__traceback__)[-1].line or ""  # a bare assert
        raise LoadError(f"{what}: {cause} ({type(error).__name__})\n{way_out}") from error


def require(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise LoadError(
            f"the report needs {', '.join(missing)}; "
            "install the package with its extra, as frame-kernels[report]."
        )
