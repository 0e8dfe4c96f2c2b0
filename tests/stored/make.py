"""Writes what users keep, as this checkout stores it: ``python -m tests.stored.make FOLDER``."""

import json
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import frame_kernels as fk
from bench.thesis.finished import Run
from bench.thesis.network import logits_of
from tests.bench.test_thesis_commands import coloured, run, training, write_data
from tests.stored import subclasses

REGULARIZERS = {
    "frame": fk.FrameRegularizer,
    "frame_sum": lambda model: fk.FrameRegularizer(
        model, {"0": (1, 2), nn.Linear: (0.1, 0.2)}, strength=0.5, weighting="sum", exclude="3"
    ),
    "frame_group": lambda model: fk.FrameRegularizer(model, group=dist.group.WORLD),
    "flattened": lambda model: fk.FlattenedFrameRegularizer(model, (0.5, 0.75)),
    "energy": fk.HypersphericalEnergy,
    "orthogonal": fk.WeightOrthogonalization,
    "srip": fk.SRIP,
    "orthoconv": fk.OrthogonalConvolutions,
}
THESIS = "--recipe sgd --rate 0.02 --width 2 --method frame"


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=2),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.ConvTranspose2d(4, 2, 2, groups=2),
        nn.Flatten(),
        nn.Linear(18, 3),
    ).double()


def outcome(model):
    """What the attached regularizer computes, as plain numbers."""
    value = model.regularizer()
    weights = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    gradients = torch.autograd.grad(value, weights, materialize_grads=True)
    return {
        "value": value.item(),
        "gradient": torch.cat([gradient.flatten() for gradient in gradients]).tolist(),
        "per_layer": model.regularizer.per_layer().tolist(),
    }


def report_of(model):
    return fk.frame_report(model, torch.zeros(1, 2, 6, 6, dtype=torch.float64))


def logits(folder):
    pixels = torch.tensor(coloured([0, 5, 9]))
    return logits_of(Run(folder).model(torch.device("cpu")), pixels).tolist()


def save_subclasses(out):
    settings = {"bounds": (0.25, 0.5), "strength": 0.25, "weighting": "scaled"}
    kept = {name: kind(network(), **settings) for name, kind in subclasses.KINDS.items()}
    bounds, report = fk.certified_bounds(network()[5]), report_of(network())
    kept["held"] = (fk.frame_penalty, fk.NotAFrameError("lost"), bounds, report)
    torch.save(kept, out / "subclasses.pt")


def main(out):
    save_subclasses(out)
    expected = {}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for name, build in REGULARIZERS.items():
        model = network()
        model.regularizer = build(model)
        model.regularizer()  # SRIP keeps its vectors
        torch.save(model, out / f"{name}.pt")
        expected[name] = outcome(model) | {"printed": repr(model.regularizer)}
    dist.destroy_process_group()
    (out / "report.json").write_text(report_of(network()).to_json() + "\n")

    with tempfile.TemporaryDirectory() as scratch:
        data = write_data(Path(scratch) / "data")
        run(*training(data, out / "runs", THESIS))
        (folder,) = (out / "runs").iterdir()
        run("certify", folder)
        run("simba", folder, "--data", data, "--images", 1, "--iterations", 3)
        run("report", out / "runs", "--out", out / "report")
    expected["logits"] = logits(folder)
    (out / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
