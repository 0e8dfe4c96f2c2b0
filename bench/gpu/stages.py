"""The timed stages of ``python -m bench.gpu``. Times are wall times of forward plus backward."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import frame_kernels as fk
from bench.common import baselines, measure, resnets
from bench.common.measure import Call, Penalty
from bench.common.models import LAYERS, MODELS
from bench.common.tables import milliseconds
from bench.gpu.report import record
from frame_kernels.backends.gpu import cuda, triton_launch, tuning
from frame_kernels.backends.gpu import launch as gpu
from frame_kernels.backends.gpu.self_check import distances, self_check
from frame_kernels.core import timing
from frame_kernels.core.job import Form
from frame_kernels.core.plan import make_plan
from frame_kernels.core.precision import predates_tf32

PRECISIONS = ("TF32", "autocast")
CONSTRAINTS = ((1.0, 1.0), (0.25, 0.5))
_MODULES = {"triton": triton_launch, "cuda": cuda}


def kernel_variants(rehearse: bool) -> list[tuple[Form, int]]:
    """Triton's kernels, by form and by place among the tiles that tuning times."""
    others = range(1, 1 if rehearse else len(tuning.TRITON_TILES))
    return [("hinge", 0), *(("step", 0),) * (not rehearse), *(("hinge", i) for i in others)]


def models(rehearse: bool) -> dict[str, Callable[[], nn.Module]]:
    if rehearse:
        return {
            "Toy": lambda: nn.Sequential(
                nn.Conv2d(3, 10, (2, 1)), nn.AdaptiveAvgPool2d(1), nn.Flatten()
            )
        }
    return {"ResNet-34": resnets.resnet34, "ResNet-50": resnets.resnet50}


def compiled_variants(rehearse: bool) -> list[tuple[str, str, str]]:
    """Model, baseline and precision, the likeliest winners first. Inductor picks memory formats."""
    names = [baselines.SELF_CONVOLUTIONS[0], "im2col"]
    variants = itertools.product(names, PRECISIONS[::-1], models(rehearse))
    return [(model, name, precision) for name, precision, model in variants][
        : 1 if rehearse else None
    ]


