"""The geometry tests again, on the CPU kernel built with ASan and UBSan."""

import subprocess
import sys
from importlib import metadata

from frame_kernels.backends import cpu
from tests import emulator, sanitizers

SCRIPT = """if True:
    import sys
    import torch
    import frame_kernels
    frame_kernels.__path__.insert(0, sys.argv[1])
    from frame_kernels import _cpu
    from frame_kernels.backends import cpu
    from tests.backends import test_cpu, test_cpu_spectral, test_log_form, test_oracle as tests
    from tests.conftest import Target

    assert _cpu.__file__.startswith(sys.argv[1])
    cpu._KEPT_WORKSPACE = 0  # so that each call's workspace has its exact size
    torch.set_num_threads(2)
    target = Target("cpu", "cpu")
    for seed in range(24):
        tests.test_random_geometry(target, seed)
    for case in tests.CASES + tests.LARGE_CASES[1::2]:
        tests.test_penalty(target, case)
        tests.test_row_sums(target, case)
    for case in test_cpu.METHOD_CASES:
        tests.test_penalty(target, case)
    for case in test_cpu.ROUNDED_CASES * _cpu.multiplies_pairs("generic"):
        test_cpu.test_a_step_in_16_bits(case, None)
    test_log_form.test_layers_of_every_form_in_one_launch(target, "log")
    test_log_form.test_following_groups_in_any_layout(target, "expanded")
    test_log_form.test_threads_do_not_change_a_bit()
    for case in test_cpu_spectral.CASES:
        test_cpu_spectral.check_forms(case, case.integers())
    print("done")
"""


def test_geometry_under_address_and_undefined_behaviour_sanitizers():
    flags = ["c++", "-std=c++17", "-fPIC", "-fopenmp", "-fno-strict-aliasing"]
    pocketfft = metadata.distribution("pythran").locate_file("pythran/pythonic/numpy/fft")
    checked = [*flags, "-Og", "-fsanitize=address,undefined", "-march=native"]
    # One build, for this processor, under all three names.
    names = [f"-Wl,--defsym=_ZN2fk3cpu{len(n)}{n}E=_ZN2fk3cpu7genericE" for n in ("avx2", "avx512")]
    commands = [
        [*flags, *emulator.binding_flags("cpu")],
        [
            *checked,
            "-DFK_BUILD=generic",
            f"-isystem{pocketfft}",
            "-shared",
            "module.o",
            "cpu/kernel.cpp",
            *names,
            "-o_cpu.so",
        ],
    ]
    folder = emulator.cached_build(f"sanitized-{cpu.instruction_set()}", commands)
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, folder],
        env=sanitizers.environment("address"),
        cwd=emulator.ROOT,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr[-4000:]
