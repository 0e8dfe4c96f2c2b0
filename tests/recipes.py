"""The programs in the docs: today's, and those of each release that have since changed."""

import re

from tests import ROOT

RELEASES = sorted(ROOT.glob("tests/stored/*/programs"))


def pages(name):
    paths = [ROOT / "docs" / name, *(path for folder in RELEASES for path in folder.glob(name))]
    return [path.read_text("utf-8") for path in paths]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)


_RECIPES = {
    setup + snippet: "distributed" in snippet.lower()
    for setup, *others in map(snippets, pages("recipes.md"))
    for snippet in others
}
DISTRIBUTED = [program for program, distributed in _RECIPES.items() if distributed]
LOCAL = [program for program, distributed in _RECIPES.items() if not distributed]


def run(program):
    exec(compile(program, "recipes.md", "exec"), {"__name__": "recipe"})
