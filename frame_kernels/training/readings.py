"""Brings measurements to the host without waiting for the step that takes them."""

from collections import deque

import torch
from torch import Tensor

from frame_kernels.core.graphs import is_capturing

_LAG = 4  # steps; a fixed number, not whatever has arrived, so that ranks decide alike


class Readings:
    """Of one quantity. On the CPU a reading is due at once; elsewhere, `_LAG` steps later."""

    def __init__(self) -> None:
        self._queue: deque[tuple[int, Tensor, torch.Event | None]] = deque()
        self._latest: list[float] = []

    def exchange(self, values: Tensor, step: int) -> list[float]:
        """Takes a vector, and gives the `latest`."""
        if is_capturing(values.device):
            return self._latest
        copy, copied = values.to("cpu", non_blocking=True), None
        if not values.is_cpu:
            copied = torch.accelerator.current_stream(values.device).record_event()
        self._queue.append((step + lag_on(values.device), copy, copied))
        return self.latest(step)

    def latest(self, step: int) -> list[float]:
        """That is due; empty if none has been."""
        while self._queue and self._queue[0][0] <= step:
            _, copy, copied = self._queue.popleft()
            if copied is not None:
                copied.synchronize()
            self._latest = copy.tolist()
        return self._latest


def lag_on(device: torch.device) -> int:
    return 0 if device.type == "cpu" else _LAG
