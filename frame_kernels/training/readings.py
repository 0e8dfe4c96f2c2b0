"""Brings measurements to the host without waiting for the step that takes them."""

from collections import deque

import torch
from torch import Tensor

_LAG = 4  # a fixed number, not whatever has arrived, so that ranks decide alike


class Readings:
    """Of one quantity. On the CPU a reading is of now; elsewhere, of `_LAG` readings ago."""

    def __init__(self) -> None:
        self._queue: deque[tuple[Tensor, torch.Event | None]] = deque()
        self._latest: list[float] | None = None

    def exchange(self, values: Tensor) -> list[float] | None:
        """Takes a vector, and gives the latest that is due, if there has been one."""
        if values.is_cuda and torch.cuda.is_current_stream_capturing():
            return self._latest
        copy, copied = values.to("cpu", non_blocking=True), None
        if not values.is_cpu:
            copied = torch.accelerator.current_stream(values.device).record_event()
        self._queue.append((copy, copied))
        if len(self._queue) > lag_on(values.device):
            copy, copied = self._queue.popleft()
            if copied is not None:
                copied.synchronize()
            self._latest = copy.tolist()
        return self._latest


def lag_on(device: torch.device) -> int:
    return 0 if device.type == "cpu" else _LAG
