"""Turns runs into one JSON file, one page of tables, and plots."""

from pathlib import Path

from bench.thesis import store
from bench.thesis.finished import Run
from bench.thesis.groups import grouped, setup_of
from bench.thesis.plots import plots
from bench.thesis.store import Record
from bench.thesis.tables import tables


def read_records(source: Path) -> list[Record]:
    """From a folder of runs, or from the `results.json` of an earlier report."""
    if source.is_file():
        records: list[Record] = store.read_json(source).get("runs", [])
    else:
        records = [Run(path.parent).record() for path in sorted(source.glob("*/train.json"))]
    if not records:
        raise ValueError(f"{source} holds no finished run.")
    return records


def report(source: Path, out: Path) -> str:
    """Fills the new folder `out`, and returns the page."""
    records = read_records(source)
    with store.new_folder(out) as partial:
        return _write(records, partial)


def _write(records: list[Record], out: Path) -> str:
    store.write_results(out / "results.json", records)
    parts = ["Percent; mean ± standard deviation over seeds."]
    for number, (setup, runs) in enumerate(grouped(records, setup_of).items(), 1):
        parts += [f"## {setup}", *tables(runs)]
        for index, (kind, figure) in enumerate(plots(runs), 1):
            name = f"{kind}-{number}-{index}.png"
            figure.savefig(out / name, dpi=120)
            parts.append(f"![{kind}]({name})")
    page = "\n\n".join(parts) + "\n"
    (out / "tables.md").write_text(page, encoding="utf-8")
    return page
