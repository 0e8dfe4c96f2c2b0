"""Time and peak memory of a call, and the calls that every benchmark compares."""

import itertools
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

import frame_kernels as fk
from bench.common import baselines
from frame_kernels.backends import cpu
from frame_kernels.core import gradient_pool, timing

Call = Callable[[], object]
Penalty = Callable[[], Tensor]

_BURST = 0.05  # seconds for which one call is repeated before the next has its turn


def penalties(model: nn.Module, backends: list[str]) -> dict[str, Penalty]:
    """The regularizer of `model`, by each of `backends` and then by each baseline."""
    ours: dict[str, Penalty] = {
        name: fk.FrameRegularizer(model, backend=name)  # type: ignore[arg-type]
        for name in backends
    }
    return ours | {
        name: baselines.regularizer(model, gram) for name, gram in baselines.GRAMS.items()
    }


def forward_backward(penalty: Penalty, model: nn.Module) -> Call:
    parameters = list(model.parameters())

    def call() -> None:
        for parameter in parameters:
            parameter.grad = None
        penalty().backward()

    return call


def compare(calls: Mapping[str, Call], seconds: float, device: str = "cpu") -> dict[str, float]:
    """Each call's median wall time, after a warm-up.

    Calls take turns until each has had `seconds`, so a slow spell of the machine hits all alike.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    while sum(samples[name := min(samples, key=lambda name: sum(samples[name]))]) < seconds:
        end = time.perf_counter() + min(_BURST, seconds)
        while time.perf_counter() < end:
            samples[name].append(timing.seconds(calls[name], device))
    return {name: statistics.median(times) for name, times in samples.items()}


def host_time(call: Call, seconds: float, device: str) -> float:
    """The median time until `call` returns, from an idle device."""
    samples: list[float] = []
    while sum(samples) < seconds:
        torch.get_device_module(device).synchronize()
        samples.append(timing.seconds(call))
    return statistics.median(samples)


def peak_memory(call: Call, model: nn.Module, device: str = "cpu") -> int:
    """The most bytes that torch's allocator holds for `call`, beyond the weights' gradients."""
    model.zero_grad()
    vars(cpu._local).clear()  # so that what the CPU back end keeps between calls is counted
    gradient_pool._spare.clear()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        peak = torch.cuda.max_memory_allocated() - before
    else:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            call()
        events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        peak = max(itertools.accumulate(event.nbytes() for event in events))
    return peak - sum(p.grad.nbytes for p in model.parameters() if p.grad is not None)


def hardware(device: str = "cpu") -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((x.split(": ")[1] for x in lines if x.startswith("model name")), platform.machine())
    threads = torch.get_num_threads()
    return f"{name}, {cpu.instruction_set()}, {threads} threads, torch {torch.__version__}"
