"""The commands, as a user runs them, on a few images whose colour gives their class away."""

import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image

from bench.thesis import grids, shift, store
from bench.thesis.commands import main
from bench.thesis.data import CIFAR10_CLASSES
from bench.thesis.finished import Run
from bench.thesis.network import Classifier
from bench.thesis.settings import METHODS, Settings
from bench.thesis.train import Trainer
from tests import ROOT

TINY = "--dataset folder --model small --width 4 --validation-size 10 --batch 10 --epochs 2"
COLOURS = np.array([[r, g, b] for r in (30, 220) for g in (30, 220) for b in (30, 125, 220)])


def coloured(labels, seed=0):
    noise = np.random.default_rng(seed).integers(-20, 20, (len(labels), 32, 32, 3))
    return (COLOURS[labels][:, None, None] + noise).astype(np.uint8)


def write_folder(folder, copies, prefix="image", seed=0, mislabel=0):
    labels = np.tile(np.arange(10), copies)
    for index, (label, pixels) in enumerate(zip(labels, coloured(labels, seed), strict=True)):
        path = folder / CIFAR10_CLASSES[label - mislabel] / f"{prefix}-{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


def write_data(root, seed=0):
    write_folder(root / "train", 5, seed=seed)
    write_folder(root / "test", 2, seed=seed + 1)
    return root


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    """Two seeds that have learnt the colours."""
    runs = tmp_path_factory.mktemp("runs")
    gentle = "--recipe sgd --rate 0.02 --width 8"  # at 0.1, rounding decides what is learnt
    main(training(data, runs, f"{gentle} --method frame --epochs 24 --seeds 0 1"))
    return sorted(runs.iterdir())


def training(data, runs, options="", command="train", device="cpu"):
    places = ["--data", str(data), "--runs", str(runs), "--device", device]
    return [command, *places, *TINY.split(), *options.split()]


def run(*words):
    main([str(word) for word in words])


def only_run(runs):
    (folder,) = runs.iterdir()
    return Run(folder)


def weights(runs):
    return only_run(runs).model(torch.device("cpu")).state_dict()


def python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())},
        capture_output=True,
        text=True,
    )


def test_training_learns_and_seeds_differ(trained):
    first, second = (Run(folder).result for folder in trained)
    assert min(first["test"], second["test"]) >= 60  # chance is 10
    assert first["losses"] != second["losses"]
    assert store.kept_epochs(trained[0]) == [5, 10, 15, 20, 24]


def test_the_default_recipe_is_the_thesiss():
    settings = Settings.of(method="frame")
    assert (settings.recipe, settings.epochs, settings.batch, settings.decay) == (
        "adam",
        200,
        128,
        0,
    )
    assert Settings.of(method="srip").decay > 0
    rates = [settings.rate_at(epoch) for epoch in (99, 100, 149, 150, 179, 180)]
    assert rates == pytest.approx([1e-2, 1e-3, 1e-3, 1e-4, 1e-4, 1e-5])


def test_the_strength_moves_geometrically():
    settings = Settings.of(method="frame", strength=0.01, final_strength=1.0, epochs=3)
    assert [settings.strength_at(epoch) for epoch in range(3)] == pytest.approx([0.01, 0.1, 1])


@pytest.mark.parametrize(("model", "millions"), [("resnet34", 21.3), ("resnet50", 23.7)])
def test_the_thesiss_networks(model, millions):
    with torch.device("meta"):
        network = Classifier(Settings.of(model=model), 100)
    assert round(sum(p.numel() for p in network.parameters()) / 1e6, 1) == millions


def test_every_method_and_option_changes_the_weights(data, tmp_path):
    frame = [
        "--weighting sum",
        "--classifier",
        "--bounds 1 2",
        "--final-strength 1",
        "--init tight",
    ]
    cases = [f"--method {method}" for method in METHODS] + [f"--method frame {o}" for o in frame]
    cases += ["--recipe sgd", "--recipe adamw", "--precision bfloat16"]
    stems = set()
    for index, options in enumerate(cases):
        main(training(data, tmp_path / str(index), f"--decay 1e-4 --train-size 20 {options}"))
        stems.add(weights(tmp_path / str(index))["net.stem.0.weight"].numpy().tobytes())
    assert len(stems) == len(cases)


KILLED_WHILE_SAVING = """
import os, signal, sys, torch
from bench.thesis.commands import main
save = torch.save
def dying(state, file):
    if len(state.get("losses", ())) == 3:
        file.write(b"half a checkpoint")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    save(state, file)
torch.save = dying
main(sys.argv[1:])
"""


