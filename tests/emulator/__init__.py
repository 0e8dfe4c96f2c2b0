"""Builds csrc/cuda for the CPU, against the stand-ins for CUDA's headers in this folder."""

import hashlib
import importlib.util
import shutil
import subprocess
import sysconfig
from pathlib import Path

import filelock
import pybind11

from frame_kernels.backends import sources
from tests import ROOT

HERE = Path(__file__).parent
INCLUDES = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]


def binding_flags(name):
    return [*INCLUDES, f'-DFK_SOURCES="{sources.digest(name)}"', "-c", f"{name}/module.cpp"]


def cached_build(name, commands, plant=None):
    """Runs `commands` in a copy of csrc, once for each state of the sources; gives that folder.

    `plant` is (file, text, replacement): a bug to put into the copy.
    """
    files = [*ROOT.glob("csrc/**/*.*"), *HERE.glob("*.h")]
    digest = hashlib.sha256(repr((commands, plant)).encode())
    for source in sorted(files):
        digest.update(source.read_bytes())
    folder = ROOT / "build" / "tests" / f"{name}-{digest.hexdigest()[:12]}"
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not (folder / "done").exists():
            shutil.copytree(ROOT / "csrc", folder, dirs_exist_ok=True)
            if plant:
                text = (folder / plant[0]).read_text()
                assert text.count(plant[1]) == 1, f"{plant[0]} no longer holds {plant[1]!r} once"
                (folder / plant[0]).write_text(text.replace(*plant[1:]))
            for command in commands:
                subprocess.run(command, cwd=folder, check=True)
            (folder / "done").touch()
    return folder


def build(sanitizer=None, plant=None, blocks=2):
    """The path of a `_cuda` module whose kernel runs on CPU threads."""
    compiler = ["c++", "-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
    binding = cached_build("binding", [[*compiler, *binding_flags("cuda")]])
    flags = ["-O1", "-g1", f"-fsanitize={sanitizer}"] if sanitizer else ["-O2"]
    flags += ["-march=native", f"-I{HERE}", f"-DFK_EMULATED_BLOCKS={blocks}", "-DFK_SPINS=300000"]
    flags += ["-DFK_DEFAULT_ONLY"] * bool(plant)  # one variant shows the bug, and builds faster
    inputs = [str(binding / "module.o"), "-xc++", "cuda/launch.cu"]
    command = [*compiler, *flags, "-shared", "-pthread", *inputs, "-o", "_cuda.so"]
    return cached_build("emulator", [command], plant) / "_cuda.so"


def load(path):
    spec = importlib.util.spec_from_file_location("_cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
