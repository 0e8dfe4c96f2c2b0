"""What only a GPU can show: streams, graphs, repeatability, kernel counts and the sanitizer."""

import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import frame_kernels as fk
from frame_kernels.backends import choice
from tests import ROOT
from tests.mixed import STRENGTH, Mixed
from tests.oracle import error

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ["triton", "cuda"])]

SECOND = 2_000_000_000  # clock cycles, roughly


def network():
    model = nn.Sequential(
        nn.Conv2d(3, 70, 7, stride=2, bias=False),
        nn.Conv2d(70, 300, 3, bias=False),
        nn.Conv2d(300, 300, 3, bias=False),
        nn.Conv2d(300, 300, 5, groups=300, bias=False),
        nn.Conv2d(300, 300, 3, groups=30, bias=False),
        nn.Linear(520, 400, bias=False),
    )
    refill(model)
    return model.cuda()


@torch.no_grad()
def refill(model):
    for weight in model.parameters():
        weight.copy_(torch.randint(-2, 3, weight.shape) / 16)


def step(regularizer, model):
    total = regularizer()
    return [total.detach(), *torch.autograd.grad(total, list(model.parameters()))]


def assert_right(results, model):
    wanted = step(fk.FrameRegularizer(model, backend="torch"), model)
    assert all(error(ours, theirs) < 2e-3 for ours, theirs in zip(results, wanted, strict=True))


def warmed_up_on_a_stream(backend):
    model, stream = network(), torch.cuda.Stream()
    regularizer = fk.FrameRegularizer(model, backend=backend)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        model[1].weight.detach().mul_(1)
        step(regularizer, model)
    torch.cuda.synchronize()
    return model, regularizer, stream


def test_side_stream(backend):
    model, regularizer, stream = warmed_up_on_a_stream(backend)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(SECOND)  # a kernel on any other stream would see the old weights
        model[1].weight.detach().mul_(2)
        results = step(regularizer, model)
    assert not stream.query()
    stream.synchronize()
    assert_right(results, model)


def test_two_streams_at_once(backend):
    pair, results = [warmed_up_on_a_stream(backend) for _ in range(2)], []
    torch.cuda._sleep(SECOND)  # both queues fill meanwhile, and then start together
    for model, regularizer, stream in pair:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            results += [(step(regularizer, model), model) for _ in range(10)]
    torch.cuda.synchronize()
    for result in results:
        assert_right(*result)


def test_graph_replay_of_row_sums_with_their_kept_signs(backend):
    model, graph = network(), torch.cuda.CUDAGraph()

    def gradient(name):
        radius = fk.gram_row_sums(model[1].weight, backend=name)[1]
        return torch.autograd.grad(radius.square().sum(), model[1].weight)[0]

    gradient(backend)
    with torch.cuda.graph(graph):
        result = gradient(backend)
    for _ in range(3):
        refill(model)
        graph.replay()
        assert error(result, gradient("torch")) < 2e-3


@pytest.mark.parametrize("computed", [False, True], ids=["parameters", "computed weights"])
def test_graph_replay(backend, computed):
    model, graph, stream = network(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    if computed:  # its address during capture is new, so the graph must upload it
        nn.utils.parametrize.register_parametrization(model[1], "weight", nn.ReLU())
    regularizer = fk.FrameRegularizer(model, backend=backend)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(regularizer, model)
    with torch.cuda.graph(graph):
        results = step(regularizer, model)
    for _ in range(3):
        refill(model)
        graph.replay()
        assert_right(results, model)


def test_a_tuned_call_is_right_and_can_be_captured(backend, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    test_graph_replay(backend, computed=False)


def test_a_thousand_repeats_agree_to_the_bit(backend):
    """Two models take turns in one workspace, so a read that comes too early finds wrong values."""
    pairs = [(fk.FrameRegularizer(m, backend=backend), m) for m in (network(), network())]
    firsts = [step(*pair) for pair in pairs]
    for first, (_, model) in zip(firsts, pairs, strict=True):
        assert_right(first, model)
    for repeat in range(1000):
        assert all(map(torch.equal, step(*pairs[repeat % 2]), firsts[repeat % 2]))


@pytest.mark.parametrize("form", ["distance", "step"])
def test_the_other_forms_repeat_to_the_bit_with_no_host_sync(backend, form):
    mixed = Mixed(300, device="cuda", wide=True, form=form)
    _, launch = choice.prepare_for(backend, mixed.plan, mixed.weights, True)
    before, buffers = [weight.clone() for weight in mixed.weights], mixed.buffers()

    def results():
        torch._foreach_copy_(mixed.weights, before)
        launch(mixed.weights, buffers, STRENGTH)
        written = mixed.weights if form == "step" else mixed.plan.gradients_in(buffers.gradient)
        return torch.cat([tensor.flatten() for tensor in (buffers.sums, *written)])

    first = results()
    assert mixed.error(buffers) < 2e-3
    torch.cuda.set_sync_debug_mode("error")
    try:
        differences = sum((results() != first).sum() for _ in range(1000))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert differences == 0


def test_one_kernel_each_way_and_no_host_sync(backend):
    def kernels(function):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            torch.cuda.set_sync_debug_mode("error")
            try:
                result = function()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
        names = [
            e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA
        ]
        return result, [name for name in names if "Memset" not in name and "Fill" not in name]

    model, one = network(), torch.ones((), device="cuda")
    regularizer = fk.FrameRegularizer(model, backend=backend)
    step(regularizer, model)
    total, forward = kernels(regularizer)
    _, backward = kernels(lambda: torch.autograd.grad(total, list(model.parameters()), one))
    assert len(forward) == 1, forward
    assert "frame_kernel" in forward[0]
    assert len(backward) == 1, backward
    assert "scale_kernel" in backward[0]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(backend):
    model = network().to("cuda:1")
    assert_right(step(fk.FrameRegularizer(model, backend=backend), model), model)
    assert torch.cuda.current_device() == 0


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_compute_sanitizer(backend, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # or overruns land in its pool
    script = "from tests.backends.test_gpu import *; "
    script += f"fk.FrameRegularizer(network(), backend={backend!r})()"
    sanitizer = ["compute-sanitizer", "--error-exitcode=9", "--kernel-name", "kns=frame_kernel"]
    probe = [*sanitizer, sys.executable, "-c", "import torch; torch.ones(1, device='cuda').item()"]
    if (done := subprocess.run(probe, capture_output=True, text=True)).returncode:
        pytest.skip(f"compute-sanitizer cannot start here: {(done.stdout + done.stderr)[-300:]}")
    subprocess.run([*sanitizer, sys.executable, "-c", script], check=True, cwd=ROOT)
