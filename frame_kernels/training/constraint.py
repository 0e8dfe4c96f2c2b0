"""Keeps a model's layers near the bounds while it trains."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from frame_kernels.core.geometry import bank_of
from frame_kernels.core.job import BackendName
from frame_kernels.core.validation import checked_backend, checked_bounds, is_sharded
from frame_kernels.model.layer import Layer
from frame_kernels.model.selection import GivenBounds, Selection
from frame_kernels.training.optimizers import after_each_step, check_trains, checked_optimizer
from frame_kernels.training.projection import TOLERANCE, Projection, bounds_of, project
from frame_kernels.training.pull import Pull, work
from frame_kernels.training.targets import FROZEN, Targets, check_writable, opened, own_part
from frame_kernels.training.tight_pull import TightPull, is_tight
from frame_kernels.training.wide_pull import WidePull

_KEPT_PLANS = 2  # besides the newest: a GAN freezes its halves in turn


class FrameConstraint:
    """Projects the layers into the bounds, and pulls them back after each optimizer step.

    The bounds are followed closely during training. A last `project_` proves them.

    Args:
        model: its layers are chosen as in `project_`. Their weights are float32 or float64.
        bounds: (A, B) on the squared singular values, where A = 0 asks for B alone; or a dict of
            them as in `project_`.
        optimizer: one or several, whose hooks call `step`. They must train every covered layer.
        layers: which layers to cover, by name pattern, type or predicate.
        exclude: which of those to leave out.
        passes: calls of the kernel in each step. By default, as many as the layers are measured
            to need: one after a small update.
        backend: one of `available_backends`, or "auto" for the best.
    """

    __module__ = "frame_kernels"  # what pickles of users' models name

    passes = 0  # the most that a layer got in the last step
    projection: Projection  # what the first `project_` did
    _hooks: Sequence[RemovableHandle] = ()
    _active: Sequence[int] = ()

    def __init__(
        self,
        model: nn.Module,
        bounds: GivenBounds,
        *,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        layers: Selection = "*",
        exclude: Selection = (),
        passes: int | None = None,
        backend: BackendName = "auto",
    ) -> None:
        if not (passes is None or (isinstance(passes, int) and passes >= 1)):
            raise ValueError(f"passes must be an integer of at least 1, or None, not {passes!r}.")
        self._targets, self._backend = (
            Targets(model, bounds, layers, exclude),
            checked_backend(backend),
        )
        self._bounds, self._passes = bounds_of(self._targets), passes
        replicas = getattr(model, "_orig_mod", model)
        is_ddp = isinstance(replicas, nn.parallel.DistributedDataParallel)
        self._group: Any = replicas.process_group if is_ddp else None
        spared = self._targets.spared()
        self._trainable = [i for i in self._bounds if spared.get(i, FROZEN) == FROZEN]
        self._versions: dict[int, int] = {}  # of each weight that it has held, as it left it
        self._plans: dict[Hashable, list[tuple[list[int], Pull]]] = {}
        stored = self._targets.stored()
        if not (chosen := self._chosen(stored)):
            raise ValueError(f"every layer that bounds names is {next(iter(spared.values()))}.")
        for index in chosen:
            self._check(index, stored[index])
        given = (
            optimizer if isinstance(optimizer, Sequence) else [optimizer] * (optimizer is not None)
        )
        optimizers = [checked_optimizer(each) for each in given]
        if optimizers:
            check_trains(optimizers, {self._targets.layers[i].label: stored[i] for i in chosen})
        self._plan(chosen, stored)
        self.projection = self._project_new(chosen, stored)
        # Not as a decorator, which would import Dynamo with the package.
        self._untraced_step = torch.compiler.disable(torch.no_grad()(FrameConstraint._step))
        self._hooks = [after_each_step(each, self.step) for each in optimizers]

    @property
    def names(self) -> list[str]:
        """The layers that it holds."""
        return [self._targets.layers[index].name for index in self._active]

    def step(self) -> None:
        """Pulls every layer back, in place. Call it after ``optimizer.step()``."""
        if not vars(self):
            raise RuntimeError("a copied or loaded FrameConstraint holds nothing; build a new one.")
        self._untraced_step(self)

    def _step(self) -> None:
        stored, layers = self._targets.stored(), self._targets.layers
        chosen = self._chosen(stored)
        pulls = self._plan(chosen, stored)
        if not self._versions.keys() >= set(chosen):
            self._project_new(chosen, stored)
        self._active, passes = chosen, []
        for indices, pull in pulls:
            if is_sharded(first := stored[indices[0]]):
                with opened(layers[indices[0]], first) as weight:
                    passes.append(pull([weight]))
            else:
                passes.append(pull([own_part(layers[i], stored[i]) for i in indices]))
        self.passes = max(passes, default=0)
        self._versions |= {index: stored[index]._version for index in chosen}

    def remove(self) -> None:
        """Takes the hook off the optimizer."""
        for hook in self._hooks:
            hook.remove()

    def __repr__(self) -> str:
        pairs = zip(self.names, self._active, strict=True)
        lines = [f"  {name or '(model)'}: {tuple(self._bounds[index])}" for name, index in pairs]
        return "\n".join([f"FrameConstraint of {len(lines)} layers", *lines])

    def __getstate__(self) -> Any:
        """A copy is empty, as optimizers lose their hooks too. A model that has one still saves."""
        return None

    def _chosen(self, stored: Sequence[Tensor]) -> list[int]:
        """With a layer that was trained and then frozen since the last step, as in a GAN's loop."""
        return [
            index
            for index in self._trainable
            if stored[index].requires_grad
            or self._targets.named[index]
            or self._versions.get(index, version := stored[index]._version) != version
        ]

    def _check(self, index: int, stored: Tensor) -> None:
        check_writable(layer := self._targets.layers[index], stored)
        if stored.dtype not in (torch.float32, torch.float64):
            raise TypeError(
                f"{layer.label} has a weight in {stored.dtype}, in which the step would be rounded "
                "away; keep the parameters in float32, and use autocast."
            )

    def _plan(self, chosen: list[int], stored: list[Tensor]) -> list[tuple[list[int], Pull]]:
        """For the weights as they now are: they may have been moved, cast, frozen or thawed."""
        key = tuple((i, type(x := stored[i]), x.dtype, x.device, x.shape) for i in chosen)
        if key in self._plans:
            return self._plans[key]
        layers = self._targets.layers
        for index in chosen:
            self._check(index, stored[index])
        weights = {i: _own_layout(layers[i], stored[i]) for i in chosen}
        banks = {index: bank_of(x.shape, layers[index].geometry) for index, x in weights.items()}
        alike: dict[Hashable, list[int]] = {}
        for index in sorted(chosen, key=lambda index: work(banks[index])):
            weight, tight = stored[index], is_tight(self._bounds[index])
            alone = is_sharded(weight) and (index,)  # one is gathered at a time
            kind = (tight, banks[index].tap_count > 1, weight.device, weight.dtype, alone)
            alike.setdefault(kind, []).append(index)
        pulls: list[tuple[list[int], Pull]] = []
        for indices in alike.values():
            own = [layers[index] for index in indices], [banks[index] for index in indices]
            bounds = [self._bounds[index] for index in indices]
            make = TightPull if is_tight(bounds[0]) else WidePull
            pull = make(*own, bounds, self._passes, self._backend)
            if not is_sharded(stored[indices[0]]):
                pull.check([weights[index] for index in indices])
            pulls.append((indices, pull))
        self._plans = dict(list(self._plans.items())[-_KEPT_PLANS:]) | {key: pulls}
        return pulls

    def _project_new(self, chosen: list[int], stored: list[Tensor]) -> Projection:
        new = {index: self._bounds[index] for index in chosen if index not in self._versions}
        projection = project(self._targets, new, TOLERANCE, progress=True)
        for index in new if self._group else ():  # unlike processors may find unlike weights
            dist.broadcast(stored[index].detach(), group=self._group, group_src=0)
        self._versions |= {index: stored[index]._version for index in new}
        self._active = chosen
        return projection


def _own_layout(layer: Layer, stored: Tensor) -> Tensor:
    """The layer's part of `stored`; of a sharded one, just its shape."""
    return own_part(
        layer, torch.empty(stored.shape, device="meta") if is_sharded(stored) else stored
    )


def check_arguments(bounds: GivenBounds, options: dict[str, Any]) -> None:
    """As far as that can be done with no model, for a callback that builds the constraint later."""
    inspect.signature(FrameConstraint).bind(None, bounds, optimizer=None, **options)
    for pair in bounds.values() if isinstance(bounds, Mapping) else [bounds]:
        if pair is not None or pair is bounds:
            checked_bounds(pair)  # type: ignore[arg-type]
