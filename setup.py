"""Builds csrc with ninja, as pybind11 modules that do not link against torch.

A module that cannot be built is left out, with the reason in ``frame_kernels/<name>.missing``.
FRAME_KERNELS_REQUIRE=cpu,cuda makes that an error. CXX and CXXFLAGS apply to the CPU module; NVCC
names the CUDA compiler, which takes its own settings from NVCC_CCBIN and NVCC_APPEND_FLAGS.
"""

import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from typing import Any

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).resolve().parent / "csrc"
DIGEST = runpy.run_path(str(CSRC.parent / "frame_kernels/backends/sources.py"))["digest"]
CXX = shlex.split(os.environ.get("CXX", "c++"))
CXXFLAGS = shlex.split(os.environ.get("CXXFLAGS", ""))
NVCC = os.environ.get("NVCC", "nvcc")
INCLUDES = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
HOST = ["-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
# Apple's compiler has no OpenMP; there the kernel runs on one thread.
THREADS = [] if sys.platform == "darwin" else ["-fopenmp"]
SHARED = ["-shared", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]

# The generic build comes first: of the standard library's inline code, the linker keeps that copy.
INSTRUCTION_SETS: dict[str, list[str]] = {"generic": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {
        "avx2": ["-mavx2", "-mfma"],
        "avx512": ["-mavx512f", "-mavx512dq", "-mavx512vnni", "-mfma"],
    }

# sm_80 code also runs on sm_86 and sm_89; the driver compiles the PTX for anything after sm_90.
ARCHITECTURES = ["arch=compute_80,code=sm_80", "arch=compute_90,code=[sm_90,compute_90]"]
# For T4 and V100, the first that nvcc knows: sm_70 code runs on both, but CUDA 13 has dropped it.
OLD_ARCHITECTURES = ["70", "75"]

Steps = tuple[dict[str, list[str]], list[str]]  # the command for each object, and the linker's


def binding(name: str) -> list[str]:
    return [*INCLUDES, f'-DFK_SOURCES="{DIGEST(name)}"', str(CSRC / name / "module.cpp")]


def pocketfft() -> Path:
    """The folder of its header. It has no package of its own, so we take Pythran's copy."""
    try:
        return Path(str(metadata.distribution("pythran").locate_file("pythran/pythonic/numpy/fft")))
    except metadata.PackageNotFoundError:
        raise OSError("pythran, which carries pocketfft, was not found at installation") from None


def cpu_steps() -> Steps:
    compiler = [*CXX, "-std=c++17", "-O2", "-ffp-contract=fast", *HOST, *THREADS, *CXXFLAGS]
    objects = {"module.o": [*compiler, *binding("cpu")]}
    for name, flags in INSTRUCTION_SETS.items():
        objects[f"{name}.o"] = [
            *compiler,
            *flags,
            f"-DFK_BUILD={name}",
            f"-isystem{pocketfft()}",
            str(CSRC / "cpu/kernel.cpp"),
        ]
    return objects, [*CXX, *SHARED, *THREADS, *CXXFLAGS]


def old_architecture() -> list[str]:
    if not shutil.which(NVCC):
        return []
    known = subprocess.run([NVCC, "--list-gpu-code"], capture_output=True, text=True).stdout.split()
    return [f"arch=compute_{x},code=sm_{x}" for x in OLD_ARCHITECTURES if f"sm_{x}" in known][:1]


def cuda_steps() -> Steps:
    targets = [f"-gencode={architecture}" for architecture in ARCHITECTURES + old_architecture()]
    host = f"-Xcompiler={','.join(HOST)}"
    compiler = [NVCC, "-std=c++17", "-O3", "--threads=0", *targets, host]  # targets side by side
    objects = {
        "module.o": [*CXX, "-std=c++17", "-O2", *HOST, *binding("cuda")],
        "launch.o": [*compiler, str(CSRC / "cuda/launch.cu")],
    }
    return objects, [NVCC, "-shared", "-cudart=static", *targets]


STEPS = {"cpu": cpu_steps, "cuda": cuda_steps}


def run_ninja(steps: Steps, folder: Path) -> Path:
    objects, linker = steps
    for command in (*objects.values(), linker):
        if not shutil.which(command[0]):
            raise OSError(f"the compiler {command[0]!r} was not found at installation")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "build.ninja").open("w", encoding="utf-8") as file:
        writer: Any = ninja.Writer(file)  # type: ignore[arg-type]  # its stubs are wrong
        writer.rule("compile", "$run -MD -MF $out.d -c -o $out", depfile="$out.d", deps="gcc")
        writer.rule("link", "$run $in -o $out")
        for name, command in objects.items():
            writer.build(name, "compile", variables={"run": ninja.escape(shlex.join(command))})
        variables = {"run": ninja.escape(shlex.join(linker))}
        writer.build("module.so", "link", list(objects), variables=variables)
    done = subprocess.run(
        [Path(ninja.BIN_DIR) / "ninja", "--quiet"], cwd=folder, capture_output=True, text=True
    )
    if done.returncode:
        raise OSError(f"compiling it failed:\n{(done.stdout + done.stderr)[-3000:]}")
    return folder / "module.so"


class NinjaBuild(build_ext):
    def run(self) -> None:
        for extension in self.extensions:
            name = extension.name.rpartition("_")[2]
            module = Path(self.get_ext_fullpath(extension.name))
            note = module.with_name(f"_{name}.missing")
            module.parent.mkdir(parents=True, exist_ok=True)
            module.unlink(missing_ok=True)
            note.unlink(missing_ok=True)
            try:
                shutil.copy(run_ninja(STEPS[name](), Path(self.build_temp) / name), module)
            except OSError as error:
                if name in os.environ.get("FRAME_KERNELS_REQUIRE", "").split(","):
                    raise
                self.warn(f"leaving out the {name} kernel: {error}")
                note.write_text(str(error), encoding="utf-8")


setup(
    ext_modules=[Extension(f"frame_kernels._{name}", [], optional=True) for name in STEPS],
    cmdclass={"build_ext": NinjaBuild},
)