@dataclass
class Bench:
    folder: Path
    rehearse: bool

    def __post_init__(self) -> None:
        self.device = "cpu" if self.rehearse else "cuda"
        self.seconds = 0.01 if self.rehearse else 0.1
        self.half = torch.float16 if predates_tf32(torch.device(self.device)) else torch.bfloat16
        record(self.folder, "hardware", {"name": measure.hardware(self.device)})

    @cached_property
    def backends(self) -> list[str]:
        """The fused ones, the default first."""
        fused = [name for name in fk.available_backends(self.device) if name != "torch"]
        for name in _MODULES.keys() - fused if not self.rehearse else ():
            with self.attempt("failures", By=name):  # its error says why it cannot run
                fk.frame_penalty(torch.eye(2, device=self.device), backend=name)  # type: ignore[arg-type]
        return fused or ["torch"]

    def model(self, name: str) -> nn.Module:
        torch.manual_seed(0)
        return models(self.rehearse)[name]().to(self.device)

    def time(self, call: Call) -> float:
        return measure.compare({"": call}, self.seconds, self.device)[""]

    @contextmanager
    def attempt(self, section: str, **row: object) -> Iterator[dict[str, object]]:
        """Saves the row at once. A failure is saved too, and ends only a rehearsal."""
        try:
            yield row
        except Exception as error:
            if self.rehearse:
                raise
            section, row = "failures", {"What": str(row), "Error": repr(error)[:300]}
        record(self.folder, section, row)

    def at_precision(self, penalty: Penalty, precision: str) -> Penalty:
        def call() -> Tensor:
            with torch.autocast(
                self.device, self.half, precision == "autocast", cache_enabled=False
            ):
                return penalty()

        return call

    def graphed(self, call: Call) -> Call:
        if self.rehearse:
            return call
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(2):
                call()
        with torch.cuda.graph(graph, stream=stream):
            call()
        return graph.replay

    def time_both_ways(self, call: Call, mode: str, **labels: object) -> None:
        with self.attempt("times", **labels, mode=mode) as row:
            row["seconds"] = self.time(call)
        with self.attempt("times", **labels, mode=f"{mode}, graph") as row:
            row["seconds"] = self.time(self.graphed(call))

    def ours(self) -> None:
        """Wall times, and their parts: the kernels as a graph, and the host's calls."""
        layouts = {"": torch.contiguous_format, ", channels last": torch.channels_last}
        for name, layout, key in itertools.product(models(self.rehearse), layouts, self.backends):
            model = self.model(name).to(memory_format=layouts[layout])
            regularizer = fk.FrameRegularizer(model, backend=key)  # type: ignore[arg-type]
            call = measure.forward_backward(regularizer, model)
            with self.attempt("ours", Model=name + layout, By=key) as row:
                times = {"Wall": self.time(call), "Graph": self.time(self.graphed(call))}
                times["Host"] = measure.host_time(call, self.seconds, self.device)
                row |= {f"{part}, ms": milliseconds(time) for part, time in times.items()}
                row["Peak MB"] = round(measure.peak_memory(call, model, self.device) / 1e6)
                if not layout:
                    labels = {"model": name, "by": key, "precision": "default", "mode": "eager"}
                    record(self.folder, "times", labels | {"seconds": times["Wall"]})

    def constraint(self) -> None:
        """A step of the constraint, beside the penalty with its backward."""
        for name, bounds in itertools.product(models(self.rehearse), CONSTRAINTS):
            model = self.model(name)
            fk.init_tight_frame_(model, bounds)  # so that the first projection has nothing to do
            for key in self.backends:
                with self.attempt("constraint", Model=name, Bounds=bounds, By=key) as row:
                    constraint = fk.FrameConstraint(model, bounds, backend=key)  # type: ignore[arg-type]
                    penalty = fk.FrameRegularizer(model, bounds, backend=key)  # type: ignore[arg-type]
                    calls = {
                        "Step": constraint.step,
                        "Penalty": measure.forward_backward(penalty, model),
                    }
                    times = measure.compare(calls, self.seconds, self.device)
                    times["Step's host"] = measure.host_time(
                        constraint.step, self.seconds, self.device
                    )
                    row["Passes"] = constraint.passes
                    row |= {f"{part}, ms": milliseconds(time) for part, time in times.items()}

    def eager(self) -> None:
        for name in models(self.rehearse):
            model = self.model(name)
            for key, penalty in measure.penalties(model, []).items():
                for precision in PRECISIONS:
                    call = measure.forward_backward(self.at_precision(penalty, precision), model)
                    self.time_both_ways(call, "eager", model=name, by=key, precision=precision)
                with self.attempt("memory", Model=name, By=key) as row:
                    call = measure.forward_backward(penalty, model)
                    row["Peak MB"] = round(measure.peak_memory(call, model, self.device) / 1e6)

    def models(self) -> None:
        """Other models and single layers, beside the faster self-convolution under TF32."""
        for name, build in (models(True) if self.rehearse else MODELS | LAYERS).items():
            with self.attempt("models", Model=name) as row:
                with torch.device(self.device):
                    model = build()
                penalties = measure.penalties(model, self.backends)
                times = {
                    key: self.time(measure.forward_backward(penalties[key], model))
                    for key in (*self.backends, *baselines.SELF_CONVOLUTIONS)
                }
                usual = min(times[key] for key in baselines.SELF_CONVOLUTIONS)
                row |= {f"{key}, ms": milliseconds(times[key]) for key in self.backends}
                row["Self-convolution, ms"] = milliseconds(usual)
                row["Ratio"] = f"{usual / times[self.backends[0]]:.1f}x"

    def warm_kernel(self, index: int) -> None:
        form, place = kernel_variants(self.rehearse)[index]
        for candidate in self.candidates("triton", form)[place : place + 1]:
            self_check(candidate, torch.empty(0, device=self.device).device, torch.float32, form)

    def warm_baseline(self, index: int) -> None:
        self.compiled_call(*compiled_variants(self.rehearse)[index])()

    def compiled_call(self, name: str, key: str, precision: str) -> Call:
        torch.compiler.reset()
        model = self.model(name)
        penalty = baselines.regularizer(model, baselines.GRAMS[key])
        compiled = torch.compile(penalty, backend="aot_eager" if self.rehearse else "inductor")
        return measure.forward_backward(self.at_precision(compiled, precision), model)

    def compiled(self) -> None:
        for name, key, precision in compiled_variants(self.rehearse):
            call = self.compiled_call(name, key, precision)
            self.time_both_ways(call, "compiled", model=name, by=key, precision=precision)

    def step(self) -> None:
        """Batch 128, autocast, channels last, SGD."""
        for name in models(self.rehearse):
            model = self.model(name).to(memory_format=torch.channels_last)
            optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
            images = torch.randn(128, 3, 32, 32, device=self.device)
            batch = (
                images.to(memory_format=torch.channels_last),
                torch.randint(10, (128,), device=self.device),
            )
            plain = partial(self.train, model, optimizer, batch)
            for key, penalty in measure.penalties(model, self.backends).items():
                with self.attempt("step", Model=name, By=key) as row:
                    calls = {"without": plain, "with": partial(plain, penalty)}
                    times = measure.compare(calls, 3 * self.seconds, self.device)
                    row |= {f"{k.capitalize()}, ms": f"{1e3 * t:.2f}" for k, t in times.items()}
                    row["Added"] = f"{times['with'] / times['without'] - 1:.1%}"

    def train(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        batch: tuple[Tensor, Tensor],
        penalty: Penalty | None = None,
    ) -> None:
        optimizer.zero_grad()
        with torch.autocast(self.device, self.half):
            loss = F.cross_entropy(model(batch[0]), batch[1])
            loss = loss + penalty() if penalty else loss
        loss.backward()
        optimizer.step()

    def candidates(self, backend: str, form: Form = "hinge") -> list[tuning.Candidate]:
        """The back end with each of the tiles that tuning would time, whether or not they work."""
        module, device = _MODULES[backend], torch.empty(0, device=self.device).device
        operand = gpu.operand_dtype(torch.float32, device)
        choices = module.tile_choices(device, operand, form)[: 1 if self.rehearse else None]
        return [tuning.Candidate(module, operand, tiles) for tiles in choices]

    def sweep(self) -> None:
        """The launch alone at each tile shape, and its gradient's distance from float64's."""
        keys = ["triton"] if self.rehearse else [key for key in self.backends if key in _MODULES]
        for name, key in itertools.product(models(self.rehearse), keys):
            regularizer = fk.FrameRegularizer(self.model(name))
            job, weights = regularizer._job, regularizer._weights()
            plan = make_plan(job, weights, [True] * len(weights))
            for backend in self.candidates(key):
                with self.attempt("sweep", Model=name, By=key, Tiles=str(backend.tiles)) as row:
                    call = partial(backend.prepare(plan), weights, plan.buffers(True), 1.0)
                    row["Graph, ms"] = milliseconds(self.time(self.graphed(call)))
                    distance = distances(backend, job, weights, self.device)["gradient"]
                    row["Gradient error"] = f"{distance:.1e}"

    def tuned(self) -> None:
        """What ``cudnn.benchmark`` chooses. Its first call includes any compiling that is left."""
        for name in models(self.rehearse):
            with self.attempt("tuned", Model=name) as row:
                model = self.model(name)
                regularizer = fk.FrameRegularizer(model)
                call = measure.forward_backward(regularizer, model)
                row["First call, s"] = f"{timing.seconds(call, self.device):.1f}"
                row["Choice"] = f"{regularizer.backends[0]}, {regularizer.tiles[0]}"
                row["Wall, ms"] = milliseconds(self.time(call))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("stage", help="a method of Bench")
    parser.add_argument("index", type=int, nargs="*", help="of the variant to warm")
    options = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = True  # for the baselines
    # For the baselines too. It also tunes our kernels, whose own stages time the fixed table.
    torch.backends.cudnn.benchmark = not (options.index or options.stage in ("ours", "constraint"))
    getattr(Bench(options.folder, options.rehearse), options.stage)(*options.index)


if __name__ == "__main__":
    main()
