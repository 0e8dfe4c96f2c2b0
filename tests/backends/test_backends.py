"""Choosing a back end, the self-check, and the GPU schedule."""

import itertools
import re
import shutil
import struct
import subprocess
import sys
import warnings
from typing import get_args, get_type_hints

import pytest
import torch

import frame_kernels as fk
from frame_kernels.backends import choice, cpu, cpu_methods, native, sources
from frame_kernels.backends.gpu import cuda, layer_work, ordering, schedule, triton_launch, tuning
from frame_kernels.backends.gpu import launch as gpu
from frame_kernels.backends.gpu.items import LAYERS_DONE, ItemKind, ItemRecord, UnitRecord
from frame_kernels.backends.gpu.self_check import self_check
from frame_kernels.backends.records import LayerRecord, words
from frame_kernels.core.job import BackendName
from frame_kernels.core.plan import round_up
from frame_kernels.runtime import parts
from tests import ROOT
from tests.mixed import FORMS, STRENGTH, Mixed, outputs
from tests.oracle import Case, error, expected, value_and_gradient


def test_the_cpu_kernel_is_built_and_preferred():
    assert fk.available_backends("cpu") == ["cpu", "torch"]
    assert fk.available_backends("xpu") == []
    assert fk.FrameRegularizer(torch.nn.Linear(2, 2)).backends == ["cpu"]


def test_a_named_back_end_that_cannot_run_says_why():
    with pytest.raises(
        RuntimeError, match="'cuda' cannot run on cpu: it needs weights on an NVIDIA"
    ):
        fk.frame_penalty(torch.eye(2), backend="cuda")


