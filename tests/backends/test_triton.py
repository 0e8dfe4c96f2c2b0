"""What can be known of the Triton kernel without a GPU: its compiled code, and its waits."""

import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import time

import pytest
import torch

from frame_kernels.backends.gpu import launch as gpu
from frame_kernels.backends.gpu import triton_launch, tuning
from frame_kernels.backends.gpu.items import SHALLOW, ItemKind, ItemRecord
from frame_kernels.core.job import DEFAULT_BOUNDS, Bounds, Job, LayerSpec
from frame_kernels.core.plan import make_plan
from frame_kernels.core.validation import checked_geometry
from frame_kernels.runtime.step import step
from tests import ROOT
from tests.conftest import INTERPRETING
from tests.mixed import FORMS, STRENGTH, Mixed, newton_schulz, outputs
from tests.oracle import Case, error, expected

pytest.importorskip("triton")

interpreted = pytest.mark.skipif(not INTERPRETING, reason="needs Triton's interpreter")

# Weight, operand and form; "step" and "distance" are one kernel. Each architecture from sm_80 gets
# the default of both kernels, and the hinge with each type of operand. The weight's type matters
# only to the loads of pack items, so its other pairings are shared out.
EVERYWHERE = [
    ("float32", "float16", "hinge"),
    ("float32", "float16", "step"),
    ("float64", "float64", "hinge"),
]
VARIANTS = {
    70: [("float32", "float32", "hinge")],
    75: [("float32", "float32", "step")],
    80: [("float32", "float32", "hinge"), ("float64", "float64", "step")],
    89: [("float16", "float32", "hinge")],
    90: [
        ("float32", "float32", "hinge"),
        ("float32", "float32", "step"),
        ("float16", "float16", "hinge"),
        ("bfloat16", "float16", "hinge"),
    ],
    100: [("bfloat16", "float32", "hinge")],
    "gfx942": [("float32", "float32", "hinge")],
}
SHARED_KIB = {70: 96, 75: 64, 80: 163, 89: 99, 90: 227, 100: 227, "gfx942": 64}


@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_every_variant_compiles(architecture):
    platform = "hip" if architecture == "gfx942" else "cuda"
    chosen = EVERYWHERE * (architecture not in (70, 75)) + VARIANTS[architecture]
    variants = [[platform, architecture, *types, None, form] for *types, form in chosen]
    afresh = str(int(architecture == 90))  # Triton's cache does not keep the log of ptxas
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.triton_compile", json.dumps(variants)],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_ALWAYS_COMPILE": afresh},
        cwd=ROOT,
    )
    for (_, operand, _), facts in zip(chosen, json.loads(output), strict=True):
        assert facts["shared"] <= SHARED_KIB[architecture] << 10
        assert facts["traps"] >= 1
        if platform == "cuda" and architecture != 70:
            assert facts["noncoherent_loads"] == 0
            assert operand == "float16" or facts["registers"] <= 128  # two blocks of eight warps
            assert operand == "float16" or facts["spills"] <= 8  # which that limit may cause
        if architecture in (80, 90) and operand == "float16":
            assert facts["spills"] == 0
        if architecture == 90 and operand == "float16":
            assert facts["wgmma"] > 0
            assert facts["wgmma_from_registers"] == 0
            assert facts["wide_async_loads"] > 0
            assert "spill" in facts["ptxas"]  # so the log is there to be searched
            assert "serialized" not in facts["ptxas"]


def run_concurrently(monkeypatch, form):
    """Four programs in processes of their own, over poisoned memory, with packing held back."""
    from frame_kernels.backends.gpu.triton_kernel import main

    pack = main.pack
    monkeypatch.setattr(main, "pack", lambda *a: (time.sleep(0.2), pack(*a)))

    def run(arguments):
        for tensor in (arguments.counters, *outputs(arguments)):
            tensor.share_memory_()
        for tensor in outputs(arguments):
            tensor.untyped_storage().fill_(255)
        fork = multiprocessing.get_context("fork")
        shares = [len(range(first, arguments.batch.item_count, 4)) for first in range(4)]
        programs = [fork.Process(target=program, args=(arguments, share)) for share in shares]
        for process in programs:
            process.start()
        for process in programs:
            process.join()
        assert [process.exitcode for process in programs] == [0] * 4

    def program(arguments, blocks):
        main.frame_kernel[blocks,](**triton_launch.kernel_arguments(arguments, "interpreter"))

    mixed = Mixed(tuning.INTERPRETED.small, form=form)
    buffers = mixed.buffers()
    for weight in mixed.weights:
        weight.share_memory_()
    gpu.prepare(mixed.plan, triton_launch.tiles_for, run)(mixed.weights, buffers, STRENGTH)
    return mixed.error(buffers)


@interpreted
@pytest.mark.parametrize("form", FORMS)
def test_concurrent_programs_wait_for_each_other(monkeypatch, form):
    assert run_concurrently(monkeypatch, form) < 2e-3


