"""Chooses a back end.

Each is a module with ``check(device)``, which raises `Unavailable` if it cannot run there, and
``prepare(plan) -> Launch``. None of them knows about stride, dilation or sides. Those for GPUs also
have ``scale(flat, factor)``, which multiplies a gradient in place unless the factor is 1.
"""

import functools
import importlib
import warnings
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from frame_kernels.backends.gpu.self_check import self_check
from frame_kernels.backends.native import Unavailable
from frame_kernels.core.plan import Launch, Plan

_MODULES = {
    "triton": "gpu.triton_launch",
    "cuda": "gpu.cuda",
    "cpu": "cpu",
    "torch": "pytorch.launch",
}
_GPU = ("triton", "cuda")
_FUSED = {"cuda": _GPU, "cpu": ("cpu",)}  # by device type, best first


def available_backends(device: torch.device | str = "cpu") -> list[str]:
    """The names of the back ends that can run on `device`, best first."""
    device = torch.empty(0, device=device).device  # "cuda" gains its index
    return [name for name in _candidates(device) if not _obstacle(name, device, torch.float32)]


def prepare(name: str, plan: Plan) -> tuple[str, Launch]:
    """The back end that `name` stands for, and its launch for `plan`."""
    if plan.squared and name in _GPU:
        raise RuntimeError(f"backend {name!r} computes only the frame penalty; use 'torch'.")
    if name == "auto":
        name = "torch" if plan.squared and plan.device.type != "cpu" else _best(plan)
    elif obstacle := _obstacle(name, plan.device, plan.dtype):
        raise RuntimeError(
            f"backend {name!r} cannot run on {plan.device}: {obstacle}. Use backend='auto'."
        )
    return name, _module(name).prepare(plan)


def scaler(name: str) -> Callable[[Tensor, Tensor], object]:
    """How back end `name` multiplies a flat gradient by a scalar tensor, in place."""
    return _module(name).scale if name in _GPU else _scale


def _scale(flat: Tensor, factor: Tensor) -> None:
    if not (factor.is_cpu and factor.item() == 1):
        flat.mul_(factor)


def _candidates(device: torch.device) -> tuple[str, ...]:
    return (*_FUSED.get(device.type, ()), "torch")


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{_MODULES[name]}")


@functools.cache
def _obstacle(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        _module(name).check(device)
        if name in _GPU:
            self_check(_module(name).prepare, device, dtype)
    except Unavailable as error:
        return str(error)
    return None


def _best(plan: Plan) -> str:
    reasons = ""
    for name in _candidates(plan.device):
        if not (obstacle := _obstacle(name, plan.device, plan.dtype)):
            break
        reasons += f" {name!r} cannot run: {obstacle}."
    if reasons:
        _warn_once(f"frame_kernels is falling back to {name!r} on {plan.device}.{reasons}")
    return name


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
