"""Runs the compiled kernel on weights whose sums round, and prints the counts of its gram items.

Float32 operands have eight warps, so several lanes hold each narrow sum. All of them store it, and
the run fails if they have rounded it differently.
"""

import json
from collections import Counter

import torch

from tests.ptx import adapters
from tests.ptx.interpreter import run

if __name__ == "__main__":
    torch.manual_seed(0)
    layers = [(torch.randn(32, 1, 3, 3), {"groups": 32}), (torch.randn(8, 64), {})]
    cells = run(adapters.prepare(layers, "distance", 90, torch.float32)[0], blocks=2)
    print(json.dumps(sum((x for (kind, _), x in cells.items() if kind == "gram"), Counter[str]())))
