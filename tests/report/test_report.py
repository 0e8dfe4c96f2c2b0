import copy
import io
import json
import math
import subprocess
import sys

import pytest
import torch
from rich.console import Console
from torch import nn

import frame_kernels as fk
from tests import oracle


@pytest.fixture
def model():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1),
        nn.BatchNorm2d(16),
        nn.Dropout(),
        nn.Conv2d(16, 8, 1, 2),
        nn.ConvTranspose2d(8, 4, 4, 2, 1),
        nn.Flatten(),
        nn.Linear(4 * 6 * 8, 5),
    )


EXAMPLE = torch.ones(2, 3, 12, 16)


def terminal(report, width):
    text = io.StringIO()
    Console(file=text, width=width).print(report)
    return text.getvalue()


def test_figures_and_grids(model):
    rows = fk.frame_report(model, EXAMPLE, bounds=(1, 2)).layers
    assert [(row.name, row.side, row.rows) for row in rows] == [
        ("0", "input", 12),
        ("3", "output", 8),
        ("4", "input", 8),
        ("6", "output", 5),
    ]
    assert [row.spectrum.grid for row in rows] == [(6, 8), None, (3, 4), None]
    assert [row.holds for row in rows] == ["upper", "both", "upper", "both"]
    assert [row.skips_pixels for row in rows] == [False, True, False, False]
    wanted = oracle.penalty(model[0].weight, oracle.Case((16, 3, 3, 3), 2), (1, 2))
    assert [row.loses_dimensions for row in rows] == [False, True, False, True]
    assert [row.stride for row in rows] == [(2, 2), (2, 2), (2, 2), ()]
    assert rows[0].spectrum.upper <= rows[0].upper < 1.1 * rows[0].spectrum.upper
    assert rows[0].penalty == pytest.approx(wanted.item(), rel=1e-5)
    assert (rows[0].spectrum.lower, rows[0].spectrum.upper) == fk.frame_bounds(model[0], (12, 16))
    lower, upper = fk.certified_bounds(model[6])
    assert (rows[3].lipschitz, rows[3].condition) == (math.sqrt(upper), upper / lower)
    assert rows[0].condition is None


def test_leaves_the_model_and_the_random_state_alone_even_if_forward_fails(model):
    model[3].eval()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fk.frame_report(model, {"input": EXAMPLE})
    with pytest.raises(RuntimeError, match="channels"):
        fk.frame_report(model, EXAMPLE[:, :2])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    assert [layer.training for layer in model] == [True] * 3 + [False] + [True] * 3
    assert not any(layer._forward_pre_hooks for layer in model)


def test_attention_and_a_layer_that_forward_does_not_use():
    model = nn.MultiheadAttention(8, 2)
    model.unused = nn.Conv1d(2, 2, 3)
    rows = fk.frame_report(model, (torch.ones(3, 8),) * 3).layers
    assert [row.spectrum is None for row in rows] == [False] * 4 + [True]
    key_norm = torch.linalg.matrix_norm(model.in_proj_weight[8:16].double(), 2)
    assert rows[1].spectrum.upper == pytest.approx(key_norm.item() ** 2)


def test_flags():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5)))
    fk.init_tight_frame_(model, (0.25, 0.5))
    model[1].weight.data[:, :2] *= 1e-15
    model[2].weight.data[:, 0] = model[2].weight.data[:, 1]
    model[3].weight.data *= 1e-4
    model[4].weight.data[0, 0] = math.nan
    report = fk.frame_report(model, torch.ones(8))
    assert [row.dead_rows for row in report.layers] == [0, 2, 0, 8, 0]
    assert [row.collapsed for row in report.layers] == [False, True, True, True, False]
    assert [row.spectrum.lost for row in report.layers[:4]] == [0, 0.25, 0.125, 1]
    assert report.layers[2].spectrum.condition == math.inf
    assert (report.layers[4].holds, report.layers[4].lipschitz) == ("neither", None)
    assert "collapsed 25%, 2 dead" in str(report) and "not finite" in str(report)
    assert json.loads(report.to_json(), parse_constant=pytest.fail)["layers"][4]["upper"] is None
    report.plot(io.BytesIO())


def test_a_healthy_square_layer_is_not_flagged():
    layer = nn.Conv2d(32, 32, 3, padding=1)
    row = fk.frame_report(layer, torch.zeros(32, 32, 32)).layers[0]
    assert row.spectrum.lost > 0 and not row.collapsed


