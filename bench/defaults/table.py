"""Runs as a Markdown table, each penalty beside the same task without one."""

from collections.abc import Sequence
from statistics import fmean

from bench.common.tables import markdown
from bench.defaults.task import Split
from bench.defaults.tasks import TASKS
from bench.thesis.groups import grouped, spread
from bench.thesis.store import Record


def table(records: Sequence[Record], split: Split) -> str:
    groups = grouped(records, lambda record: (record["task"], record["penalty"]))
    several = len({penalty for _, penalty in groups} - {"none"}) > 1
    rows = []
    for (name, penalty), runs in groups.items():
        if penalty == "none":
            continue
        seeds = {run["seed"] for run in runs}
        plain = [run for run in groups.get((name, "none"), []) if run["seed"] in seeds]
        if name not in TASKS or len(plain) != len(runs):
            raise ValueError(f"{name!r} is no task, or lacks a run without a penalty for a seed.")
        digits = TASKS[name].digits
        before, after = ([run[split] for run in each] for each in (plain, runs))
        loose, tight = ([run["ratio"] for run in each] for each in (plain, runs))
        finite = None not in before + after + loose + tight
        rows.append(
            {"Task": f"`{name}`"}
            | ({"Penalty": f"`{penalty}`"} if several else {})
            | {
                "Measure": TASKS[name].measure,
                "Seeds": len(runs),
                "Without": _cell(before, digits),
                "With": _cell(after, digits),
                "Change": f"{fmean(after) - fmean(before):+.{digits}f}" if finite else "",
                "Radius / diagonal without": _cell(loose, 2),
                "with": _cell(tight, 2),
                "change": f"{100 * (fmean(tight) / fmean(loose) - 1):+.2g}%" if finite else "",
            }
        )
    return markdown(rows)


def _cell(values: Sequence[float | None], digits: int) -> str:
    diverged = values.count(None)
    return f"{diverged} diverged" if diverged else spread(values, digits)
