"""The timed stages of ``python -m bench.gpu``. Times are wall times of forward plus backward."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace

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
from frame_kernels.backends.gpu.items import Tiles
from frame_kernels.backends.gpu.self_check import distances, self_check
from frame_kernels.core.plan import make_plan

PRECISIONS = ("TF32", "autocast")
_RUNS = {"triton": triton_launch.run, "cuda": cuda.run}


def tile_variants(rehearse: bool) -> dict[str, list[Tiles]]:
    if rehearse:
        return {"triton": [tuning.INTERPRETED]}
    return {
        "triton": tuning.TRITON_TILES,
        "cuda": tuning.CUDA_TILES[torch.float16],
    }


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
        self.tiles = tile_variants(self.rehearse)
        record(self.folder, "hardware", {"name": measure.hardware(self.device)})

    @cached_property
    def backends(self) -> list[str]:
        """The fused ones, the default first."""
        return [name for name in fk.available_backends(self.device) if name != "torch"]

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
                self.device, torch.bfloat16, precision == "autocast", cache_enabled=False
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

    def warm_tiles(self, index: int) -> None:
        backend = self.with_tiles("triton", self.tiles["triton"][index])
        self_check(backend, torch.empty(0, device=self.device).device, torch.float32)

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
        """Batch 128, bfloat16 autocast, channels last, SGD."""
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
        with torch.autocast(self.device, torch.bfloat16):
            loss = F.cross_entropy(model(batch[0]), batch[1])
            loss = loss + penalty() if penalty else loss
        loss.backward()
        optimizer.step()

    def with_tiles(self, backend: str, tiles: Tiles) -> SimpleNamespace:
        """A back end that always takes these tiles."""
        prepare = partial(gpu.prepare, tiles_for=lambda *_: tiles, run=_RUNS[backend])
        return SimpleNamespace(prepare=prepare)

    def sweep(self) -> None:
        """The launch alone at each tile shape, and its gradient's distance from float64's."""
        for name, key in itertools.product(models(self.rehearse), self.tiles):
            regularizer = fk.FrameRegularizer(self.model(name))
            job, weights = regularizer._job, regularizer._weights()
            plan = make_plan(job, weights, [True] * len(weights))
            for tiles in self.tiles[key]:
                with self.attempt("sweep", Model=name, By=key, Tiles=tuple(tiles)) as row:
                    backend = self.with_tiles(key, tiles)
                    call = partial(backend.prepare(plan), weights, plan.buffers(True), 1.0)
                    row["Graph, ms"] = milliseconds(self.time(self.graphed(call)))
                    distance = distances(backend, job, weights, self.device)["gradient"]
                    row["Gradient error"] = f"{distance:.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("stage", help="a method of Bench")
    parser.add_argument("index", type=int, nargs="*", help="of the variant to warm")
    options = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = True  # for the baselines
    torch.backends.cudnn.benchmark = not options.index
    getattr(Bench(options.folder, options.rehearse), options.stage)(*options.index)


if __name__ == "__main__":
    main()
