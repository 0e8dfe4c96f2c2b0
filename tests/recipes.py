"""The snippets of docs/recipes.md."""

import re

from tests import ROOT

PAGE = ROOT / "docs/recipes.md"
SETUP, *SNIPPETS = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
DISTRIBUTED = [snippet for snippet in SNIPPETS if "distributed" in snippet.lower()]
LOCAL = [snippet for snippet in SNIPPETS if snippet not in DISTRIBUTED]


def run(snippet):
    exec(compile(SETUP + snippet, str(PAGE), "exec"), {"__name__": "recipe"})
