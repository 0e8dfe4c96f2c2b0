"""Ends ``pytest bench`` with one table of time, ratio and peak memory."""

from typing import Any

from bench.common import measure
from bench.common.tables import markdown, milliseconds


def pytest_terminal_summary(terminalreporter: Any, config: Any) -> None:
    runs = [run for run in config._benchmarksession.benchmarks if run.stats.data]
    firsts = {run.group: run.stats.median for run in reversed(runs)}
    rows = [
        {
            "subject": run.group,
            "by": run.extra_info["name"],
            "median ms": milliseconds(run.stats.median),
            "ratio to the first": f"{run.stats.median / firsts[run.group]:.1f}",
            "peak MB beyond gradients": f"{run.extra_info['peak_bytes'] / 1e6:.1f}",
        }
        for run in runs
    ]
    terminalreporter.write_line(f"{measure.hardware()}\n\n{markdown(rows)}")
