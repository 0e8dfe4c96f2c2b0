"""A small model, and what its penalty and gradients should be by the dense oracle."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests import oracle


class Network(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem = nn.Conv2d(2, 5, 3, stride=2, padding=1)
        self.body = nn.Sequential(nn.Tanh(), nn.Conv2d(5, 4, 2), nn.Tanh())
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.body(self.stem(x)).mean((2, 3)))


def batch(device="cpu", size=4):
    return torch.randn(size, 2, 6, 6, generator=torch.Generator().manual_seed(1)).to(device)


def task_loss(model, x):
    return model(x).square().mean()


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, (nn.Linear, nn.Conv2d))]


def case_of(layer):
    return oracle.Case(layer.weight.shape, getattr(layer, "stride", 1))


def dense_penalties(model, bounds=(0.25, 0.5)):
    """Each layer's R, from the `weight` attribute as it stands."""
    return torch.stack(
        [oracle.penalty(layer.weight.cpu(), case_of(layer), bounds) for layer in layers_of(model)]
    )


def gradients(model):
    """All of them as one vector; a missing one counts as zero."""
    found = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return torch.cat([gradient.flatten() for gradient in found])


def gradients_of(model, loss):
    model.zero_grad()
    loss.backward()
    found = gradients(model)
    model.zero_grad()
    return found


def _pruned(layer):
    return prune.l1_unstructured(layer, "weight", 0.4)


def _spectral_hook(layer):
    nn.utils.spectral_norm(layer)
    for hook in list(layer._forward_pre_hooks.values()) * 3:  # it starts from random vectors
        hook(layer, ())
    return layer


COMPUTED = {
    "tanh": lambda layer: nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh()),
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "pruning": _pruned,
    "weight_norm_hook": nn.utils.weight_norm,
    "spectral_norm_hook": _spectral_hook,
}
"""Ways to make a layer's weight a computed one."""

HOOK_WARNING = "ignore:.*weight_norm.* is deprecated:FutureWarning"

SCALAR_CODE = {"cpp.vec_isa_ok": False}
"""For Inductor, which otherwise spends most of a cold start probing vector instruction sets."""