def test_the_verdict_opens_the_report():
    model = nn.Sequential(
        nn.Conv2d(2, 8, 3, padding=1, padding_mode="circular"),
        nn.Conv2d(8, 16, 3, padding=1),
        *(nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 1), nn.Conv2d(16, 4, 1)),
    )
    fk.init_tight_frame_(model, {"2": (4, 4), "3": (9, 9), "*": (0.25, 0.5)})
    model[0].weight.data += 0.006 * torch.randn(8, 2, 3, 3)
    model[4].register_forward_hook(lambda module, args, y: 10 * y)
    report = fk.frame_report(model, x := torch.zeros(1, 2, 8, 8))
    assert report.lipschitz == float(fk.lipschitz_bound(model, x, tolerance=0.1)) > 13
    counted, bordered, unknown, worst, losing, network, advice = report.verdict.splitlines()
    assert counted == "Proved inside bounds (0.25, 0.5): 1 of 5 layers."
    assert bordered.endswith("border: 1.") and unknown.endswith("of 4.") and losing.endswith(": 4.")
    assert worst == "Farthest out: 3 [8.99, 9.01], 2 [3.99, 4.01]."
    assert "at most 1" in network and "project_" in advice
    assert str(report).startswith(report.verdict) and counted in report._repr_html_()
    model.append(nn.GLU(1))
    assert "glu in module '5' (GLU) has no rule" in fk.frame_report(model, x).verdict
    assert "needs an example input" in fk.frame_report(model).verdict


def test_a_layer_just_inside_is_proved_so_and_the_cheap_method_says_that_it_is_loose():
    layer = nn.Conv2d(4, 24, 3, padding=1, padding_mode="circular")
    least, most = fk.frame_bounds(layer, 200)
    for method, inside in [("tight", True), ("gershgorin", False)]:
        report = fk.frame_report(layer, bounds=(0.99 * least, 1.002 * most), method=method)
        assert report.layers[0].inside == report.layers[0].tight == inside
        assert ("loose" in report.verdict) != inside


def test_printed_bounds_are_rounded_outward():
    layer = nn.Linear(2, 2)
    layer.weight.data = torch.tensor([0.9996, 1.2301]).sqrt().diag()
    row = str(fk.frame_report(layer)).partition("\n\n")[2].splitlines()[2].split()
    assert row[:7] == ["(model)", "2x2", "-", "in", "2", "0.999", "1.24"]
    assert row[8:] == ["both", "1.11", "1.24"]


def test_a_narrow_terminal_loses_and_breaks_no_figure(model):
    report = fk.frame_report(model, EXAMPLE)
    narrow = terminal(report, 60)
    assert max(map(len, narrow.splitlines())) <= 60
    assert set(narrow.split()) == set(str(report).split())
    assert "*: some pixels meet no tap" in narrow


def test_names_stay_plain_text():
    names = ["[/bold]", "[red]x:smile:", "<script>&", r"$\nope$", "\x1b[2J"]
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(2, 2))
    report = fk.frame_report(model, torch.ones(2))
    for text in (terminal(report, 200), str(report)):
        assert all(name in text for name in [*names[:-1], r"\x1b[2J"]) and "\x1b" not in text
    assert "<td>&lt;script&gt;&amp;</td>" in report._repr_html_()
    assert [row["name"] for row in json.loads(report.to_json())["layers"]] == names
    report.plot(io.BytesIO())  # mathtext would refuse the fourth


def test_scalars(model):
    report = fk.frame_report(model, EXAMPLE)
    scalars = report.scalars()
    assert {type(value) for value in scalars.values()} == {float}
    assert scalars["frame/exact_upper/4"] == report.layers[2].spectrum.upper
    assert "frame/condition/6" in scalars and "frame/condition/0" not in scalars


def test_the_plot_draws_the_reports_figures(model):
    report = fk.frame_report(model, EXAMPLE, bounds={"6": (1, 2)})
    axes = report.plot().axes[0]
    drawn = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    spectra = [segment[:, 1].tolist() for segment in drawn["exact spectrum"].get_segments()]
    assert spectra == [[row.spectrum.lower, row.spectrum.upper] for row in report.layers]
    tops = [bar.get_y() + bar.get_height() for bar in drawn["proved interval"]]
    assert tops == pytest.approx([row.upper for row in report.layers])
    assert drawn["each layer's bounds"].get_data().values.tolist() == [0.5, 0.5, 0.5, 2]
    with pytest.raises(ValueError, match="example input"):
        fk.frame_report(model).plot()


def test_an_upper_bound_alone(model):
    report = fk.frame_report(model, EXAMPLE, bounds=(0, 1e6))
    assert [row.penalty for row in report.layers] == [0] * len(report.layers)
    floor = report.plot().axes[0].get_ylim()[0]
    assert 0 < floor < min(row.spectrum.median for row in report.layers)
    dead = nn.Linear(3, 3)
    nn.init.zeros_(dead.weight)
    assert fk.frame_report(dead, bounds=(0, 1)).layers[0].dead_rows == 3


@pytest.mark.parametrize(
    ("is_terminal", "progress", "shown"),
    [("1", True, True), ("1", False, False), ("0", True, False)],
)
def test_progress_goes_to_a_terminals_stderr(
    model, capsys, monkeypatch, is_terminal, progress, shown
):
    monkeypatch.setenv("TTY_COMPATIBLE", is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    fk.frame_report(model, progress=progress)
    out, err = capsys.readouterr()
    assert not out
    assert "Analysing layers" in err if shown else not err


def test_importing_the_package_loads_no_reporting_library():
    heavy = {"rich", "matplotlib", "timm", "torchvision", "safetensors"}
    code = f"import sys, frame_kernels; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
