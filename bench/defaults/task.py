"""What every task has: a model, an optimizer, a loss for each step, and a score."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from bench.thesis.settings import Recipe

Split = Literal["validation", "test"]


@dataclass(frozen=True)
class Setup:
    """Where a task runs."""

    data: Path
    device: torch.device
    precision: str

    def autocast(self) -> torch.autocast:
        enabled = self.precision != "float32"
        return torch.autocast(self.device.type, getattr(torch, self.precision), enabled=enabled)


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """Its fields decide a run's outcome, and are stored with it."""

    measure: ClassVar[str]
    digits: ClassVar[int] = 2

    recipe: Recipe
    rate: float
    decay: float = 0.0
    steps: int
    batch: int

    @abstractmethod
    def model(self) -> nn.Module: ...

    @abstractmethod
    def losses(self, model: nn.Module, setup: Setup) -> Iterator[Tensor]:
        """One for each step, without end."""

    @abstractmethod
    def score(self, model: nn.Module, setup: Setup, split: Split) -> float: ...

    @abstractmethod
    def fingerprint(self, setup: Setup) -> str:
        """Of the data."""

    def rate_factor(self, step: int) -> float:
        """A linear rise over the first twentieth of the steps, and a cosine's fall."""
        rise = min(1.0, 20 * (step + 1) / self.steps)
        return rise * (1 + math.cos(math.pi * step / self.steps)) / 2
