"""What an earlier version stored still opens, and computes what it did."""

import copy
import dataclasses
import json
import pickle
import pickletools
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import frame_kernels as fk
from bench.thesis.finished import Run
from bench.thesis.methods import regularizer_of
from frame_kernels.regularizers import stored
from tests.bench.test_thesis_commands import run, training, write_data
from tests.oracle import error
from tests.stored import make, subclasses

STORED = Path(make.__file__).with_name("7329e31")
EXPECTED = json.loads((STORED / "expected.json").read_text())


def opened(name):
    return torch.load(STORED / f"{name}.pt", weights_only=False)


def numbers(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_holds(actual, stored):
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(actual[key], value)
    elif isinstance(stored, list):
        for pair in zip(actual, stored, strict=True):
            assert_holds(*pair)
    else:
        assert actual == (pytest.approx(stored, rel=1e-9) if type(stored) is float else stored)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("name", make.REGULARIZERS)
@pytest.mark.oldest
def test_a_pickled_model_keeps_its_regularizer(name):
    model = opened(name)
    assert repr(model.regularizer) == EXPECTED[name]["printed"]
    for figure, values in make.outcome(model).items():
        assert error(numbers(values), numbers(EXPECTED[name][figure])) < 1e-12, figure


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("name", make.REGULARIZERS)
def test_a_new_pickle_names_no_class_of_ours_and_computes_the_same(name):
    model = opened(name)
    model.regularizer.note = "the user's own"
    data = pickle.dumps(model, protocol=2)
    named = {x for op, x, _ in pickletools.genops(data) if op.name == "GLOBAL" and "frame_k" in x}
    assert named == {f"{stored.__name__} regularizer", f"{stored.__name__} setting"}
    again = pickle.loads(data)
    assert again.regularizer.note == "the user's own"
    assert repr(again.regularizer) == EXPECTED[name]["printed"]
    assert make.outcome(again) == make.outcome(model)


def test_an_old_pickle_takes_every_and_keeps_it():
    regularizer = opened("frame").regularizer
    assert regularizer.every == 1
    regularizer.every = 4
    regularizer().backward()
    data = pickle.dumps(regularizer)
    assert b"regularizers.turns" not in data
    assert pickle.loads(data).every == 4


@pytest.mark.parametrize("name", subclasses.KINDS)
def test_a_subclass_that_stores_itself_in_its_own_way(name):
    old = torch.load(STORED / "subclasses.pt", weights_only=False)[name]
    new = subclasses.KINDS[name](make.network(), (0.25, 0.5), strength=0.25, weighting="scaled")
    for regularizer in (old, new):
        for twin in (
            regularizer,
            copy.deepcopy(regularizer),
            pickle.loads(pickle.dumps(regularizer)),
        ):
            assert type(twin) is subclasses.KINDS[name]
            assert twin.own == "the user's"
            assert twin.value() == pytest.approx(new.value(), rel=1e-12)


def test_functions_errors_and_results_that_users_held():
    penalty, failure, bounds, report = torch.load(STORED / "subclasses.pt", weights_only=False)[
        "held"
    ]
    assert penalty is fk.frame_penalty
    assert isinstance(failure, fk.NotAFrameError)
    assert bounds == pytest.approx(fk.certified_bounds(make.network()[5], method="gershgorin"))
    assert_holds(json.loads(report.to_json()), json.loads((STORED / "report.json").read_text()))
    assert "Gram" in str(report)


def test_a_pickle_from_a_later_version_says_so(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(stored, "FORMAT", stored.FORMAT + 1)
        data = pickle.dumps(opened("frame"))
    with pytest.raises(ValueError, match="a later frame_kernels"):
        pickle.loads(data)


@pytest.mark.oldest
def test_a_pickled_regularizer_compiles():
    regularizer = opened("frame").regularizer
    compiled = torch.compile(lambda: regularizer(), fullgraph=True, backend="aot_eager")
    assert compiled().item() == pytest.approx(EXPECTED["frame"]["value"], rel=1e-12)


def test_the_report_keeps_its_fields_and_its_bounds_only_tighten():
    actual = json.loads(make.report_of(opened("frame")).to_json())
    stored = json.loads((STORED / "report.json").read_text())
    for new, old in zip(actual["layers"], stored["layers"], strict=True):
        assert new["gershgorin"] == pytest.approx([old["lower"], old["upper"]], rel=1e-9)
        assert new["lower"] >= old.pop("lower") - 1e-9
        for figure in ("upper", "lipschitz", "condition"):
            assert (bound := old.pop(figure)) is None or new[figure] <= bound + 1e-9
    assert_holds(actual, stored)


def test_a_thesis_run_gives_its_logits():
    (folder,) = (STORED / "runs").iterdir()
    assert error(numbers(make.logits(folder)), numbers(EXPECTED["logits"])) < 1e-5


@pytest.mark.parametrize("source", ["runs", "report/results.json"])
def test_thesis_results_give_their_report(source, tmp_path):
    run("report", STORED / source, "--out", tmp_path / "report")
    for name in ("results.json", "tables.md"):
        assert (tmp_path / "report" / name).read_bytes() == (STORED / "report" / name).read_bytes()


def test_the_same_command_finds_its_thesis_run_and_would_train_it_alike(tmp_path):
    data, (kept,) = write_data(tmp_path / "data"), (STORED / "runs").iterdir()
    shutil.copytree(STORED / "runs", tmp_path / "kept")
    for runs in ("kept", "fresh"):
        run(*training(data, tmp_path / runs, make.THESIS))
        (folder,) = (tmp_path / runs).iterdir()
        assert folder.name == kept.name
        assert Run(folder).identity == Run(kept).identity
    assert (
        error(numbers(make.logits(tmp_path / "kept" / kept.name)), numbers(EXPECTED["logits"]))
        < 1e-5
    )
    # Trained weights depend on the processor and the threads, and the penalty does not.
    settings = dataclasses.replace(Run(folder).settings, classifier=True)
    value = regularizer_of(make.network(), settings, settings.strength)()
    assert value.item() == pytest.approx(EXPECTED["frame"]["value"], rel=1e-12)