def test_a_killed_run_resumes_exactly(data, tmp_path, device, monkeypatch):
    options = "--method srip --final-strength 0.001 --epochs 5 --precision float16"
    main(training(data, tmp_path / "whole", options, device=device))
    arguments = training(data, tmp_path / "killed", options, device=device)
    killed = python("-c", KILLED_WHILE_SAVING, *arguments)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    epochs, run_epoch = [], Trainer.run_epoch

    def counted(trainer, images):
        epochs.append(len(trainer.losses))
        run_epoch(trainer, images)

    monkeypatch.setattr(Trainer, "run_epoch", counted)
    main(arguments)
    main(arguments)  # finished, so it trains no more
    assert epochs == [2, 3, 4]
    assert only_run(tmp_path / "killed").result == only_run(tmp_path / "whole").result
    expected = weights(tmp_path / "whole")
    torch.testing.assert_close(weights(tmp_path / "killed"), expected, rtol=0, atol=0)


RANKS_AGREE = """
import sys, torch.distributed as dist
from bench.thesis.commands import main
from bench.thesis.train import Trainer
run_epoch = Trainer.run_epoch
def checked(trainer, images):
    run_epoch(trainer, images)
    both = [None, None]
    dist.all_gather_object(both, [p.tolist() for p in trainer.model.parameters()])
    assert both[0] == both[1]
Trainer.run_epoch = checked
main(sys.argv[1:])
"""


def test_two_processes_train_one_model(data, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    arguments = training(data, tmp_path, "--method frame")
    launcher = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    launcher += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --no-python"
    done = python(*launcher.split(), sys.executable, "-c", RANKS_AGREE, *arguments)
    assert done.returncode == 0, done.stderr
    finished = only_run(tmp_path)
    assert done.stdout.split() == [str(finished.folder)]
    assert finished.result["losses"][0] == pytest.approx(math.log(10), rel=0.2)
    with pytest.raises(SystemExit, match="made with processes = 2, not 1"):
        main(arguments)


def test_a_run_is_never_continued_on_other_data_or_twice_at_once(data, tmp_path):
    runs, other = tmp_path / "runs", write_data(tmp_path / "other", seed=5)
    main(training(data, runs))
    folder = only_run(runs).folder
    before = {path: path.read_bytes() for path in folder.iterdir() if path.suffix != ".lock"}
    with pytest.raises(SystemExit, match="made with fingerprint"):
        main(training(other, runs))
    with pytest.raises(SystemExit, match="is not the data"):
        run("simba", folder, "--data", other)
    with FileLock(folder / "rank0.lock"), pytest.raises(SystemExit, match="could not be acquired"):
        main(training(data, runs))
    main(training(data, runs, "--rate 0.02"))
    assert len(list(runs.iterdir())) == 2
    assert before == {path: path.read_bytes() for path in before}


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("train", "--epochs 0", "epochs must be positive"),
        ("train", "--decay nan", "decay must be finite"),
        ("train", "--method frame --bounds 2 1", "0 <= A <= B"),
        ("train", "--strength 1", "'decay' has no strength"),
        ("train", "--method srip --weighting sum", "weighting is for method 'frame'"),
        ("train", "--train-size 41", "50 images cannot give"),
        ("tune", "--validation-size 0", "needs a validation split"),
        ("sweep", "--lower 2 --upper 1", "no lower bound"),
    ],
)
def test_bad_settings_start_nothing(data, tmp_path, command, options, message):
    with pytest.raises(SystemExit, match=message):
        main(training(data, tmp_path, options, command))
    assert not list(tmp_path.iterdir())


def test_a_diverged_run_is_reported_as_one(data, tmp_path, capsys):
    main(training(data, tmp_path / "runs", "--recipe sgd --rate 1e30 --epochs 9"))
    assert only_run(tmp_path / "runs").result["epoch"] == 1
    run("report", tmp_path / "runs", "--out", tmp_path / "report")
    assert "| 1 (1 diverged) |" in capsys.readouterr().out


@pytest.mark.parametrize("method", METHODS)
def test_tuning_has_one_budget_and_ignores_the_test_set(method):
    tried = []

    def train(settings):
        tried.append(settings)
        return SimpleNamespace(result={"validation": -abs(len(tried) - 2), "test": len(tried)})

    assert grids.tuned(Settings.of(recipe="sgd"), method, train) == tried[1]
    assert len(set(tried)) == 3


def test_tune_prints_the_winners_seeds(data, tmp_path, capsys):
    main(training(data, tmp_path, "--methods frame --seeds 0 1", "tune"))
    first, second = (Run(Path(line)) for line in capsys.readouterr().out.split())
    trials = [Run(folder) for folder in tmp_path.glob("*seed0*")]
    assert (len(trials), second.settings.seed) == (3, 1)
    assert first.result["validation"] == max(trial.result["validation"] for trial in trials)


