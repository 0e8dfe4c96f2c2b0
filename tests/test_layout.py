"""Which folder of the package may import which, and what importing the package needs."""

import ast
import graphlib
import subprocess
import sys

from tests import ROOT

MAY_IMPORT = {
    "cli": ("report", "regularizers", "model.example", "core"),
    "integrations": ("training", "regularizers", "model", "core"),
    "report": ("analysis", "regularizers", "model", "core"),
    "training": ("analysis", "regularizers", "runtime", "model", "core"),
    "analysis": ("regularizers", "backends.pytorch.correlation", "model", "core"),
    "regularizers": ("runtime", "model", "backends.choice", "core"),
    "runtime": ("backends.choice", "core"),
    "model": ("core",),
    "backends": ("core",),
    "core": (),
}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in ROOT.glob("frame_kernels/*/**/*.py")
}


def imports(module):
    """The full name of everything that it imports, also inside functions."""
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    assert [path.name for path in ROOT.glob("frame_kernels/*.py")] == ["__init__.py"]
    for module in FILES:
        folder = module.split(".")[1]
        allowed = tuple(f"frame_kernels.{other}." for other in (folder, *MAY_IMPORT[folder]))
        for name in imports(module):
            if name.split(".")[0] in ("frame_kernels", "bench", "tests"):
                assert f"{name}.".startswith(allowed), f"{module} imports {name}"


def test_imports_form_no_circle():
    graph = {
        module: {name if name in FILES else name.rpartition(".")[0] for name in imports(module)}
        for module in FILES
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(FILES)


def test_importing_the_package_needs_no_private_name_of_torch():
    script = "import sys, frame_kernels; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "frame_kernels.regularizers.frame" in loaded
    for module in set(FILES) & set(loaded):
        private = [name for name in imports(module) if name.startswith("torch") and "._" in name]
        assert not private, module
    assert "torch._dynamo" not in loaded  # which takes seconds