def test_works_without_triton_and_says_once_that_it_has_no_kernel():
    script = """if True:
        import sys, warnings
        sys.modules |= dict.fromkeys(["triton", "frame_kernels._cpu", "frame_kernels._cuda"])
        import torch, frame_kernels as fk
        warnings.simplefilter("always")
        print(fk.available_backends("cpu"), [fk.frame_penalty(torch.eye(n)).item() for n in (2, 3)])
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.strip() == "['torch'] [0.25, 0.25]"
    assert done.stderr.count("falling back to 'torch' on cpu. 'cpu' cannot run") == 1


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("FRAME_KERNELS_ISA", "mmx")
    with pytest.raises(ValueError, match="FRAME_KERNELS_ISA is 'mmx'"):
        cpu.instruction_set()


def test_cpu_results_do_not_depend_on_the_threads():
    model = torch.nn.ModuleList(
        [
            torch.nn.Conv2d(130, 200, 3),
            torch.nn.Linear(300, 70),
            torch.nn.Conv2d(99, 99, 3, groups=33),
        ]
    )
    weights, results, threads = [layer.weight for layer in model], [], torch.get_num_threads()
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            total = fk.FrameRegularizer(model, backend="cpu")()
            results.append([total, *torch.autograd.grad(total, weights)])
    finally:
        torch.set_num_threads(threads)
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


def test_torch_back_end_is_exact_when_matmul_is_not(device):
    case = Case((24, 20, 3, 3))
    weight = case.integers()
    torch.set_float32_matmul_precision("medium")
    try:
        _, gradient = value_and_gradient(
            lambda w: fk.frame_penalty(w, backend="torch"), weight.to(device)
        )
    finally:
        torch.set_float32_matmul_precision("highest")
    assert error(gradient, expected(weight, case)[1]) < 1e-5


@pytest.mark.parametrize("form", FORMS)
def test_self_check_passes(target, form):
    self_check(choice._module(target.backend), torch.device(target.device), torch.float32, form)


def fail_to_compile(plan):
    raise RuntimeError("ptxas is broken")


def lose_a_layer(plan):
    launch = cpu.prepare(plan)

    def wrong(weights, buffers, strength):
        launch(weights, buffers, strength)
        plan.layers[-1].gradient_in(buffers.gradient).zero_()

    return wrong


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [(fail_to_compile, "ptxas is broken"), (lose_a_layer, "gradient was off")],
)
def test_a_faulty_gpu_back_end_is_passed_over(prepare, reason, monkeypatch, fresh_caches):
    monkeypatch.setitem(
        choice.BACKENDS, "triton", choice.BACKENDS["triton"]._replace(device_type="cpu")
    )
    monkeypatch.setattr(triton_launch, "scale", torch.Tensor.mul_)
    monkeypatch.setattr(triton_launch, "check", lambda device: None)
    monkeypatch.setattr(triton_launch, "prepare", prepare)
    with pytest.warns(RuntimeWarning, match=f"falling back to 'cpu'.*'triton'.*{reason}"):
        assert fk.frame_penalty(torch.eye(2)) == 0.25
    with warnings.catch_warnings(action="error"):
        assert fk.frame_penalty(torch.eye(3)) == 0.25
    assert fk.available_backends("cpu") == ["cpu", "torch"]
    with pytest.raises(RuntimeError, match=reason):
        fk.frame_penalty(torch.eye(2), backend="triton")


def test_each_form_has_its_own_self_check(monkeypatch, fresh_caches):
    def prepare(plan):
        def idle(weights, buffers, strength):
            cpu.prepare(plan)([weight.clone() for weight in weights], buffers, strength)

        return idle

    monkeypatch.setattr(triton_launch, "scale", torch.Tensor.mul_)
    monkeypatch.setattr(triton_launch, "check", lambda device: None)
    monkeypatch.setattr(triton_launch, "prepare", prepare)
    for form in ("hinge", "distance"):
        assert choice.resolve("triton", torch.device("cpu"), torch.float32, form) == "triton"
    with pytest.raises(RuntimeError, match="step was off"):
        choice.resolve("triton", torch.device("cpu"), torch.float32, "step")


def test_layers_past_the_budget_share_one_workspace(target, monkeypatch):
    if target.backend not in ("triton", "cuda"):
        pytest.skip("only the GPU kernels have a schedule")
    mixed = Mixed(5, device=target.device)
    whole = schedule.make_schedule(mixed.plan, tuning.SMALL, torch.float16, True)
    monkeypatch.setattr(schedule, "MEMORY_BUDGET", 1)
    split = schedule.make_schedule(mixed.plan, tuning.SMALL, torch.float16, True)
    assert (len(whole.batches), len(split.batches)) == (1, 3)
    assert split.workspace < whole.workspace
    buffers = mixed.plan.buffers(gradient=True)
    choice._module(target.backend).prepare(mixed.plan)(mixed.weights, buffers, STRENGTH)
    assert mixed.error(buffers) < target.tolerance()


def test_nothing_is_read_before_it_is_written(target):
    if target.backend not in ("triton", "cuda"):
        pytest.skip("only the GPU kernels have a schedule")
    module = choice._module(target.backend)

    def poisoned(call):
        for tensor in outputs(call):
            tensor.untyped_storage().fill_(255)
        module.run(call)

    mixed = Mixed(5 if target.simulated else 200, device=target.device)
    buffers = mixed.plan.buffers(gradient=True)
    gpu.prepare(mixed.plan, module.tiles_for, poisoned)(mixed.weights, buffers, STRENGTH)
    assert mixed.error(buffers) < target.tolerance()


def test_a_large_gradient_is_reused_only_once_it_is_released():
    weight = torch.randn(600, 600, requires_grad=True)

    def gradient(scale):
        return torch.autograd.grad(fk.frame_penalty(weight, (scale, scale)), weight)[0]

    row = gradient(1.0)[0]
    copy, address = row.clone(), row.data_ptr()
    other = gradient(1e5)
    assert torch.equal(row, copy)
    assert other.data_ptr() != address
    del row
    assert gradient(1.0).data_ptr() == address


def test_a_gradient_outlives_the_move_of_another_to_shared_memory():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(600, 600))
    regularizer = fk.FrameRegularizer(model)
    regularizer().backward()
    first = model[1].weight.grad.clone()
    model[0].weight.grad.share_memory_()
    (3 * regularizer()).backward()
    assert torch.equal(model[1].weight.grad, first + 3 * first)


def test_autograd_adds_the_other_gradient_to_a_large_one_in_place():
    model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Linear(600, 600))
    regularizer, weight = fk.FrameRegularizer(model), model[1].weight
    alone = torch.autograd.grad(regularizer(), weight)[0].clone()
    (weight.sum() + regularizer()).backward()
    assert torch.equal(weight.grad, alone + 1)
    assert weight.grad.data_ptr() == model[0].weight.grad.data_ptr() + 4 * round_up(600**2, 256)


@pytest.mark.parametrize("blocks", [1, 7, ordering.BLOCKS])
def test_every_item_waits_for_all_earlier_stages_and_no_later_item(blocks, monkeypatch):
    monkeypatch.setattr(ordering, "BLOCKS", blocks)
    plan = schedule.make_schedule(Mixed(200, wide=True).plan, tuning.LARGE, torch.float16, True)
    (batch,) = plan.batches
    items, counters = plan.items(batch), [0] * plan.counters
    for item in items:
        assert counters[1 + item.layer] >= item.after
        if item.kind != ItemKind.FINISH:
            assert item.after == sum(x.layer == item.layer and x.kind < item.kind for x in items)
        counters[1 + item.layer] += item.kind < ItemKind.GRADIENT
        counters[LAYERS_DONE] += item.kind == ItemKind.HINGE
    assert {item.kind for item in items} == set(ItemKind)
    assert {item.size for item in items} == {0, 64, 128}
    assert counters[batch.ticket] == 0


@pytest.mark.parametrize(
    ("shape", "early"),
    [*itertools.product([(3, 600), (600, 3)], [0.0, 2.0**-100, 2.0**-12]), ((2, 3, 70), 2.0**-12)],
    ids=str,
)
def test_rows_whose_large_entries_come_late(target, shape, early):
    """The GPU kernels take a row's scale from its first entries."""
    case = Case(shape)
    weight = case.integers()
    longest = max(range(len(shape)), key=shape.__getitem__)
    weight.narrow(longest, 0, shape[longest] - 5).mul_(early)
    wanted = expected(weight, case)
    value, gradient = value_and_gradient(
        lambda w: fk.frame_penalty(w, backend=target.backend), weight.to(target.device)
    )
    assert error(value, wanted[0]) < 1e-5
    if len(shape) == 2:  # far lags of the convolution have signs that float32 cannot tell
        assert error(gradient, wanted[1]) < target.tolerance()


