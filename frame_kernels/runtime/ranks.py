"""Splits a job's layers among the ranks of a process group whose gradients are averaged."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from frame_kernels.core.geometry import Bank
from frame_kernels.core.job import Job
from frame_kernels.core.validation import is_sharded
from frame_kernels.runtime.dispatch import evaluate
from frame_kernels.runtime.parts import plan_of_shapes

_MOVE_COST = 64  # of reading a weight and writing its gradient, in multiply-adds


def cost_of(bank: Bank) -> int:
    """Roughly, in multiply-adds."""
    per_entry = bank.rows * bank.lags + _MOVE_COST * bank.tap_count
    return bank.groups * bank.rows * bank.columns * per_entry


def balanced(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's indices: the dearest first, each to the rank that has least to do."""
    assignments: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + costs[index], rank))
        assignments[rank].append(index)
    return [sorted(assignment) for assignment in assignments]


@dataclass
class Split:
    """Gives every rank the job's value, and gradients whose mean over the ranks is the job's."""

    job: Job
    assignments: list[list[int]]  # each rank's layers
    group: Any = None  # for the default one, since None can be pickled

    def __post_init__(self) -> None:
        self._jobs = [self.job.only(assignment) for assignment in self.assignments]

    @classmethod
    def of(cls, group: "dist.ProcessGroup", job: Job, weights: Sequence[Tensor]) -> "Split":
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"group must be a process group that this rank belongs to, not {group!r}; "
                "pass torch.distributed.group.WORLD after init_process_group."
            )
        _refuse_sharded(job, weights)
        costs = [cost_of(layer.bank) for layer in plan_of_shapes(job, weights).layers]
        return cls(job, balanced(costs, group.size()), None if group is dist.group.WORLD else group)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Split":
        return self  # it is immutable, and a process group cannot be copied

    def evaluate(self, weights: Sequence[Tensor], strength: float | Tensor) -> Tensor:
        _refuse_sharded(self.job, weights)
        if dist.get_world_size(self.group) != len(self.assignments):
            raise RuntimeError(
                f"the layers were split among {len(self.assignments)} ranks, and the group now has "
                "another size; build the regularizer again."
            )
        rank = dist.get_rank(self.group)
        own = [weights[index] for index in self.assignments[rank]]
        # Every rank must send the same dtype, whichever layers it has.
        wide = any(weight.dtype == torch.float64 for weight in weights)
        dtype = torch.float64 if wide else torch.float32
        if own:
            value = evaluate(self._jobs[rank], own, strength).to(weights[0].device, dtype)
        else:
            value = torch.zeros((), dtype=dtype, device=weights[0].device)
        total = value.detach().clone()
        dist.all_reduce(total, group=self.group)
        result: Tensor = _Total.apply(value, total, len(self.assignments), *weights)
        return result


class _Total(torch.autograd.Function):
    """`total`, with the gradient of ``ranks * value``.

    Backward does not communicate, as a collective there could fall in a different place among
    DDP's on each rank. It reaches every weight, at no cost, so that DDP sees the same ones used
    on all ranks.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, total: Tensor, ranks: int, *weights: Tensor) -> Tensor:
        ctx.ranks, ctx.count = ranks, len(weights)
        return total.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return upstream * ctx.ranks, None, None, *[None] * ctx.count


def _refuse_sharded(job: Job, weights: Sequence[Tensor]) -> None:
    for spec, weight in zip(job.specs, weights, strict=True):
        if is_sharded(weight):
            raise ValueError(
                f"{spec.label} is sharded, and group= is for replicated weights; leave it out."
            )
