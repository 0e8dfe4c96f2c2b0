"""The CUDA kernel without a GPU: its source under sanitizers, and its compiled code."""

import pickle
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from frame_kernels.backends import native
from frame_kernels.backends.gpu import cuda, tuning
from frame_kernels.backends.gpu import launch as gpu
from frame_kernels.backends.gpu.items import ItemRecord, Tiles
from tests import emulator, sanitizers
from tests.mixed import FORMS, STRENGTH, Mixed, outputs

VARIANTS = [
    (operand, tiles) for operand, all_tiles in tuning.CUDA_TILES.items() for tiles in all_tiles
]
DEFAULT = VARIANTS[0]
FOR_SQUARES = [(operand, all_tiles[0]) for operand, all_tiles in tuning.CUDA_TILES.items()]
BUILT = [(each, form) for form in FORMS for each in (VARIANTS if form == "hinge" else FOR_SQUARES)]

MISSING_BARRIER = ("cuda/product.cuh", "__syncthreads();  // this stage has arrived", "//")
OUT_OF_RANGE_LOAD = ("cuda/work.cuh", "column >= unit.columns", "column > unit.columns")


def replay(
    folder, variant, sanitizer=None, plant=None, tamper=lambda arguments: None, form="hinge"
):
    """Runs the mixed job in another process. Gives what it printed, and the error if it ended."""
    operand, tiles = variant
    real = torch.float64 if operand == torch.float64 else torch.float32
    mixed = Mixed(tiles.size, real, form=form)
    buffers, calls = mixed.buffers(), []
    with torch.backends.cudnn.flags(allow_tf32=operand == torch.float16):
        gpu.prepare(mixed.plan, lambda *_: tiles, calls.append)(mixed.weights, buffers, STRENGTH)
    (call,) = calls
    tamper(call)
    for tensor in outputs(call):
        tensor.untyped_storage().fill_(255)
    memory = [call.words, call.addresses, call.workspace, call.counters, *outputs(call)[1:]]
    recording = folder / "launch.pickle"
    contents = [[t.numpy().tobytes() for t in tensors] for tensors in (mixed.weights, memory)]
    *settings, _, device, stream = cuda.kernel_arguments(call)[1:]
    recording.write_bytes(pickle.dumps([*contents, (*settings, tuple(tiles), device, stream)]))
    module = emulator.build(sanitizer, plant)
    # ThreadSanitizer needs addresses that are not randomised.
    done = subprocess.run(
        ["setarch", "-R", sys.executable, emulator.HERE / "replay.py", module.parent, recording],
        env=sanitizers.environment(sanitizer) if sanitizer else None,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        return done.stderr, None
    results = pickle.loads(recording.read_bytes())
    for tensor, data in zip(mixed.weights + memory, results, strict=True):
        tensor.view(-1).copy_(torch.frombuffer(bytearray(data), dtype=tensor.dtype))
    return done.stderr, mixed.error(buffers)


@pytest.mark.parametrize(("variant", "form"), BUILT, ids=str)
@pytest.mark.parametrize("sanitizer", ["thread", "address"])
def test_clean_under_sanitizers(tmp_path, sanitizer, variant, form):
    printed, error = replay(tmp_path, variant, sanitizer, form=form)
    assert printed == ""
    assert error < {torch.float16: 2e-3, torch.float32: 1e-5, torch.float64: 1e-12}[variant[0]]


def test_a_missing_barrier_is_caught(tmp_path):
    printed, _ = replay(tmp_path, DEFAULT, "thread", MISSING_BARRIER)
    assert "ThreadSanitizer: data race" in printed


def test_an_out_of_range_load_is_caught(tmp_path):
    printed, _ = replay(tmp_path, DEFAULT, "address", OUT_OF_RANGE_LOAD)
    assert "AddressSanitizer: heap-buffer-overflow" in printed


def test_a_wait_that_cannot_end_traps(tmp_path, monkeypatch):
    def tamper(call):
        call.words[call.batch.items_at + ItemRecord._fields.index("after")] = 1 << 20

    monkeypatch.setenv("FK_IMPATIENT", "1")
    assert replay(tmp_path, VARIANTS[1], tamper=tamper) == ("emulator: trap\n", None)


@pytest.mark.parametrize(
    ("change", "message"),
    [({6: 1}, "CUDA failed to select the device"), ({5: Tiles(8, 8, 8, 1, 2)}, "not built for")],
)
def test_a_failed_launch_raises(emulated_module, change, message):
    def run(call):
        emulated_module.launch(*(dict(enumerate(cuda.kernel_arguments(call))) | change).values())

    mixed = Mixed(2)
    with pytest.raises((RuntimeError, ValueError), match=message):
        gpu.prepare(mixed.plan, cuda.tiles_for, run)(mixed.weights, mixed.plan.buffers(False), 1.0)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_compiled_code(tmp_path):
    pytest.importorskip("triton")  # for its disassembler
    from tests.triton_compile import disassemble

    source, cubin = emulator.ROOT / "csrc/cuda/launch.cu", tmp_path / "kernel.cubin"
    command = ["nvcc", "-std=c++17", "-arch=sm_80", "-cubin", source, "-o", cubin]
    subprocess.run([*command, "--fdevice-syntax-only", "-Werror=all-warnings"], check=True)
    kernels = disassemble(Path(native.load("_cuda").__file__).read_bytes()).split("Function : ")[1:]
    kernels = [sass for sass in kernels if "frame_kernel" in sass.splitlines()[0]]
    built_for = Counter(re.search(r"EF_CUDA_SM(\d+)", sass)[1] for sass in kernels)
    old = min(built_for)
    assert old in ("70", "75")
    assert built_for == dict.fromkeys([old, "80", "90"], len(VARIANTS) + len(FOR_SQUARES))
    for sass in kernels:
        half = "__half" in sass.splitlines()[0]
        if f"EF_CUDA_SM{old}" in sass:
            assert half or re.search(r"\b[FD]FMA", sass)
        else:
            assert ("HMMA" in sass) == half
            assert re.search(r"LDGSTS\S*\.128", sass)
        assert not re.search(r"\b(STL|LDL)", sass)
        assert not re.search(r"LDG\S*\.CONSTANT", sass)
        assert "BPT.TRAP" in sass
