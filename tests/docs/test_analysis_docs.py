import re
import shlex

from frame_kernels.cli import command as cli
from tests import ROOT

PAGE = (ROOT / "docs" / "analysis.md").read_text(encoding="utf-8")


def test_the_examples_run_and_their_assertions_hold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), {})
    assert {path.name for path in tmp_path.iterdir()} == {"spectra.png", "dual.jpg"}


def test_the_commands_parse():
    commands = re.findall(r"^frame-kernels (.*)", PAGE, re.MULTILINE)
    assert commands
    for command in commands:
        cli._parser().parse_args(shlex.split(command))
