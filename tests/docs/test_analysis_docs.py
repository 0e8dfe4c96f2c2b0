import re
import shlex

import pytest

from frame_kernels.cli import command
from tests import recipes

PAGES = recipes.pages("analysis.md")
PROGRAMS = list(dict.fromkeys("\n".join(recipes.snippets(page)) for page in PAGES))


@pytest.mark.parametrize("program", PROGRAMS, ids=range(len(PROGRAMS)))
def test_the_examples_run_and_their_assertions_hold(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(program, {})
    assert {path.name for path in tmp_path.iterdir()} == {"spectra.png", "dual.jpg"}


@pytest.mark.parametrize("name", ["certificates.md", "constraint.md"])
def test_the_other_pages_run(name):
    for page in recipes.pages(name):
        exec("\n".join(recipes.snippets(page)), {})


def test_the_released_commands_parse():
    lines = re.findall(r"^frame-kernels (.*)", "\n".join(PAGES), re.MULTILINE)
    assert lines
    for line in lines:
        command._parser().parse_args(shlex.split(line))
