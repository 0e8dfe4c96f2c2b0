"""The results of ``python -m bench.gpu``: saved a row at a time, shown as tables and a plot."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bench.common.baselines import GRAMS, INEXACT, SELF_CONVOLUTIONS
from bench.common.tables import markdown, milliseconds, plot_ratios

Row = dict[str, Any]

_FIRST = ("ours", "constraint", "tuned", "ratios", "step", "failures", "stages")  # sections
_REHEARSAL = (
    "**A rehearsal on the CPU: these times mean nothing.** Triton is interpreted, and nothing is "
    "graphed, compiled or in TF32, whatever a column says."
)
# Column: the baselines and the modes whose best time it takes.
_RATIOS = {
    "Eager self-convolution": (SELF_CONVOLUTIONS, ["eager"]),
    "Eager im2col": (["im2col"], ["eager"]),
    "Best compiled or graphed": (
        [*SELF_CONVOLUTIONS, "im2col"],
        ["eager, graph", "compiled", "compiled, graph"],
    ),
    "Eager flattened (inexact)": ([INEXACT], ["eager"]),
}


def record(folder: Path, section: str, row: Mapping[str, object]) -> None:
    with (folder / "results.jsonl").open("a") as file:
        file.write(json.dumps([section, row]) + "\n")


def write_report(folder: Path, rehearsal: bool) -> None:
    sections: dict[str, list[Row]] = defaultdict(list)
    (folder / "results.jsonl").touch()
    for line in (folder / "results.jsonl").read_text().splitlines():
        section, row = json.loads(line)
        sections[section].append(row)
    hardware = sections.pop("hardware", [{"name": "Nothing has been timed yet"}])[-1]["name"]
    times, ratios = sections.pop("times", []), {}
    sections["all times"] = [
        {key: value for key, value in row.items() if key != "seconds"}
        | {"ms": milliseconds(row["seconds"])}
        for row in times
    ]
    for row in times:
        if row["by"] not in GRAMS and row["mode"] == "eager":
            name = f"{row['model']}, {row['by']}"
            ratios[name] = _ratios(row, times)
            cells = {column: f"{ratio:.1f}x" for column, ratio in ratios[name].items()}
            sections["ratios"].append({"": name, "ms": milliseconds(row["seconds"])} | cells)
    if any(ratios.values()):
        plot_ratios(ratios, "speed over the baseline", hardware, folder / "gpu.png")
    sections["failures"] = list({str(row): row for row in sections["failures"]}.values())
    names = [name for name in dict.fromkeys([*_FIRST, *sections]) if sections[name]]
    tables = [f"## {name.capitalize()}\n\n{markdown(sections[name])}" for name in names]
    heading = [f"# {hardware}", *[_REHEARSAL] * rehearsal]
    (folder / "report.md").write_text("\n\n".join([*heading, *tables]) + "\n")


def _ratios(ours: Row, times: list[Row]) -> dict[str, float]:
    ratios = {}
    for column, (names, modes) in _RATIOS.items():
        theirs = [
            row["seconds"]
            for row in times
            if row["model"] == ours["model"] and row["by"] in names and row["mode"] in modes
        ]
        if theirs:
            ratios[column] = min(theirs) / ours["seconds"]
    return ratios
