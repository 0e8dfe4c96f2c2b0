"""A run's regularizer and optimizer."""

from typing import Any

import torch
from torch import nn

import frame_kernels as fk
from bench.thesis.settings import Recipe, Settings
from frame_kernels.regularizers.base import Regularizer


def selection(settings: Settings) -> dict[str, Any]:
    """The covered layers, as keyword arguments."""
    return {"layers": "*", "exclude": () if settings.classifier else nn.Linear}


def initialise(model: nn.Module, settings: Settings) -> None:
    if settings.init == "tight":
        fk.init_tight_frame_(model, settings.bounds, **selection(settings))


def regularizer_of(model: nn.Module, settings: Settings, strength: float) -> Regularizer | None:
    options = selection(settings)
    if settings.method == "decay":
        return None
    if settings.method == "frame":
        return fk.FrameRegularizer(
            model, settings.bounds, strength=strength, weighting=settings.weighting, **options
        )
    rival = {
        "energy": fk.HypersphericalEnergy,
        "orthogonal": fk.WeightOrthogonalization,
        "srip": fk.SRIP,
        "orthoconv": fk.OrthogonalConvolutions,
    }[settings.method]
    regularizer: Regularizer = rival(model, strength=strength, **options)
    return regularizer


def optimizer_of(
    model: nn.Module, recipe: Recipe, rate: float, decay: float
) -> torch.optim.Optimizer:
    if recipe == "sgd":
        return torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=decay)
    adam = torch.optim.Adam if recipe == "adam" else torch.optim.AdamW
    return adam(model.parameters(), rate, weight_decay=decay)