@interpreted
@pytest.mark.parametrize("form", ["hinge", "step"])
def test_concurrent_programs_go_wrong_without_their_waits(monkeypatch, form):
    monkeypatch.setattr("frame_kernels.backends.gpu.triton_kernel.main._wait", lambda *_: None)
    # A race can fall out right by chance, so it gets a few.
    assert not all(run_concurrently(monkeypatch, form) < 2e-3 for _ in range(6))


@interpreted
def test_a_wait_that_cannot_end_is_an_error(monkeypatch):
    def run(arguments):
        arguments.words[arguments.batch.items_at + ItemRecord._fields.index("after")] = 1 << 20
        triton_launch.run(arguments)

    monkeypatch.setattr(triton_launch, "SPINS", 10)
    mixed = Mixed(2)
    launch = gpu.prepare(mixed.plan, triton_launch.tiles_for, run)
    with pytest.raises(Exception, match="a wait expired"):
        launch(mixed.weights, mixed.plan.buffers(gradient=False), STRENGTH)


@pytest.mark.parametrize("tiles", [tuning.LARGE, tuning.SMALL], ids=str)
@pytest.mark.parametrize("form", ["hinge", "step"])
def test_the_tiles_of_real_gpus(tiles, form):
    mixed = Mixed(tiles.size, torch.float32, "cpu" if INTERPRETING else "cuda", form=form)
    buffers = mixed.buffers()
    gpu.prepare(mixed.plan, lambda *_: tiles, triton_launch.run)(mixed.weights, buffers, STRENGTH)
    assert mixed.error(buffers) < 2e-3


@pytest.mark.parametrize("rows", [SHALLOW, SHALLOW + 1])
def test_a_large_tile_takes_shallow_steps_only_where_they_reach_every_row(rows):
    case, depths = Case((rows, 128, 4)), []
    weight = case.integers().to("cpu" if INTERPRETING else "cuda")
    spec = LayerSpec("", checked_geometry(weight, **case.options), DEFAULT_BOUNDS)
    plan = make_plan(Job((spec,), "sum", "auto"), [weight], [True])

    def run(call):
        items = call.schedule.items(call.batch)
        depths.extend(x.length for x in items if (x.kind, x.size) == (ItemKind.GRADIENT, 128))
        triton_launch.run(call)

    buffers = plan.buffers(gradient=True)
    gpu.prepare(plan, lambda *_: tuning.LARGE, run)([weight], buffers, 1.0)
    assert depths == [SHALLOW if rows == SHALLOW else tuning.LARGE.depth]
    assert error(plan.layers[0].gradient_in(buffers.gradient), expected(weight, case)[1]) < 2e-3


def test_a_step_whose_squared_entries_underflow(target):
    """Row 0 is at the centre and its radius rounds to 0, so little bounds its float16 factors."""
    if target.backend not in ("triton", "cuda"):
        pytest.skip("only the GPU kernels scale their factors")
    case, centre = Case((2, 3)), 2.0**-16
    weight = torch.tensor([[2.0**-8, 0, 2.0**-38], [0, 2.0**-22, 2.0**-52]])
    wanted, new = newton_schulz(weight, case, centre), weight.to(target.device, copy=True)
    spec = LayerSpec("", checked_geometry(weight, **case.options), Bounds(centre, centre))
    step(Job((spec,), "layers", target.backend, "step"), [new])
    assert error(new[0, 1], wanted[0, 1]) < target.tolerance()


@pytest.mark.oldest
def test_compiled_ptx_is_right_and_free_of_races():
    command = [sys.executable, "-m", "tests.ptx.check"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.endswith("All passed.\n"), done.stdout + done.stderr

    counts = printed_counts(done.stdout)
    for case, kind in itertools.product(["conv3x3", "linear"], ["pack", "weigh", "gradient"]):
        assert sectors_over_the_least(counts[f"{case}, hinge"][kind]) <= 1.25
    assert sectors_over_the_least(counts["small, step"]["weigh"]) <= 1.25
    if done.stdout.startswith("Triton 3.8."):
        assert counts["conv3x3, hinge"]["all"][1] <= 520_060
        assert counts["linear, hinge"]["all"][1] <= 249_064


def printed_counts(printed):
    """By run and kind of item, the columns of ``tests.ptx.check``."""
    runs = [table.splitlines() for table in printed.split("\n\n")[1:-1]]
    return {
        title.split(":")[0]: {kind: [*map(int, row)] for kind, *row in map(str.split, rows)}
        for title, _, *rows in runs
    }


def sectors_over_the_least(row):
    return max(row[4] / row[5], row[7] / row[8])


def test_compiled_float32_rounds_alike_in_every_lane_and_spreads_over_the_banks():
    printed = subprocess.check_output([sys.executable, "-m", "tests.ptx.inexact"], cwd=ROOT)
    gram = json.loads(printed)
    assert gram["bank_conflicts"] < gram["instructions"] / 2