@pytest.mark.parametrize(
    "case",
    [Case((3, 700)), Case((610, 70)), Case((3, 200, 3), stride=2), Case((4, 500, 2), groups=2)],
    ids=str,
)
def test_columns_split_into_parts(target, case, monkeypatch):
    if target.backend not in ("triton", "cuda"):
        pytest.skip("only the GPU kernels have a schedule")
    monkeypatch.setattr(parts, "_cache", {})
    monkeypatch.setattr(layer_work.LayerWork, "_span", lambda *_: 256)
    longest = max(range(2), key=case.shape.__getitem__)
    growth = 2.0 ** (torch.arange(case.shape[longest]) // 130 % 3)  # so that scales differ
    for dtype in (torch.float32, torch.float64):
        weight = (case.integers(dtype=dtype).movedim(longest, -1) * growth).movedim(-1, longest)
        wanted = expected(weight, case)
        value, gradient = value_and_gradient(
            lambda w: fk.frame_penalty(w, **case.options, backend=target.backend),
            weight.to(target.device),
        )
        assert error(value, wanted[0]) < min(1e-5, target.tolerance(dtype))
        assert error(gradient, wanted[1]) < target.tolerance(dtype)


@pytest.mark.parametrize("groups", [2, 32])
@pytest.mark.parametrize("factor", [2.0**-50, 2.0**14])
def test_a_group_keeps_its_gradient_beside_a_far_larger_one(target, groups, factor):
    case = Case((128, 70), groups=groups)
    weight = case.integers() / 8
    weight[:64] *= factor
    _, gradient = value_and_gradient(
        lambda w: fk.frame_penalty(w, groups=groups, backend=target.backend),
        weight.to(target.device),
    )
    for ours, wanted in zip(
        gradient.chunk(groups), expected(weight, case)[1].chunk(groups), strict=True
    ):
        assert error(ours, wanted) < target.tolerance()


def test_a_denormal_row_that_starts_with_zeros(target):
    if target.backend not in ("triton", "cuda"):
        pytest.skip("only the GPU kernels scale their rows")
    case = Case((8, 600))
    weight = case.integers()
    weight[3] *= 2.0**-130
    weight[3, :256] = 0
    _, gradient = value_and_gradient(
        lambda w: fk.frame_penalty(w, backend=target.backend), weight.to(target.device)
    )
    assert error(gradient[3], expected(weight, case)[1][3]) < target.tolerance()


def test_an_upstream_gradient_whose_memory_is_not_its_value(target):
    weight = Case((4, 3)).integers().to(target.device)

    def gradient(finish):
        return value_and_gradient(
            lambda w: finish(fk.frame_penalty(w, backend=target.backend)), weight
        )[1]

    def conjugated(penalty):  # its backward gives a lazily negated 3
        return (torch.complex(torch.ones_like(penalty), penalty).conj() * (2 + 3j)).real

    assert error(gradient(conjugated), 3 * expected(weight.cpu(), Case((4, 3)))[1]) < 1e-5
    assert not gradient(torch.sgn).any()


def test_tables_are_uploaded_only_when_weights_move():
    mixed, calls = Mixed(2), []
    launch = gpu.prepare(mixed.plan, cuda.tiles_for, calls.append)
    moved = [weight.clone() for weight in mixed.weights]
    for weights in (mixed.weights, mixed.weights, moved):
        launch(weights, mixed.plan.buffers(True), 1.0)
    assert calls[0].words is calls[1].words is calls[2].words
    assert calls[0].addresses is calls[1].addresses
    assert calls[2].addresses.tolist() == [weight.data_ptr() for weight in moved]
    assert calls[0].counters is not calls[1].counters


def members(header, struct):
    """As (name, is a double), with arrays and nested structs spelled out as the records do."""
    text = re.sub("//.*", "", (ROOT / "csrc" / header).read_text())
    body = re.search(rf"struct {struct} {{(.*?)(FK_INLINE|}};)", text, re.DOTALL)[1]
    for kind, names in re.findall(r"(\w+) ([^;]*);", body):
        for name, size in re.findall(r"(\w+)(?:\[(\d)\])?", names):
            if kind == "Addressing":
                yield from ((f"{name}_{inner}", False) for inner, _ in members(header, kind))
            elif size:
                yield from (
                    (re.sub("(_at)?$", rf"_{i}\1", name, count=1), False) for i in range(int(size))
                )
            else:
                assert kind in (("int",) if "cuda" in header else ("Index", "double"))
                yield name, kind == "double"


@pytest.mark.parametrize(
    ("header", "name", "record"),
    [
        ("plan.h", "LayerRecord", LayerRecord),
        ("cpu/kernel.h", "Method", cpu_methods.MethodRecord),
        ("cuda/items.h", "Unit", UnitRecord),
        ("cuda/items.h", "Item", ItemRecord),
    ],
)
def test_structs_match_their_records(header, name, record):
    fields = [(field, kind is float) for field, kind in get_type_hints(record).items()]
    assert list(members(header, name)) == fields


def test_the_kinds_of_item_match():
    body = re.search(
        r"enum Kind : int {(.*?)}", (ROOT / "csrc/cuda/items.h").read_text(), re.DOTALL
    )[1]
    assert re.findall(r"\w+", body) == [kind.name for kind in ItemKind]


def test_the_constants_of_the_cpu_methods_match():
    text = "".join((ROOT / "csrc/cpu" / name).read_text() for name in ("kernel.h", "values.h"))
    assert f"Kind : Index {{ {', '.join(get_args(cpu_methods.Kind)).upper()} }}" in text
    assert f"PACK_COLUMNS = {cpu_methods._PIECE};" in text


def test_a_whole_number_in_a_float_field_is_stored_as_a_double():
    assert words([cpu_methods.MethodRecord(3, 5, 0, 0, 0, 0)])[:2].tobytes() == struct.pack(
        "dq", 3.0, 5
    )


def test_every_back_end_has_a_name_that_users_can_give():
    assert get_args(BackendName) == ("auto", *choice.BACKENDS)


def test_a_module_older_than_its_sources_names_the_way_out(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "csrc", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(sources, "CSRC", tmp_path)
    (tmp_path / "cuda/items.h").write_text("another module's")
    assert native.load.__wrapped__("_cpu") is native.load("_cpu")
    (tmp_path / "cpu/tiled.h").write_text("changed")
    with pytest.raises(native.Unavailable, match=r"_cpu is older than csrc.*pip install -e"):
        native.load.__wrapped__("_cpu")


def test_a_module_that_was_never_built_names_the_way_out():
    with pytest.raises(native.Unavailable, match="pip install -e"):
        native.load("_absent")
