"""One setup's results as Markdown tables, beside the thesis's figures."""

from collections.abc import Iterator, Sequence

from bench.common.tables import markdown_of_lines
from bench.thesis import published
from bench.thesis.groups import Rows, label_of, measurements, rows_of, spread
from bench.thesis.simba import success_rate
from bench.thesis.store import Record


def _table(title: str, header: Sequence[str], rows: Rows, cells: Sequence[Sequence[str]]) -> str:
    lines = [["Regularizer", "Runs", *header]]
    for (settings, runs), own in zip(rows.items(), cells, strict=True):
        diverged = sum(run["diverged"] for run in runs)
        count = f"{len(runs)} ({diverged} diverged)" if diverged else str(len(runs))
        lines.append([label_of(settings), count, *own])
    return f"### {title}\n\n{markdown_of_lines(lines)}"


def _accuracy(records: list[Record]) -> str:
    rows, own = rows_of(records), (records[0]["model"], records[0]["dataset"])
    column = published.COLUMNS.index(own) if own in published.COLUMNS else 0
    cells = [
        [
            *(spread(run[part] for run in runs) for part in ("validation", "test")),
            spread([published.ACCURACY[settings.method][column]]),
        ]
        for settings, runs in rows.items()
    ]
    thesis = f"Thesis: {', '.join(published.COLUMNS[column])}"
    return _table("Accuracy", ["Validation", "Test", thesis], rows, cells)


def _shift(records: list[Record]) -> str:
    rows, options = rows_of(records), records[0]["shift"]["options"]
    cells = [
        [
            spread(run["shift"]["clean"] for run in runs),
            *(spread(run["shift"]["domains"][d] for run in runs) for d in options["domains"]),
            *(spread([figures.get(settings.method)]) for figures in published.SHIFT.values()),
        ]
        for settings, runs in rows.items()
    ]
    header = ["Clean test", *options["domains"], *(f"Thesis: {name}" for name in published.SHIFT)]
    target = options["target"]
    which = "last epoch" if target is None else f"matched at {target:.2f} on validation"
    return _table(f"Domain shift, {which}", header, rows, cells)


def _simba(records: list[Record]) -> str:
    rows, options = rows_of(records), records[0]["simba"]["options"]
    last = options["iterations"]
    marks = [*(mark for mark in published.SIMBA_ITERATIONS if mark < last), last]
    cells = [
        [
            *(spread(success_rate(run["simba"]["fooled_at"], m) for run in runs) for m in marks),
            ", ".join(f"{rate:.2f}" for rate in published.SIMBA.get(settings.method, ())),
        ]
        for settings, runs in rows.items()
    ]
    title = f"SimBA's success by iterations, {options['images']} images, step {options['step']:g}"
    return _table(title, [*map(str, marks), f"Thesis at {published.SIMBA_ITERATIONS}"], rows, cells)


def _certify(records: list[Record]) -> str:
    rows, cells = rows_of(records), []
    for runs in rows.values():
        layers = [layer for run in runs for layer in run["certify"]["layers"].values()]
        cells.append(
            [
                f"{min(layer['lower'] for layer in layers):.4g}",
                f"{max(layer['upper'] for layer in layers):.4g}",
                f"{min(layer['median'] for layer in layers):.2g}",
                f"{sum(layer['collapsed'] for layer in layers)} of {len(layers)}",
            ]
        )
    header = ["Certified lower", "Certified upper", "Median eigenvalue", "Collapsed layers"]
    return _table("Bounds of the worst layer", header, rows, cells)


def tables(records: list[Record]) -> Iterator[str]:
    yield _accuracy(records)
    for kind, table in (("shift", _shift), ("simba", _simba), ("certify", _certify)):
        yield from map(table, measurements(records, kind))