def test_a_sweep_becomes_a_heat_map(data, tmp_path):
    runs, out = tmp_path / "runs", tmp_path / "report"
    main(training(data, runs, "--lower 0.25 1 --upper 0.5 1", "sweep"))
    run("report", runs, "--out", out)
    records = json.loads((out / "results.json").read_text())["runs"]
    assert sorted(record["bounds"] for record in records) == [[0.25, 0.5], [0.25, 1], [1, 1]]
    assert len(list(out.glob("sweep-*.png"))) == 1
    with pytest.raises(SystemExit, match="exists already"):
        run("report", runs, "--out", out)


def test_an_interrupted_report_runs_again(trained, tmp_path, monkeypatch):
    def interrupt(runs):
        assert not (tmp_path / "report").exists()  # what a kill would leave
        raise KeyboardInterrupt

    arguments = ("report", trained[0].parent, "--out", tmp_path / "report")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr("bench.thesis.report.plots", interrupt)
        run(*arguments)
    assert not list(tmp_path.iterdir())
    run(*arguments)
    assert (tmp_path / "report" / "tables.md").exists()


@pytest.mark.parametrize("content", [b"", b"PK\3\4\xff"])
def test_a_damaged_file_is_named(data, tmp_path, content):
    arguments = training(data, tmp_path / "runs", "--epochs 1")
    main(arguments)
    folder = only_run(tmp_path / "runs").folder
    for path in (tmp_path / "labels.npy", tmp_path / "fog.npy"):
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=r"labels\.npy is empty"):
        run("shift", folder, "--data", data, "--corrupted", tmp_path)
    store.weights_path(folder, 1).write_bytes(content)
    with pytest.raises(SystemExit, match=r"epoch0001\.pt is empty"):
        run("certify", folder)
    (folder / "train.json").write_bytes(content)
    with pytest.raises(SystemExit, match=r"train\.json is not JSON"):
        run("certify", folder)
    (folder / "train.json").unlink()
    (folder / "checkpoint.pt").write_bytes(content)
    with pytest.raises(SystemExit, match=r"checkpoint\.pt is empty.*delete it"):
        main(arguments)


@pytest.mark.parametrize(("target", "epoch"), [(90, 24), (84, 20), (77, 15), (55, 10), (1, 5)])
def test_matching_takes_the_nearest_checkpoint(trained, monkeypatch, target, epoch):
    curve = {5: 20, 10: 50, 15: 75, 20: 85, 24: 90}
    finished = SimpleNamespace(folder=trained[0], model=lambda device, epoch: epoch)
    monkeypatch.setattr(shift, "accuracy", lambda model, images: curve[model])
    assert shift.matched_epoch(finished, None, target, None) == epoch


def test_measurements_reach_the_tables(data, trained, tmp_path):
    corrupted, cinic, out = tmp_path / "CIFAR-10-C", tmp_path / "CINIC-10", tmp_path / "report"
    corrupted.mkdir()
    labels = np.tile(np.arange(10, dtype=np.uint8), 5)
    np.save(corrupted / "labels.npy", labels)
    np.save(corrupted / "fog.npy", coloured(labels))
    np.save(corrupted / "snow.npy", np.zeros((50, 32, 32, 3), np.uint8))
    write_folder(cinic / "test", 2, "n02690373", seed=1)  # the same images as the clean test set
    write_folder(cinic / "test", 1, "cifar10-train", mislabel=1)
    run("shift", *trained, "--data", data, "--corrupted", corrupted, "--cinic", cinic)
    run("simba", *trained, "--data", data, "--images", 4, "--iterations", 12)
    run("certify", *trained)
    run("report", trained[0].parent, "--out", out)

    records = json.loads((out / "results.json").read_text())["runs"]
    for record in records:
        (measured,) = record["shift"]
        assert measured["options"]["target"] == min(other["validation"] for other in records)
        parts = measured["parts"]["CIFAR-10-C"]
        assert parts["snow"] == 10 < parts["fog"]
        assert measured["domains"] == {
            "CIFAR-10-C": (parts["fog"] + 10) / 2,
            "CINIC-10": measured["clean"],
        }
        assert len(record["simba"][0]["fooled_at"]) == 4
        assert len(record["certify"][0]["layers"]) == 9
    page, tests = (out / "tables.md").read_text("utf-8"), [record["test"] for record in records]
    assert f"| {np.mean(tests):.2f} ± {np.std(tests, ddof=1):.2f} | 95.17 |" in page
    assert "| 76.65 | 71.20 |" in page
    assert "| 1 | 10 | 12 |" in page
    assert len(list(out.glob("simba-*.png"))) == 1
    run("report", out / "results.json", "--out", tmp_path / "again")
    assert (tmp_path / "again" / "tables.md").read_text("utf-8") == page


def test_shift_refuses_other_classes(data, trained, tmp_path):
    write_folder(tmp_path / "test", 1)
    (tmp_path / "test" / "cat").rename(tmp_path / "test" / "zebra")
    with pytest.raises(SystemExit, match="not trained on CINIC-10's classes"):
        run("shift", *trained, "--data", data, "--cinic", tmp_path)
