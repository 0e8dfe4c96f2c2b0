"""Computes a penalty on one training call in k, with k times its gradient.

A call changes nothing and backward moves the count on, so a result that is only logged costs no
turn. Each call carries the current ticket, which the first backward to arrive redeems. So a second
backward does not count, and calls that were all made before one backward count as one.

``torch.compile`` guards on one flag, so it makes a graph with the penalty and a graph without. What
else varies is in tensors, and what must happen at run time is in two opaque operators.
"""

import inspect
import itertools
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from frame_kernels.core.graphs import is_capturing
from frame_kernels.core.torch_internals import is_transforming
from frame_kernels.model.layer import Layer

_LBFGS = inspect.getfile(torch.optim.LBFGS)

_serials = itertools.count()
_unredeemed: "weakref.WeakValueDictionary[int, Turns]" = weakref.WeakValueDictionary()


class Turns:
    """`wait` is the number of training calls before the next turn.

    The first call has no value to repeat, so it computes the penalty even if it has to wait, with
    zeros as its gradient. DDP's ``static_graph`` needs those too: it never averages a weight that
    had no gradient in the first step.
    """

    __match_args__ = ("every", "wait")

    def __init__(self, every: int, wait: int = 0) -> None:
        self._last: Tensor | None = None
        self._renew()
        self.set(every, wait)

    def set(self, every: int, wait: int) -> None:
        self.every, self.wait, self.thins = every, wait, every > 1
        self._computes = wait == 0 or self._last is None
        with torch.inference_mode(False):
            fields = [self._serial, 0 if wait else every]  # the second multiplies the gradient
            # A compiled backward holds only what leads to a gradient, so the ticket asks for one.
            self._ticket = torch.tensor(fields, dtype=torch.float64, device="cpu").requires_grad_()

    def term(self, penalty: Callable[[], Tensor], layers: Sequence[Layer]) -> Tensor:
        """The value of `penalty`, now or at the last turn, with this call's share of gradient."""
        sources = list({source: None for layer in layers for source in layer.sources()})
        trained = [source for source in sources if source.requires_grad]
        if not (trained and torch.is_grad_enabled()) or _cannot_count(sources[0].device):
            return penalty()
        if self._computes:
            value = penalty()
        else:
            assert self._last is not None
            value = self._last.to(sources[0].device)
        result: Tensor = _Counted.apply(value, self._ticket, *trained)
        return result

    def count(self, value: Tensor, multiple: int) -> None:
        self._last = value.detach().clone()  # a compiled graph reuses the memory
        self._renew()
        self.set(self.every, (multiple or self.wait) - 1)

    def _renew(self) -> None:
        self._serial = next(_serials)
        _unredeemed[self._serial] = self


def _cannot_count(device: torch.device) -> bool:
    """Whether this call is being recorded, to be run without the Python that counts."""
    return is_transforming() or (not torch.compiler.is_compiling() and is_capturing(device))


class _Counted(torch.autograd.Function):
    """`value`, whose backward redeems `ticket`.

    That reaches every parameter, at no cost. So it also runs under ``torch.autograd.grad``, and DDP
    hears of a layer that only the penalty uses at every step.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, ticket: Tensor, *trained: Tensor) -> Tensor:
        ctx.count = len(trained)
        ctx.save_for_backward(value, ticket)
        result: Tensor = torch.ops.frame_kernels.admit(value)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        value, ticket = (x.detach() for x in ctx.saved_tensors)
        zeros = torch.ops.frame_kernels.redeem(ticket, value, upstream.detach())
        return upstream * ticket[1].to(upstream.dtype), zeros, *[None] * ctx.count


def _admit(value: Tensor) -> Tensor:
    if any(frame.f_code.co_filename == _LBFGS for frame, _ in traceback.walk_stack(None)):
        raise RuntimeError(
            "LBFGS needs the same objective at each evaluation, which every= above 1 does not "
            "give; set regularizer.every = 1."
        )
    return value.clone()


def _redeem(ticket: Tensor, value: Tensor, upstream: Tensor) -> Tensor:
    """`upstream` is an argument so that a compiler cannot move this into the forward pass."""
    serial, multiple = map(int, ticket.tolist())
    if (turns := _unredeemed.pop(serial, None)) is not None:
        turns.count(value, multiple)
    return torch.zeros_like(ticket)


def _fake(first: Tensor, *_: Tensor) -> Tensor:
    return torch.empty_like(first)


_library = torch.library.Library("frame_kernels", "FRAGMENT")
for _name, _arguments, _function in [
    ("admit", "Tensor value", _admit),
    ("redeem", "Tensor ticket, Tensor value, Tensor upstream", _redeem),
]:
    _library.define(
        f"{_name}({_arguments}) -> Tensor",
        tags=(torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag),
    )
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"frame_kernels::{_name}", _fake, lib=_library)
# A traced ``torch.autograd.grad`` does not ask for the ticket's gradient.
torch.fx.has_side_effect(torch.ops.frame_kernels.redeem.default)
