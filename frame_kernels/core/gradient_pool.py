"""Reuses the memory of the last large CPU gradient, once nothing refers to it any more.

PyTorch has no caching allocator on the CPU, so a model-sized buffer would come from the operating
system at every step, page by page: 12% of the time of ResNet-34.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

_SMALLEST, _LARGEST = 1 << 20, 1 << 30  # bytes

_spare: deque[Tensor] = deque(maxlen=1)


def empty(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like ``torch.empty``."""
    if device.type != "cpu" or not _SMALLEST <= size * dtype.itemsize <= _LARGEST:
        return torch.empty(size, dtype=dtype, device=device)
    block = None
    with suppress(IndexError):
        block = _spare.pop()
    if block is None or (len(block), block.dtype) != (size, dtype):
        del block
        block = torch.empty(size, dtype=dtype, device=device)
    lease = block.numpy()  # lives exactly as long as the storage of the tensor made from it
    weakref.finalize(lease, _spare.append, block)
    return torch.from_numpy(lease)


def split(flat: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    """Pieces that share no version counter, and those of a large CPU gradient no storage.

    Autograd adds the loss's gradient in place only to a tensor that has a storage to itself. None
    may then have that of `flat`, whose memory ``share_memory_`` would free under the others.
    """
    if not flat.is_cpu or flat.nbytes < _SMALLEST or flat.itemsize < 4:
        return flat.unsafe_split_with_sizes(lengths)
    array, edges = flat.numpy(), itertools.accumulate(lengths, initial=0)
    return [torch.from_numpy(array[start:end]) for start, end in itertools.pairwise(edges)]
