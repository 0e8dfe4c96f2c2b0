"""What `frame_report` finds in the covered layers of a trained model."""

import torch

import frame_kernels as fk
from bench.thesis.data import SIDE
from bench.thesis.finished import Run
from bench.thesis.methods import selection
from bench.thesis.store import Record


def certify(run: Run) -> None:
    def compute() -> Record:
        model, example = run.model(torch.device("cpu")), torch.zeros(1, SIDE, SIDE, 3)
        report = fk.frame_report(model, example, method="gershgorin", **selection(run.settings))
        return {
            "layers": {
                layer.name: {
                    "lower": layer.gershgorin and layer.gershgorin.lower,
                    "upper": layer.gershgorin and layer.gershgorin.upper,
                    "median": layer.spectrum and layer.spectrum.median,
                    "collapsed": bool(layer.dead_rows or (layer.spectrum and layer.spectrum.lost)),
                }
                for layer in report.layers
            }
        }

    run.measure("certify", {}, compute)
