"""Forward plus backward beside the baselines, per layer and per model: ``pytest bench``."""

from typing import Any

import pytest
import torch

import frame_kernels as fk
from bench.common import baselines, measure, resnets
from bench.common.models import LAYERS

SUBJECTS = LAYERS | {"resnet34": resnets.resnet34, "resnet50": resnets.resnet50}
CONTENDERS = [
    (device, name)
    for device in (["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
    for name in [*fk.available_backends(device), *baselines.GRAMS]
]


@pytest.mark.benchmark(min_rounds=3, max_time=1)
@pytest.mark.parametrize(("device", "name"), CONTENDERS)
@pytest.mark.parametrize("subject", SUBJECTS)
def test_forward_backward(benchmark: Any, subject: str, device: str, name: str) -> None:
    torch.manual_seed(0)
    model = SUBJECTS[subject]().to(device)
    penalties = measure.penalties(model, fk.available_backends(device))
    call = measure.forward_backward(penalties[name], model)
    if name != baselines.INEXACT:
        torch.testing.assert_close(penalties[name](), penalties["torch"](), rtol=1e-3, atol=0)

    def finished_call() -> None:
        call()
        torch.get_device_module(device).synchronize()

    benchmark.group = f"{subject} on {device}"
    benchmark.extra_info |= {"name": name, "peak_bytes": measure.peak_memory(call, model, device)}
    benchmark(finished_call)
