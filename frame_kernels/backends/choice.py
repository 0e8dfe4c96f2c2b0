"""Chooses a back end.

Each is a module with ``check(device)``, which raises `Unavailable` if it cannot run there, and
``prepare(plan) -> Launch``. Those for GPUs also have ``scale(flat, factor)``, which multiplies a
gradient in place unless the factor is 1, and ``tile_choices(device, operand, form)``, which lists
the tiles to time, the table's first.
"""

import functools
import importlib
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from frame_kernels.backends.gpu import long_kernels, tuning
from frame_kernels.backends.gpu.items import Tiles
from frame_kernels.backends.gpu.launch import precision
from frame_kernels.backends.gpu.self_check import self_check
from frame_kernels.backends.native import Unavailable
from frame_kernels.core.job import Form
from frame_kernels.core.plan import Launch, Plan
from frame_kernels.core.precision import cpu_may_round


class Backend(NamedTuple):
    module: str
    device_type: str | None  # on which "auto" considers it; None for all

    @property
    def is_gpu_kernel(self) -> bool:
        return self.module.startswith("gpu.")


class Choice(NamedTuple):
    name: str
    tiles: Tiles | None = None  # the shape that won, if any were timed


BACKENDS = {  # best first
    "triton": Backend("gpu.triton_launch", "cuda"),
    "cuda": Backend("gpu.cuda", "cuda"),
    "cpu": Backend("cpu", "cpu"),
    "torch": Backend("pytorch.launch", None),
}

_winners: dict[Hashable, tuple[str, tuning.Candidate] | None] = {}


def available_backends(device: torch.device | str = "cpu") -> list[str]:
    """The names of the back ends that can run on `device`, best first."""
    device = torch.device(device)
    try:
        device = torch.empty(0, device=device).device  # "cuda" gains its index
    except (AssertionError, RuntimeError):  # each kind of device has its own way to be absent
        return []
    return [
        name
        for name in _candidates(device)
        if not _obstacle(name, device, torch.float32, "hinge", precision())
    ]


def resolve(name: str, device: torch.device, dtype: torch.dtype, form: Form = "hinge") -> str:
    """The back end that `name` stands for. Raises if it cannot run."""
    if name == "auto":
        return _best(device, dtype, form)
    if why := _obstacle(name, device, dtype, form, precision()):
        raise RuntimeError(f"backend {name!r} cannot run on {device}: {why}. Use backend='auto'.")
    return name


def prepare_for(
    name: str, plan: Plan, weights: Sequence[Tensor], gradient: bool
) -> tuple[Choice, Launch]:
    """Where tuning applies, it takes whatever is fastest on `weights`."""
    usual = resolve(name, plan.device, plan.dtype, plan.form)
    if not BACKENDS[usual].is_gpu_kernel:
        return Choice(usual), _module(usual).prepare(plan)
    if not (short := long_kernels.short_layers(plan)):
        return Choice(usual), _module("torch").prepare(plan)
    own = [weights[index] for index in short]
    choice, kernel = _kernel_for(name, usual, long_kernels.only(plan, short), own, gradient)
    return choice, long_kernels.joined(plan, short, kernel)


def _kernel_for(
    name: str, usual: str, plan: Plan, weights: Sequence[Tensor], gradient: bool
) -> tuple[Choice, Launch]:
    launch = _module(usual).prepare(plan)
    if not tuning.applies_to(plan):
        return Choice(usual), launch
    # Bounds and labels make a new plan, and no difference to its time.
    shapes = [(x.bank, x.strides, x.gradient_start >= 0) for x in plan.layers]
    key = (name, plan.device, plan.dtype, plan.form, precision(), gradient, *shapes)
    if key not in _winners:
        entries = _contenders(name, plan)
        launches = [candidate.prepare(plan) for _, candidate in entries]
        index = tuning.fastest(launches, plan, weights, gradient) if len(entries) > 1 else None
        _winners[key] = None if index is None else entries[index]
    if (winner := _winners[key]) is None:
        return Choice(usual), launch
    return Choice(winner[0], winner[1].tiles), winner[1].prepare(plan)


def _contenders(name: str, plan: Plan) -> list[tuple[str, tuning.Candidate]]:
    found = []
    for other in _candidates(plan.device) if name == "auto" else [name]:
        with suppress(torch.OutOfMemoryError):  # in another back end's self-check
            arguments = (other, plan.device, plan.dtype, plan.form, precision())
            if BACKENDS[other].is_gpu_kernel and not _obstacle(*arguments):
                found += [(other, each) for each in tuning.candidates(_module(other), plan)]
    return found


def settings() -> tuple[str, bool, bool]:
    """PyTorch's switches on which a choice depends."""
    return precision(), tuning.is_on(), cpu_may_round()


def scaler(name: str) -> Callable[[Tensor, Tensor], object]:
    """How back end `name` multiplies a flat gradient by a scalar tensor, in place."""
    return getattr(_module(name), "scale", _scale)


def _scale(flat: Tensor, factor: Tensor) -> None:
    if not (factor.is_cpu and factor.item() == 1):
        flat.mul_(factor)


def _candidates(device: torch.device) -> list[str]:
    return [name for name, x in BACKENDS.items() if x.device_type in (device.type, None)]


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{BACKENDS[name].module}")


@functools.cache
def _obstacle(
    name: str, device: torch.device, dtype: torch.dtype, form: Form, _precision: str
) -> str | None:
    try:
        _module(name).check(device)
        if BACKENDS[name].is_gpu_kernel:
            self_check(_module(name), device, dtype, form)
    except Unavailable as error:
        return str(error)
    return None


def _best(device: torch.device, dtype: torch.dtype, form: Form) -> str:
    reasons = ""
    for name in _candidates(device):
        if not (obstacle := _obstacle(name, device, dtype, form, precision())):
            break
        reasons += f" {name!r} cannot run: {obstacle}."
    if reasons:
        _warn_once(f"frame_kernels is falling back to {name!r} on {device}.{reasons}")
    return name


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
