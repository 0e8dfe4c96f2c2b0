"""From a DTensor to the whole and back. Slow to import, so it is imported only when needed."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, distribute_tensor

Layout = tuple[DeviceMesh, list[Placement]]


class Gather(torch.autograd.Function):
    """A DTensor as a whole. With `Scatter` for its backward, it has derivatives of every order."""

    @staticmethod
    def forward(ctx: Any, sharded: DTensor) -> Tensor:
        ctx.layout = layout_of(sharded)
        return sharded.full_tensor()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        gradient = Scatter.apply(upstream, ctx.layout)
        await_reductions(upstream.device)
        return gradient


class Scatter(torch.autograd.Function):
    """This rank's shard of a tensor that is the same on all."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, layout: Layout) -> Tensor:
        # The clone lets go of the whole, of which the shard may be a view.
        return distribute_tensor(whole.detach(), *layout, src_data_rank=None).clone()

    @staticmethod
    def backward(ctx: Any, upstream: DTensor) -> tuple[Any, None]:
        return Gather.apply(upstream), None


def layout_of(weight: DTensor) -> Layout:
    """Of the weight's gradient."""
    return weight.device_mesh, [Replicate() if p.is_partial() else p for p in weight.placements]


def await_reductions(device: torch.device) -> None:
    """FSDP2 writes ``.grad`` on a stream of its own, and autograd is about to add to it."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
