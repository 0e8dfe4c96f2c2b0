"""Compiles the Triton kernel with no GPU, through its real launch arguments.

Run as a script, since it needs a process without the interpreter: it takes a JSON list of
[platform, architecture, weight dtype, operand dtype, tiles or null, form] and prints what each
gave.
"""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from frame_kernels.backends.gpu import launch as gpu
from frame_kernels.backends.gpu import triton_launch, tuning
from frame_kernels.backends.gpu.items import Tiles
from frame_kernels.backends.gpu.triton_kernel.main import frame_kernel
from frame_kernels.core.geometry import Geometry
from frame_kernels.core.job import DEFAULT_BOUNDS, Job, LayerSpec
from frame_kernels.core.plan import make_plan


class NoDevice:
    def __init__(self, target):
        self.target = target

    def get_current_device(self):
        return repr(self.target)  # Triton keeps one compiler for each device

    def get_current_stream(self, device=0):
        return 0

    def get_current_target(self):
        return self.target


def disassemble(cubin):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [tool, "-res-usage", "-sass", file.name]
        environment = os.environ | {"NVDISASM_PATH": str(tool.parent)}
        return subprocess.check_output(command, env=environment, text=True)


def compile_variant(platform, architecture, weight, operand, tiles, form="hinge"):
    weight, operand = getattr(torch, weight), getattr(torch, operand)
    tiles = Tiles(*tiles) if tiles else tuning.triton_tiles(platform, architecture, operand)
    target = GPUTarget(platform, architecture, 64 if platform == "hip" else 32)
    triton.runtime.driver.set_active(NoDevice(target))
    torch.backends.cudnn.allow_tf32 = operand == torch.float16
    weights = [torch.ones(3, 3, dtype=weight)]
    plan = make_plan(
        Job((LayerSpec("", Geometry(), DEFAULT_BOUNDS),), "sum", "auto", form), weights, [True]
    )
    calls = []
    gpu.prepare(plan, lambda *_: tiles, calls.append)(weights, plan.buffers(form != "step"), 1.0)
    triton.knobs.nvidia.dump_ptxas_log = True
    with contextlib.redirect_stdout(io.StringIO()) as log:
        arguments = triton_launch.kernel_arguments(calls[0], platform)
        compiled = frame_kernel.warmup(grid=(1,), **arguments)
    facts = {"shared": compiled.metadata.shared}
    if platform == "hip":
        return facts | {"traps": compiled.asm["amdgcn"].count("s_trap 2")}
    if architecture == 70:  # ptxas has built it, but newer disassemblers cannot read it
        return facts | {"traps": compiled.asm["ptx"].count("trap;")}
    sass = disassemble(compiled.asm["cubin"])
    if "FRAME_KERNELS_DUMP" in os.environ:
        Path(os.environ["FRAME_KERNELS_DUMP"]).write_text(compiled.asm["ttgir"] + sass)
    return facts | {
        "ptxas": log.getvalue(),
        "registers": int(re.search(r"REG:(\d+)", sass)[1]),
        "spills": len(re.findall(r"\bSTL", sass)),
        "traps": sass.count("BPT.TRAP"),
        "wgmma": len(re.findall(r"HGMMA\S* R\d+, gdesc", sass)),
        "wgmma_from_registers": len(re.findall(r"HGMMA\S* R\d+, R\d+", sass)),
        "wide_async_loads": len(re.findall(r"LDGSTS\S*\.128", sass)),
        "noncoherent_loads": len(re.findall(r"LDG\S*\.CONSTANT", sass)),
    }


if __name__ == "__main__":
    print(json.dumps([compile_variant(*variant) for variant in json.loads(sys.argv[1])]))
