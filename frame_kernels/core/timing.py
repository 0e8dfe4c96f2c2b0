"""The wall time of a call."""

import time
from collections.abc import Callable

import torch


def seconds(call: Callable[[], object], device: torch.device | str = "cpu") -> float:
    """From an idle `device` until it is idle again."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start
