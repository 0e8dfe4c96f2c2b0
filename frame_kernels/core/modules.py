"""PyTorch's layers and wrappers, as far as the package knows them."""

from torch import nn

CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # by torch.compile; activation checkpointing
PARALLEL, PARALLEL_WRAPPED = (nn.DataParallel, nn.parallel.DistributedDataParallel), "module"
