"""A progress bar that shows only in a terminal or a notebook."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def tracked(items: Sequence[Item], description: str, wanted: bool) -> Iterable[Item]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    hidden = not (wanted and (console.is_terminal or console.is_jupyter))
    return track(items, description, console=console, transient=True, disable=hidden)
