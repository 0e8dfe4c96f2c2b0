"""Finds the layers whose gain a batch normalisation undoes, so that the task has no use for it."""

import itertools

from torch import nn

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def normalised_layers(model: nn.Module) -> set[nn.Module]:
    """Those that a batch normalisation of their width follows, wherever they are registered.

    No forward pass is run, so the order of registration stands in for the order of use. Other
    normalisations do not count: transformers and diffusion models register them after a layer
    whose output is first added to something else.
    """
    normalised: set[nn.Module] = set()
    bare: set[nn.Module] = set()
    for parent in model.modules():
        for child, after in itertools.pairwise([*parent._modules.values(), None]):
            if child is not None:
                width = getattr(child, "out_channels", getattr(child, "out_features", None))
                follows = isinstance(after, _BATCH_NORMS) and after.num_features == width
                (normalised if follows else bare).add(child)
    return normalised - bare
