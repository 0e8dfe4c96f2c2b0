"""Builds, tests, tunes and times the GPU kernels, with no network.

Each stage is a process of its own under a time limit, so a hang or a trap costs only that stage.
The report is rewritten after every stage. With --rehearse, it all runs on the CPU at toy size.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sized
from contextlib import suppress
from pathlib import Path

import torch

from bench.gpu.report import record, write_report
from bench.gpu.stages import compiled_variants, kernel_variants

ROOT = Path(__file__).parent.parent.parent
Command = list[str]


def stages(folder: Path, rehearse: bool) -> list[tuple[str, int, list[Command]]]:
    """Each stage's name, its limit in seconds, and its commands, which run side by side."""
    stage = ["-m", "bench.gpu.stages", str(folder), *(["--rehearse"] * rehearse)]
    build = ["setup.py", "build_ext", "--inplace"]
    tests = ["-m", "pytest", "-v", "--timeout=900", "--timeout-method=thread", "-m", "gpu"]
    cores = os.cpu_count() or 1
    tests += ["-n", str(min(cores, 12)), "--max-worker-restart=4"]
    if rehearse:  # replace no module that is in use, and pick a test that needs no GPU
        build[-1:] = [f"--build-lib={folder / 'lib'}"]
        tests += ["-n", "0", "-m", "not gpu", "-k", "test_self_check_passes and torch"]
        tests += ["tests/backends/test_backends.py"]

    def each(name: str, variants: Sized) -> list[Command]:
        return [[*stage, name, str(index)] for index in range(len(variants))]

    # Compilers fill their caches side by side, while nothing is being timed. The limits only end
    # a hang: they leave room for two slow cores and empty caches.
    timed = ("ours", "constraint", "tuned", "sweep", "step", "eager", "models")
    return [
        ("build", 1800, [build, *each("warm_kernel", kernel_variants(rehearse))]),
        *((name, 1200, [[*stage, name]]) for name in timed),
        (
            "tests",
            3600,
            [tests, *each("warm_baseline", compiled_variants(rehearse)[: cores // 2 + 1])],
        ),
        ("compiled", 2400, [[*stage, "compiled"]]),
    ]


def run(commands: list[Command], limit: float, log: Path, environment: dict[str, str]) -> str:
    deadline = time.monotonic() + limit
    with log.open("a") as output:
        processes = [
            subprocess.Popen(
                [sys.executable, "-u", *command],
                cwd=ROOT,
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            for command in commands
        ]
    codes = []
    try:
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            codes.append(process.poll())
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its workers
    if any(codes):
        return "failed"
    return "timed out" if codes[0] is None else "passed"  # the others only warm a cache


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    names, add = [name for name, _, _ in stages(Path(), False)], parser.add_argument
    usual = Path(time.strftime("results/gpu-%F-%H%M%S"))
    add("--output", type=Path, default=usual, help="a new or empty folder")
    add("--rehearse", action="store_true", help="on the CPU; its times mean nothing")
    add("--stages", nargs="+", choices=names, default=names, help="(default: all, in this order)")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch sees no GPU; use --rehearse to try the script on the CPU.")
    folder = options.output.resolve()
    if folder.is_file() or (folder / "results.jsonl").exists():
        parser.error(f"{folder} is a file or holds an earlier run; give --output a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"TRITON_INTERPRET": "1"} if options.rehearse else {}
    environment = (
        os.environ | settings | {"TORCHINDUCTOR_COMPILE_THREADS": "2", "OMP_NUM_THREADS": "1"}
    )
    outcomes: list[str] = []
    write_report(folder, options.rehearse)
    for name, limit, commands in stages(folder, options.rehearse):
        if name in options.stages and "interrupted" not in outcomes:
            print(f"{name}: started, with a limit of {limit // 60} minutes", flush=True)
            start = time.monotonic()
            try:
                outcomes.append(run(commands, limit, folder / f"{name}.log", environment))
            except KeyboardInterrupt:
                outcomes.append("interrupted")
            seconds = round(time.monotonic() - start)
            record(folder, "stages", {"Stage": name, "Outcome": outcomes[-1], "Seconds": seconds})
            write_report(folder, options.rehearse)
            print(f"{name}: {outcomes[-1]} after {seconds} s", flush=True)
    print((folder / "report.md").read_text(), f"The report and its logs: {folder}", sep="\n")
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
