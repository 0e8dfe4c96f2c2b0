"""Keeps a model's layers near the bounds while it trains."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from frame_kernels.core.geometry import bank_of
from frame_kernels.core.job import BackendName, Bounds, Job, LayerSpec
from frame_kernels.core.validation import checked_backend, is_sharded
from frame_kernels.model.selection import GivenBounds, Selection
from frame_kernels.runtime.step import prepare, step
from frame_kernels.training.gauge import Gauge
from frame_kernels.training.optimizers import after_each_step, checked_optimizer
from frame_kernels.training.prediction import Prediction
from frame_kernels.training.projection import TOLERANCE, Projection, bounds_of, project
from frame_kernels.training.targets import Targets, check_writable, opened, own_part

TIGHT = 1.1
"""Up to this B / A, every eigenvalue is pulled to the middle, which needs no gauge."""

MOST_PASSES = 4
_WORK = 2e9  # multiplications in one step, up to which more passes are the default


class FrameConstraint:
    """Projects the layers into the bounds, and pulls them back after each optimizer step.

    The bounds are followed closely during training. A last `project_` proves them.

    Args:
        model: its layers are chosen as in `project_`. Their weights are float32 or float64.
        bounds: (A, B) on the squared singular values, where A = 0 asks for B alone; or a dict of
            them as in `project_`.
        optimizer: a hook on it calls `step`. It must train every covered layer.
        layers: which layers to cover, by name pattern, type or predicate.
        exclude: which of those to leave out.
        passes: calls of the kernel in one step. More follow the bounds more closely, and from two
            on tight layers also keep a copy of their last correction. By default up to 4, as long
            as they take little work, and 1 for a large model.
        backend: one of `available_backends`, or "auto" for the best.
    """

    def __init__(
        self,
        model: nn.Module,
        bounds: GivenBounds,
        *,
        optimizer: Optimizer | None = None,
        layers: Selection = "*",
        exclude: Selection = (),
        passes: int | None = None,
        backend: BackendName = "auto",
    ) -> None:
        self._targets, self._backend = Targets(model, layers, exclude), checked_backend(backend)
        if not (passes is None or (isinstance(passes, int) and passes >= 1)):
            raise ValueError(f"passes must be an integer of at least 1, or None, not {passes!r}.")
        self._bounds = bounds_of(self._targets, bounds)
        self._group = getattr(model, "process_group", None) if _is_replicated(model) else None
        self._optimizer = None if optimizer is None else checked_optimizer(optimizer)
        self.passes = passes or self._affordable_passes()
        self._gauges: dict[int, Gauge] = {}
        self._active: list[int] = []
        self.projection = self._refresh(self._targets.stored())
        """What the first `project_` did."""
        self._hook = self._optimizer and after_each_step(self._optimizer, self.step)

    @property
    def names(self) -> list[str]:
        """The layers that it holds."""
        return [self._targets.layers[index].name for index in self._active]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def step(self) -> None:
        """Pulls every layer back, in place. Call it after ``optimizer.step()``."""
        stored = self._targets.stored()
        if self._kinds != _kinds_of(stored):
            self._refresh(stored)
        layers = self._targets.layers
        predicted = self._own_tight_weights(stored) if self.passes > 1 else []
        with self._prediction.around(predicted) if predicted else contextlib.nullcontext():
            for indices, job in self._jobs:
                if is_sharded(first := stored[indices[0]]):
                    with opened(layers[indices[0]], first) as weight:
                        self._step(indices, job, [weight])
                else:
                    self._step(indices, job, [own_part(layers[i], stored[i]) for i in indices])

    def remove(self) -> None:
        """Takes the hook off the optimizer."""
        if self._hook:
            self._hook.remove()

    def __repr__(self) -> str:
        pairs = zip(self.names, self._active, strict=True)
        lines = [f"  {name or '(model)'}: {tuple(self._bounds[index])}" for name, index in pairs]
        return "\n".join([f"FrameConstraint(backend={self._backend!r})", *lines])

    def __getstate__(self) -> Any:
        raise TypeError(
            "a FrameConstraint cannot be pickled or copied, as optimizers lose their hooks; it has "
            "no state to save, so keep it out of the model, and build it again after loading."
        )

    def _own_tight_weights(self, stored: list[Any]) -> list[Tensor]:
        layers, weights = self._targets.layers, {}
        for index in self._active:
            if _is_tight(self._bounds[index]):
                layer, x = layers[index], stored[index]
                key, own = (id(x), x.to_local()) if is_sharded(x) else (~index, own_part(layer, x))
                weights[key] = own
        return list(weights.values())

    def _step(self, indices: Sequence[int], job: Job, weights: list[Tensor]) -> None:
        factors = []
        for index, weight in zip(indices, weights, strict=True):
            if not _is_tight(self._bounds[index]):
                with torch.autocast(weight.device.type, enabled=False):
                    if index not in self._gauges:
                        bank = bank_of(weight.shape, self._targets.layers[index].geometry)
                        self._gauges[index] = Gauge(bank, self._bounds[index], weight)
                    factors.append(self._gauges[index].factors(weight, self.passes))
        step(job, weights, factors, self.passes)

    def _affordable_passes(self) -> int:
        stored, work = self._targets.stored(), 1
        for index in self._bounds.keys() - self._targets.spared():
            layer = self._targets.layers[index]
            check_writable(layer, stored[index])
            bank = bank_of(stored[index].shape, layer.geometry)
            work += bank.groups * bank.rows**2 * bank.columns * bank.lags
        return min(MOST_PASSES, max(1, int(_WORK / work)))

    def _refresh(self, stored: list[Tensor]) -> Projection:
        """Follows weights that were moved, cast, frozen or thawed. New layers are projected."""
        spared, layers = self._targets.spared(), self._targets.layers
        active = [index for index in self._bounds if index not in spared]
        if not active and not self._active:
            raise ValueError("every layer that bounds names is frozen or tied to an embedding.")
        for index in active:
            self._check(index, stored[index])
        plain = [index for index in active if not is_sharded(stored[index])]
        groups = [
            [i for i in plain if _is_tight(self._bounds[i]) == tight] for tight in (True, False)
        ]
        groups += [[index] for index in active if index not in plain]  # one is gathered at a time
        jobs = [(indices, self._job(indices)) for indices in groups if indices]
        for indices, job in jobs:
            if indices[0] in plain:
                prepare(job, [own_part(layers[i], stored[i]) for i in indices])
        new = {index: self._bounds[index] for index in active if index not in self._active}
        projection = project(self._targets, new, TOLERANCE, progress=True)
        for index in new if self._group else ():  # unlike processors may not find the same weights
            dist.broadcast(stored[index].detach(), group=self._group, group_src=0)
        self._active, self._jobs, self._kinds, self._gauges = active, jobs, _kinds_of(stored), {}
        self._prediction = Prediction()
        return projection

    def _check(self, index: int, stored: Tensor) -> None:
        layer = self._targets.layers[index]
        check_writable(layer, stored)
        if stored.dtype not in (torch.float32, torch.float64):
            raise TypeError(
                f"{layer.label} has a weight in {stored.dtype}, in which the step would be rounded "
                "away; keep the parameters in float32, and use autocast."
            )
        groups = self._optimizer.param_groups if self._optimizer and not self._active else None
        if (
            groups
            and stored.requires_grad
            and not any(stored is x for g in groups for x in g["params"])
        ):
            raise ValueError(
                f"the optimizer does not train {layer.label}, so the constraint would miss its "
                "updates; pass the optimizer of this model's own parameters, or exclude the layer."
            )

    def _job(self, indices: Sequence[int]) -> Job:
        specs = []
        for index in indices:
            layer, middle = self._targets.layers[index], self._bounds[index].middle
            specs.append(LayerSpec(layer.label, layer.geometry, Bounds(middle, middle)))
        return Job(tuple(specs), "layers", self._backend, "step")


def _is_tight(bounds: Bounds) -> bool:
    return bounds.upper <= TIGHT * bounds.lower


def _is_replicated(model: nn.Module) -> bool:
    return isinstance(getattr(model, "_orig_mod", model), nn.parallel.DistributedDataParallel)


def _kinds_of(stored: Sequence[Tensor]) -> list[tuple[object, ...]]:
    return [(type(x), x.is_leaf, x.requires_grad, x.dtype, x.device, x.shape) for x in stored]
